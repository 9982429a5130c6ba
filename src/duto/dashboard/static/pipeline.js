// The pipeline view: the verdict, the graph with its controls, charts and tables.

import { get, redraw } from "./api.js";
import { charts } from "./charts.js";
import { controls } from "./controls.js";
import { html, sentence } from "./dom.js";
import { amount, count, duration } from "./format.js";
import { graph } from "./graph.js";
import { holds } from "./holds.js";
import { tables } from "./tables.js";

export function pipelineView() {
  const panel = controls();
  let series, chosen;

  function choose(name) {
    chosen = name;
    redraw();
    document.querySelector(".controls").scrollIntoView({ block: "nearest" });
  }

  return {
    async load(overview) {
      if (overview.explanation) series = await get("series");
    },
    draw(overview, width) {
      const { status, explanation } = overview;
      const names = Object.keys(status.filters);
      if (!names.length && !Object.keys(status.pipes).length) return nothingYet(overview);
      // Once set it stays, so that a button never changes its meaning under the pointer.
      if (!names.includes(chosen)) chosen = explanation?.constraint ?? names[0];
      return [
        html("div", { class: "stack" }, verdict(overview), holds(overview)),
        html(
          "section",
          { class: "card flow", "aria-label": "Graph" },
          graph(overview, width - 2, chosen, choose),
          chosen && panel(overview, chosen),
        ),
        series && charts(series, overview, chosen, width),
        tables(overview),
      ];
    },
  };
}

function nothingYet({ explanation, broker }) {
  const remedy = explanation
    ? "They appear at the first `duto send` or `duto run`."
    : `${broker} may not list them. Name them with \`duto dashboard --pipe NAME\`.`;
  return html(
    "section",
    { class: "card empty" },
    html("h2", {}, "No pipes yet"),
    html("p", {}, sentence(remedy)),
  );
}

function verdict({ status, explanation, broker }) {
  const summary = explanation?.summary ?? `${broker} keeps no measurements or history.`;
  const advice =
    explanation?.advice ??
    "Rates, workers, the constraint, charts and traces need SQLite, PostgreSQL or Redis.";
  const read = Object.values(status.filters).map((filter) => status.pipes[filter.pipe]);
  const waiting = read.reduce((n, pipe) => n + (pipe ? pipe.ready + pipe.delayed : 0), 0);
  const figure = (label, value) => html("div", {}, html("dt", {}, label), html("dd", {}, value));
  const pace = explanation?.is_live ? explanation.throughput : null;
  return html(
    "section",
    { class: `card verdict ${explanation?.constraint ? "constrained" : ""}` },
    html(
      "div",
      {},
      html("h2", {}, sentence(summary)),
      html("p", {}, status.runners === 0 && "No runner is running. ", sentence(advice)),
      status.shortages.map((shortage) => html("p", { role: "alert" }, sentence(shortage))),
    ),
    html(
      "dl",
      {},
      pace != null && figure("Throughput", `${amount(pace)}/s`),
      read.length > 0 && figure("Waiting", count(waiting)),
      status.seconds_left != null && figure("Time left", duration(status.seconds_left)),
    ),
  );
}
