// Filters that run by a schedule, or watch a folder.

import { act, actionButton } from "./actions.js";
import { html } from "./dom.js";
import { moment, seconds } from "./format.js";
import { table } from "./parts.js";

const CURSOR_CHARACTERS = 200;

export function sources({ status, read_at }) {
  const columns = {
    Schedule: ({ source }) => source.schedule,
    "Last tick": ({ source }) => (source.last_tick ? moment(seconds(source.last_tick)) : "None yet"),
    "Next tick": (filter) => nextTick(filter, read_at),
    Cursor: ({ source }) => (source.cursor == null ? "–" : cursor(JSON.stringify(source.cursor))),
    Actions: (_, name) => buttons(name),
  };
  const rows = Object.entries(status.filters).filter(([, filter]) => filter.source);
  return table("Source", columns, rows, { wordy: true });
}

const cursor = (text) =>
  html("code", {}, text.slice(0, CURSOR_CHARACTERS), text.length > CURSOR_CHARACTERS && "…");

function nextTick({ source, paused, workers }, now) {
  if (!source.next_tick) return "None is known";
  const at = seconds(source.next_tick);
  const obstacle = paused ? ", but it is paused" : workers ? "" : ", but it has no worker now";
  return `${at <= now ? "Due since " : ""}${moment(at)}${obstacle}`;
}

function buttons(filter) {
  const question = `Clear the cursor of ${filter}? It will start from the beginning, and may send everything again.`;
  return html(
    "div",
    { class: "row" },
    actionButton("Tick now", () => act("tick", { filter }, () => `A tick of ${filter} is queued.`)),
    actionButton(
      "Reset cursor",
      () => act("reset", { filter }, () => `${filter} starts afresh at its next tick.`, question),
      { class: "danger" },
    ),
  );
}
