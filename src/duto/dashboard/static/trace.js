// Every hop that came of one message, as a waterfall.

import { get, link } from "./api.js";
import { html, sentence } from "./dom.js";
import { count, counted, duration, moment } from "./format.js";

const HOPS_DRAWN = 500;
const PLACES_LISTED = 20;
const MOST_INDENT = 8;
const STATES = {
  ready: "waits in",
  pending: "is on its way through",
  parked: "waits for its join in",
  dead: "is a dead letter in",
  gone: "was taken out of",
  reply: "is a reply of its job, from",
  unknown: "has an unknown fate after",
};

export function traceView(id) {
  let found, problem;
  return {
    async load({ explanation }) {
      // A search reads the whole history, and a trace with nothing left in a pipe is final.
      if (!id || !explanation || found?.now.every(({ state }) => state === "gone")) return;
      try {
        [found, problem] = [await get("trace", { id }), undefined];
      } catch (error) {
        problem = error.message;
      }
    },
    draw({ explanation, broker }) {
      const say = (text) => html("p", { class: "card empty" }, sentence(text));
      if (!explanation) {
        return say(`${broker} keeps no history. A trace needs SQLite, PostgreSQL or Redis.`);
      }
      const hint = "Give the id that `duto send` printed, or that of any message that came of it.";
      return [
        search(id),
        found ? [waterfall(found), whereabouts(found)] : say(problem ?? (id ? "Searching…" : hint)),
      ];
    },
  };
}

function search(id) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = link("trace", event.target.elements.wanted.value.trim());
  };
  const field = { name: "wanted", type: "search", value: id, required: true, spellcheck: "false" };
  return html(
    "form",
    { class: "row search", role: "search", onsubmit },
    html("label", { class: "row" }, "Message id or dedupe key", html("input", field)),
    html("button", {}, "Find"),
  );
}

function waterfall({ hops }) {
  if (!hops.length) return false;
  const start = hops.reduce((least, hop) => Math.min(least, hop.started_at - hop.waited), Infinity);
  const end = hops.reduce((most, hop) => Math.max(most, hop.started_at + hop.took), 0);
  const share = (seconds) => `${(100 * seconds) / (end - start || 1)}%`;
  const bar = (kind, from, seconds) =>
    html("i", { class: kind, style: `left:${share(from - start)};width:${share(seconds)}` });
  const row = ([depth, hop]) =>
    html(
      "li",
      { class: `hop ${hop.outcome}`, title: hop.id },
      html(
        "span",
        { class: "name", style: `padding-left:${Math.min(depth, MOST_INDENT) * 10}px` },
        html("b", {}, hop.filter),
        hop.outcome !== "done" && html("span", { class: "badge" }, hop.outcome),
        hop.attempt > 1 && html("small", {}, `try ${hop.attempt}`),
      ),
      html(
        "span",
        { class: "track" },
        bar("waited", hop.started_at - hop.waited, hop.waited),
        bar("took", hop.started_at, hop.took),
      ),
      html("span", { class: "time" }, duration(hop.waited)),
      html("span", { class: "time" }, duration(hop.took)),
      hop.error && html("span", { class: "error" }, hop.error),
    );
  return html(
    "section",
    { class: "card waterfall" },
    html("h2", {}, `${counted(hops.length, "hop")} in ${duration(end - start)}`),
    html("p", { class: "note" }, `Sent ${moment(start)}`),
    html(
      "div",
      { class: "hop scale" },
      html("span", {}, "Filter"),
      html(
        "span",
        { class: "ticks" },
        [0, 0.5, 1].map((part) => html("span", {}, duration(part * (end - start)))),
      ),
      html("span", { class: "time" }, html("i", { class: "waited" }), "Waited"),
      html("span", { class: "time" }, html("i", { class: "took" }), "Ran"),
    ),
    html("ol", {}, asTree(hops).slice(0, HOPS_DRAWN).map(row)),
    hops.length > HOPS_DRAWN &&
      html("p", { class: "note" }, sentence(`These are the first ${HOPS_DRAWN}. \`duto trace\` shows all.`)),
  );
}

/** Each message's tries, then what came of it, as pairs of depth and hop. */
function asTree(hops) {
  const tries = Map.groupBy(hops, (hop) => hop.id);
  const children = Map.groupBy(tries.values(), ([{ parent }]) => (tries.has(parent) ? parent : null));
  const placed = [];
  const stack = [];
  const push = (id, depth) =>
    children.get(id)?.toReversed().forEach((child) => stack.push([depth, child]));
  push(null, 0);
  while (stack.length) {
    const [depth, attempts] = stack.pop();
    attempts.forEach((hop) => placed.push([depth, hop]));
    push(attempts[0].id, depth + 1);
  }
  return placed;
}

function whereabouts({ now, is_partial }) {
  const deadFirst = now.toSorted((a, b) => (b.state === "dead") - (a.state === "dead"));
  const place = ({ id, state, pipe }) =>
    html(
      "li",
      {},
      html("code", {}, id),
      ` ${STATES[state]} `,
      state === "dead" ? html("a", { href: link("dead", pipe) }, pipe) : html("b", {}, pipe),
    );
  return html(
    "section",
    { class: "card whereabouts" },
    html("h2", {}, "Where it is now"),
    html(
      "ul",
      {},
      deadFirst.slice(0, PLACES_LISTED).map(place),
      now.length > PLACES_LISTED && html("li", {}, `and ${count(now.length - PLACES_LISTED)} more`),
      is_partial
        ? html("li", {}, "Some of its hops are not on record, so what else came of it is unknown.")
        : !now.length && html("li", {}, "Nothing of it is left in any pipe."),
    ),
  );
}
