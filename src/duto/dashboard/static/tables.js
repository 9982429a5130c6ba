// Every figure of the filters and the pipes.

import { link } from "./api.js";
import { html } from "./dom.js";
import { amount, count, duration, percent } from "./format.js";

const recent = (field, format) => (filter) =>
  filter.recent?.[field] == null ? "–" : format(filter.recent[field]);

const FILTER_COLUMNS = {
  Workers: (filter) => count(filter.workers),
  "Rate/s": recent("rate", amount),
  Median: recent("median", duration),
  p95: recent("p95", duration),
  Busy: recent("busy", percent),
  CPU: recent("cpu", percent),
  Starved: recent("starved", percent),
  Blocked: recent("blocked", percent),
  Processed: (filter) => count(filter.processed),
  Dropped: (filter) => count(filter.dropped),
  Failed: (filter) => count(filter.failed),
  "Open groups": (filter) => (filter.open_groups ? count(filter.open_groups) : "–"),
};

const PIPE_COLUMNS = {
  Ready: (pipe) => count(pipe.ready),
  Delayed: (pipe) => count(pipe.delayed),
  "In flight": (pipe) => count(pipe.in_flight),
  Dead: (pipe, name) => (pipe.dead ? html("a", { href: link("dead", name) }, count(pipe.dead)) : "0"),
  Capacity: (pipe) => (pipe.capacity ? count(pipe.capacity) : "–"),
};

export function tables({ status }) {
  return [
    status.runners != null && table("Filter", FILTER_COLUMNS, status.filters, status.constraint),
    table("Pipe", PIPE_COLUMNS, status.pipes),
    Object.entries(status.elsewhere).map(([pipe, url]) =>
      html("p", { class: "note" }, `${pipe} is on ${url}, and is not counted here.`),
    ),
  ];
}

function table(noun, columns, entries, marked) {
  const headings = [noun, ...Object.keys(columns)].map((text) => html("th", { scope: "col" }, text));
  const rows = Object.entries(entries).map(([name, entry]) =>
    html(
      "tr",
      { class: name === marked && "marked" },
      html("th", { scope: "row" }, name),
      Object.values(columns).map((cell) => html("td", {}, cell(entry, name))),
    ),
  );
  return (
    rows.length > 0 &&
    html(
      "section",
      { class: "card scrolls", tabindex: 0, "aria-label": `${noun}s` },
      html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows)),
    )
  );
}
