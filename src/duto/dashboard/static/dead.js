// The dead letters of one pipe, grouped by error.

import { act, get, link, redraw } from "./api.js";
import { html, sentence } from "./dom.js";
import { brief, count, counted, moment } from "./format.js";

const LISTED_AT_FIRST = 3;

export function deadView(pipe) {
  const opened = new Map();
  const expanded = new Set();
  let summary;
  let isStale = true;

  const withDead = ({ status }) => Object.entries(status.pipes).filter(([, { dead }]) => dead);

  async function open(id) {
    opened.set(id, await get("letter", { pipe, id }).catch((error) => error));
    redraw();
  }

  function buttons(suffix, which, chosen) {
    const settle = (action, done) =>
      act("dead", { action, pipe, ...chosen }, (r) => `${done} ${counted(r.count, "dead letter")}.`);
    const remove = () => confirm(`Delete ${which}, for good?`) && settle("delete", "Deleted");
    return html(
      "div",
      { class: "row actions" },
      html("button", { onclick: () => settle("retry", "Retrying") }, `Retry${suffix}`),
      html("button", { class: "danger", onclick: remove }, `Delete${suffix}`),
    );
  }

  function group({ kind, title, count: size, letters }, hasTraces) {
    const shown = expanded.has(kind) ? letters : letters.slice(0, LISTED_AT_FIRST);
    const expand = () => expanded.add(kind) && redraw();
    const rest =
      shown.length < letters.length
        ? html("button", { onclick: expand }, `Show ${letters.length - shown.length} more`)
        : `${count(size - shown.length)} more are not listed.`;
    return html(
      "section",
      { class: "card group", key: kind },
      html(
        "div",
        { class: "row top" },
        html("span", { class: "badge bad" }, count(size)),
        html("h3", {}, title),
        buttons(" group", `every dead letter of ${pipe} with an error like this:\n${kind}`, { kind }),
      ),
      shown.map((letter) => entry(letter, title, hasTraces)),
      size > shown.length && html("p", { class: "note" }, rest),
    );
  }

  function entry({ id, trace, error, attempts, died_at }, title, hasTraces) {
    return html(
      "details",
      { key: `${id} ${died_at}`, ontoggle: (event) => event.target.open && open(id) },
      html(
        "summary",
        {},
        html("code", {}, id),
        html("span", { class: "when" }, `${counted(attempts, "attempt")} · ${moment(died_at)}`),
        error !== title && html("span", { class: "error" }, error),
      ),
      html(
        "div",
        { class: "letter" },
        contents(opened.get(id)),
        html(
          "div",
          { class: "row" },
          buttons("", `the dead letter ${id}`, { ids: [id] }),
          hasTraces && html("a", { href: link("trace", trace) }, "See its trace"),
        ),
      ),
    );
  }

  return {
    forget: () => (isStale = true),
    async load(overview) {
      pipe ||= withDead(overview)[0]?.[0];
      // Grouping reads thousands of letters, so it is repeated only when their number changes.
      if (pipe && (isStale || summary.total !== (overview.status.pipes[pipe]?.dead ?? 0))) {
        summary = await get("dead", { pipe });
        isStale = false;
      }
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
      const groups = summary?.groups ?? [];
      const isEmpty = !tabs.length || summary?.total === 0;
      return [
        tabs.length > 0 &&
          html(
            "div",
            { class: "row top" },
            html("nav", { "aria-label": "Pipes with dead letters" }, tabs),
            groups.length > 0 && buttons(" all", `every dead letter of ${pipe}`, { all: true }),
          ),
        isEmpty && nothing(tabs.length ? `No dead letters in ${pipe}` : "No dead letters"),
        !isEmpty && [remark(summary), groups.map((g) => group(g, Boolean(overview.explanation)))],
      ];
    },
  };
}

const nothing = (title) =>
  html(
    "section",
    { class: "card empty" },
    html("h2", {}, title),
    html("p", {}, "A message lands here when a filter rejects it or its attempts run out."),
  );

function remark(summary) {
  if (!summary) return html("p", { class: "note" }, "Reading…");
  const listed = summary.groups.reduce((sum, group) => sum + group.count, 0);
  const text =
    `These groups count ${count(listed)} of the ${count(summary.total)} dead letters, but their ` +
    "buttons act on every one with that error. `duto dead list` shows them all.";
  return listed < summary.total && html("p", { class: "note" }, sentence(text));
}

function contents(letter) {
  if (!letter || letter instanceof Error) return html("p", {}, letter?.message ?? "Reading…");
  const part = (title, text, kind) =>
    text && [html("h4", {}, title), html("pre", { class: kind, tabindex: 0 }, text)];
  const headers = Object.entries(letter.headers).map(([name, value]) => `${name}: ${value}`);
  return html(
    "div",
    {},
    part(`Body (${letter.content_type})`, letter.body || " "),
    part("Key", letter.key),
    part("Headers", headers.join("\n")),
    part("Traceback", letter.traceback, "traceback") || part("Error", letter.error),
  );
}
