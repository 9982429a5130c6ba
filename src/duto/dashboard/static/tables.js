// Every figure of the filters and the pipes.

import { link } from "./api.js";
import { html } from "./dom.js";
import { amount, count, duration, percent } from "./format.js";
import { note, table } from "./parts.js";
import { isConstraint } from "./pipelines.js";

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
  "Failed attempts": (filter) => count(filter.failed),
  "Open groups": ({ open_groups }, name) =>
    open_groups ? html("a", { href: link("groups", name) }, count(open_groups)) : "–",
};

const PIPE_COLUMNS = {
  Ready: (pipe) => count(pipe.ready),
  Delayed: (pipe) => count(pipe.delayed),
  "In flight": (pipe) => count(pipe.in_flight),
  Dead: (pipe, name) => (pipe.dead ? html("a", { href: link("dead", name) }, count(pipe.dead)) : "0"),
  Capacity: (pipe) => (pipe.capacity ? count(pipe.capacity) : "–"),
};

const TOTALS =
  "Processed, Dropped and Failed attempts are totals since the store was made. One message may " +
  "fail several attempts. Runs counts messages, with dates.";

export function tables(overview) {
  const { status } = overview;
  const filters = Object.entries(status.filters);
  const marked = (name) => isConstraint(overview, name);
  const hasTotals = status.runners != null && filters.length > 0;
  return [
    hasTotals && table("Filter", FILTER_COLUMNS, filters, { marked }),
    hasTotals && note(TOTALS),
    table("Pipe", PIPE_COLUMNS, Object.entries(status.pipes)),
    Object.entries(status.elsewhere).map(([pipe, url]) =>
      html("p", { class: "note" }, `${pipe} is on ${url}, and is not counted here.`),
    ),
  ];
}
