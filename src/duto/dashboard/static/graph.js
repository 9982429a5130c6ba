// The pipeline as a graph. A node is a pipe, with the filter that reads it underneath.

import { link } from "./api.js";
import { html, svg } from "./dom.js";
import { amount, brief, count, counted, percent } from "./format.js";
import { layOut } from "./layout.js";

export function graph(overview, width, chosen, choose) {
  const { filters, pipes, elsewhere } = overview.status;
  const readers = new Map(Object.entries(filters).map(([name, filter]) => [filter.pipe, name]));
  const outputs = new Map(Object.values(filters).map((filter) => [filter.pipe, filter.to]));
  for (const pipe of Object.keys({ ...pipes, ...elsewhere })) {
    if (!outputs.has(pipe)) outputs.set(pipe, []);
  }
  const { places, edges, nodeWidth, height } = layOut(outputs, width);
  const isChosen = ({ from, to }) => [from, to].includes(filters[chosen]?.pipe);
  edges.sort((a, b) => isChosen(a) - isChosen(b));
  return html(
    "div",
    { class: "graph", style: `height:${height}px` },
    svg(
      "svg",
      { width, height, "aria-hidden": "true" },
      edges.map((edge) => svg("path", { d: edge.path, class: isChosen(edge) && "chosen" })),
    ),
    [...places].map(([pipe, { x, y }]) =>
      html(
        "div",
        { key: pipe, class: "node", style: `left:${x}px;top:${y}px;width:${nodeWidth}px` },
        pipeLabel(pipe, overview.status),
        readers.has(pipe) && filterCard(readers.get(pipe), overview, chosen, choose),
        deadLink(pipe, overview.status),
      ),
    ),
  );
}

function pipeLabel(name, { pipes, elsewhere }) {
  const label = (title, depth, kind = "") =>
    html("div", { class: `pipe ${kind}`, title }, html("span", {}, name), html("b", {}, depth));
  if (Object.hasOwn(elsewhere, name)) return label(`${name} is on ${elsewhere[name]}`, "remote");
  const { ready, delayed, in_flight, capacity } = pipes[name];
  const title = `${name}: ${count(ready)} ready, ${count(delayed)} delayed, ${count(in_flight)} in flight`;
  const depth = brief(ready + delayed);
  if (capacity && ready + delayed + in_flight >= capacity) return label(title, `${depth} full`, "full");
  return label(title, depth, ready + delayed ? "loaded" : "");
}

function deadLink(name, { pipes }) {
  const dead = pipes[name]?.dead;
  const properties = { class: "badge bad", href: link("dead", name), title: `Dead letters of ${name}` };
  return dead > 0 && html("a", properties, `${brief(dead)} dead`);
}

function filterCard(name, { status, explanation }, chosen, choose) {
  const { recent, workers, paused, hold } = status.filters[name];
  const isConstraint = name === explanation?.constraint;
  const mark = paused ? "paused" : hold ? "held" : isConstraint && "constraint";
  return html(
    "button",
    {
      class: `filter ${isConstraint ? "constraint" : ""}`,
      title: recent ? `${name}: ${percent(recent.busy)} busy` : name,
      "aria-pressed": String(name === chosen),
      onclick: () => choose(name),
    },
    html("strong", {}, name),
    status.runners != null &&
      html(
        "span",
        { class: "figures" },
        html("b", {}, `${amount(recent?.rate ?? 0)}/s`),
        html("span", {}, counted(workers, "worker")),
      ),
    recent && html("span", { class: "meter" }, html("i", { style: `width:${percent(recent.busy)}` })),
    mark && html("span", { class: `badge ${mark}` }, mark),
  );
}
