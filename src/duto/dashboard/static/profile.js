// Where one filter's live workers spend their time.

import { post, redraw } from "./api.js";
import { html } from "./dom.js";
import { clock, counted, percent } from "./format.js";
import { note, table } from "./parts.js";

const SECONDS = 3;
const LINES_SHOWN = 30;
const COLUMNS = {
  Share: (line) => percent(line.share),
  Function: (line) => line.function,
  Code: (line) => html("code", {}, line.text),
};

export function profileView(filter) {
  let found, takenAt;

  async function take() {
    found = undefined;
    redraw();
    found = await post("profile", { filter, seconds: SECONDS }).catch((error) => error);
    takenAt = Date.now() / 1000;
    redraw();
  }

  function result() {
    if (!found) return note(`Sampling its workers for ${SECONDS} seconds…`);
    if (found instanceof Error) return note(found.message);
    const silent = found.silent ? ` ${counted(found.silent, "runner")} did not answer.` : "";
    if (!found.lines.length) return note(`No call was seen. Profile it while it has work.${silent}`);
    const rows = found.lines.slice(0, LINES_SHOWN).map((line, index) => [index, line]);
    const heading = (_, { file, line }) => html("span", { title: file }, `${file.split(/[\\/]/).at(-1)}:${line}`);
    return [
      note(`Sampled in ${counted(found.runners, "runner")} until ${clock(takenAt)}. Waiting counts too.${silent}`),
      table("Line", COLUMNS, rows, { heading, wordy: true }),
    ];
  }

  queueMicrotask(take);
  return {
    async load() {},
    draw: () => [
      html(
        "div",
        { class: "row top" },
        html("h2", {}, `Where ${filter} spends its time`),
        html("button", { onclick: take, disabled: !found }, "Profile again"),
      ),
      result(),
    ],
  };
}
