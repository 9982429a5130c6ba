// Every hop that came of one message, as a waterfall.

import { get, link, orProblem, redraw } from "./api.js";
import { html } from "./dom.js";
import { counted, duration, moment } from "./format.js";
import { empty, needsStore, note, pager, searchForm } from "./parts.js";

const HOPS_DRAWN = 500;
const PLACES_LISTED = 20;
const MOST_INDENT = 8;
const URGENCY = ["dead", "unknown", "pending", "ready", "gone"];

export function traceView(id) {
  const starts = { hops: 0, places: 0 };
  let found;
  const turn = (list) => (to) => {
    starts[list] = to;
    redraw();
  };
  return {
    async load({ explanation }) {
      if (id && explanation) found = await orProblem(get("trace", { id }));
    },
    draw(overview) {
      if (!overview.explanation) return needsStore(overview, "history");
      const hint = "Give the id that `duto send` printed, or that of any message that came of it.";
      const search = (wanted) => (location.hash = link("trace", wanted));
      return [
        searchForm("Message id or dedupe key", id, search),
        !id && empty("Follow a message", hint),
        id && !found && note("Searching…"),
        found?.problem && empty("Not found", found.problem),
        found?.hops && [
          whereabouts(found, starts.places, turn("places")),
          edits(found),
          waterfall(found, starts.hops, turn("hops")),
        ],
      ];
    },
  };
}

function waterfall({ hops }, first, go) {
  if (!hops.length) return false;
  const hasFailed = (hop) => hop.outcome === "failed" || hop.outcome === "dead";
  const isDrawn = ([, hop], index) => hasFailed(hop) || (index >= first && index < first + HOPS_DRAWN);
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
    html("ol", {}, asTree(hops).filter(isDrawn).map(row)),
    hops.length > HOPS_DRAWN && note("Hops that failed are on every page."),
    pager("hops", first, HOPS_DRAWN, hops.length, go),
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

function whereabouts({ now, is_partial, is_searching }, start, go) {
  const rank = ({ state }) => (URGENCY.includes(state) ? URGENCY.indexOf(state) : URGENCY.length);
  const first = start < now.length ? start : 0;
  const listed = now.toSorted((a, b) => rank(a) - rank(b)).slice(first, first + PLACES_LISTED);
  const place = ({ id, state, pipe, words }) =>
    html(
      "li",
      {},
      html("code", {}, id),
      ` ${words} `,
      state === "dead" ? html("a", { href: link("dead", pipe, id) }, pipe) : html("b", {}, pipe),
    );
  const remark = is_searching
    ? "The pipes are still being searched…"
    : is_partial
      ? "Some of its hops are not on record, so what else came of it is unknown."
      : !now.length && "Nothing of it is left in any pipe.";
  return html(
    "section",
    { class: "card whereabouts" },
    html("h2", {}, "Where it is now"),
    html("ul", {}, listed.map(place), remark && html("li", {}, remark)),
    pager("messages", first, PLACES_LISTED, now.length, go),
  );
}

const edits = (found) =>
  found.edits.length > 0 &&
  html(
    "section",
    { class: "card edits" },
    html("h2", {}, "Before it was corrected"),
    found.edits.map(({ id, at, original }) => [
      html("p", {}, html("code", {}, id), ` had this body when a correction was given, on ${moment(at)}.`),
      html("pre", { tabindex: 0 }, original),
    ]),
  );
