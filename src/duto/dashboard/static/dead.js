// The dead letters of one pipe, grouped by error.

import { get, link, orProblem, redraw, reload } from "./api.js";
import { settleButtons } from "./dead-actions.js";
import { html } from "./dom.js";
import { brief, count, counted } from "./format.js";
import { letterList } from "./letter.js";
import { empty, note, pager, searchForm } from "./parts.js";

const LISTED_AT_FIRST = 3;
const [GROUPS_A_PAGE, LETTERS_A_PAGE] = [50, 20];

export function deadView(pipe, match) {
  // By kind, for the groups that have been expanded: where the page of their letters starts.
  const starts = new Map();
  let start = 0;
  let summary, drawLetter;
  let asked = 0;

  const withDead = ({ status }) => Object.entries(status.pipes).filter(([, { dead }]) => dead);

  /** Only once the count is known, and only for the letters that it counts. */
  function buttons(suffix, chosen, shown, description) {
    const bounds = { pipe, match, died_by: summary.died_by, most: shown.count };
    const matching = match ? `\nMatching: ${match}` : "";
    const isKnown = summary.is_complete && !summary.is_cut;
    return isKnown && settleButtons(suffix, { ...chosen, ...bounds }, shown, matching + description);
  }

  function drawGroup(group, hasTraces) {
    const { kind, title, count: size, letters } = group;
    const shown = starts.has(kind) ? letters : letters.slice(0, LISTED_AT_FIRST);
    const expand = () => starts.set(kind, 0) && redraw();
    const go = (to) => starts.set(kind, to) && reload();
    return html(
      "section",
      { class: "card group", key: kind },
      html(
        "div",
        { class: "row top" },
        html("span", { class: "badge bad" }, count(size)),
        html("h3", {}, title),
        buttons(" group", { kind }, group, `\nWith an error like: ${kind}`),
      ),
      html("div", {}, shown.map((letter) => drawLetter(letter, title, hasTraces))),
      starts.has(kind)
        ? pager("letters", group.start, LETTERS_A_PAGE, size, go)
        : size > shown.length && html("p", { class: "note" }, html("button", { onclick: expand }, "Show more")),
    );
  }

  function listing(hasTraces) {
    if (!summary || summary.problem) return note(summary?.problem ?? "Reading…");
    if (summary.is_complete && !summary.count) {
      return match
        ? empty("No dead letter matches", "It may have been retried or deleted since.")
        : empty(`No dead letters in ${pipe}`, REASON);
    }
    const go = (to) => {
      start = to;
      starts.clear();
      reload();
    };
    return [
      html(
        "div",
        { class: "row top" },
        note(remark(summary, match)),
        buttons(match ? " matches" : " all", { all: true }, summary, ""),
      ),
      html("div", { class: "stack" }, summary.groups.map((group) => drawGroup(group, hasTraces))),
      pager("groups", summary.start, GROUPS_A_PAGE, summary.group_count, go),
    ];
  }

  return {
    async load(overview) {
      pipe ||= withDead(overview)[0]?.[0];
      if (!pipe) return;
      drawLetter ??= letterList(pipe, match);
      const mine = ++asked;
      const pages = JSON.stringify(Object.fromEntries([...starts].filter(([, at]) => at)));
      const found = await orProblem(get("dead", { pipe, match, start, starts: pages }));
      if (mine === asked) summary = found;
    },
    draw(overview) {
      const tabs = withDead(overview).map(([name, { dead }]) =>
        html(
          "a",
          { href: link("dead", name), "aria-current": name === pipe && "page" },
          name,
          html("span", { class: "badge bad" }, brief(dead)),
        ),
      );
      if (!tabs.length && !match && !summary?.count) return empty("No dead letters", REASON);
      const search = (text) => (location.hash = link("dead", pipe, text));
      return [
        html("nav", { "aria-label": "Pipes with dead letters" }, tabs),
        pipe && searchForm("Text in a body or an error", match, search, "Search"),
        listing(Boolean(overview.explanation)),
      ];
    },
  };
}

const REASON = "A message lands here when a filter rejects it or its attempts run out.";

function remark({ count: found, group_count, read, total, is_complete, is_cut }, match) {
  const figures = `${counted(found, match ? "matching letter" : "dead letter")} in ${counted(group_count, "group")}`;
  if (is_cut) return `These are the first ${figures}. Search to reach the rest, or use \`duto dead\`.`;
  if (!is_complete) return `Still reading: ${count(read)} of ${count(total)} so far, with ${figures}.`;
  const change = ` The pipe had ${count(read)} when they were read, and its latest count is ${count(total)}.`;
  return `${figures}.${read === total ? "" : change}`;
}
