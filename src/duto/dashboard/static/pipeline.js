// The pipeline view: the verdict, the graph with its controls, charts and tables.

import { get, link, redraw } from "./api.js";
import { charts } from "./charts.js";
import { controls } from "./controls.js";
import { html, sentence } from "./dom.js";
import { amount, count, duration } from "./format.js";
import { graph } from "./graph.js";
import { holds } from "./holds.js";
import { empty } from "./parts.js";
import { byPipeline, explanations } from "./pipelines.js";
import { sources } from "./sources.js";
import { tables } from "./tables.js";
import { whatIf } from "./what-if.js";

export function pipelineView() {
  const supposing = whatIf();
  let series, chosen;

  function choose(name) {
    chosen = name;
    redraw();
  }

  return {
    async load(overview) {
      if (!overview.explanation) return;
      [series] = await Promise.all([get("series"), supposing.load(overview, chosen)]);
    },
    draw(overview, width) {
      const { status, explanation } = overview;
      const names = Object.keys(status.filters);
      if (!names.length && !Object.keys(status.pipes).length) return nothingYet(overview);
      // Once set it stays, so that a button never changes its meaning under the pointer.
      if (!names.includes(chosen)) chosen = explanation?.constraint ?? names[0];
      return [
        html("div", { class: "stack" }, holds(overview), verdicts(overview)),
        html(
          "section",
          { class: "card flow", "aria-label": "Graph" },
          graph(overview, width - 2, chosen, choose),
          chosen && controls(overview, chosen, supposing),
        ),
        sources(overview),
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
  return empty("No pipes yet", remedy);
}

function verdicts(overview) {
  const { status, explanation } = overview;
  const [each, members] = [explanations(overview), byPipeline(overview)];
  const alerts = [
    ...status.shortages,
    ...Object.entries(status.filters)
      .filter(([, filter]) => filter.start_error)
      .map(([name, filter]) => `New workers of ${name} cannot start: ${filter.start_error}`),
  ];
  return [
    alerts.map((text) => html("p", { class: "card notice", role: "alert" }, html("span", {}, sentence(text)))),
    each.length > 1
      ? each.map(([name, own]) => verdict(overview, own, members.get(name) ?? [], name))
      : verdict(overview, explanation, Object.keys(status.filters)),
  ];
}

/** Of the pipeline with that `label`, or else of all the filters. */
function verdict({ status, broker }, explanation, filters, label) {
  const summary = explanation?.summary ?? `${broker} keeps no measurements or history.`;
  const advice =
    explanation?.advice ??
    "Rates, workers, the constraint, charts and traces need SQLite, PostgreSQL or Redis.";
  const read = filters.map((name) => status.pipes[status.filters[name].pipe]);
  const waiting = read.reduce((n, pipe) => n + (pipe ? pipe.ready + pipe.delayed : 0), 0);
  const figure = (label, value) => html("div", {}, html("dt", {}, label), html("dd", {}, value));
  const pace = explanation?.is_live ? explanation.throughput : null;
  return html(
    "section",
    { class: `card verdict ${explanation?.constraint ? "constrained" : ""}` },
    html(
      "div",
      {},
      label && html("h3", { class: "label" }, label),
      html("h2", {}, sentence(summary)),
      html("p", {}, status.runners === 0 && "No runner is running. ", sentence(advice)),
      explanation?.is_live &&
        explanation.constraint &&
        html("a", { href: link("profile", explanation.constraint) }, "See where it spends its time"),
    ),
    html(
      "dl",
      {},
      pace != null && figure("Throughput", `${amount(pace)}/s`),
      read.length > 0 && figure("Waiting", count(waiting)),
      !label && status.seconds_left != null && figure("Time left", duration(status.seconds_left)),
    ),
  );
}
