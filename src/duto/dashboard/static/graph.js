// The pipeline as a graph. A node is a pipe, with the filter that reads it underneath.

import { link } from "./api.js";
import { html, svg } from "./dom.js";
import { amount, brief, count, counted, percent } from "./format.js";
import { layOut } from "./layout.js";
import { byPipeline, isConstraint } from "./pipelines.js";

const sizes = new Map();

export function graph(overview, width, chosen, choose) {
  const { filters, pipes, elsewhere } = overview.status;
  const pipelines = [...byPipeline(overview)].map(([label, names]) => ({
    label,
    readers: new Map(names.map((name) => [filters[name].pipe, name])),
    edges: names.flatMap((name) => edgesOf(overview, name)),
  }));
  for (const one of pipelines) one.pipes = new Set([...one.readers.keys(), ...one.edges.map(({ to }) => to)]);
  const others = Object.keys({ ...pipes, ...elsewhere }).filter((pipe) => !pipelines.some((one) => one.pipes.has(pipe)));
  if (others.length) {
    pipelines.push({ label: "Pipes with no recorded filter", readers: new Map(), edges: [], pipes: others });
  }
  const hasLabels = pipelines.length > 1 || pipelines[0]?.label !== "default";
  return pipelines.map((one) =>
    html(
      "div",
      { class: "pipeline", key: one.label },
      hasLabels && html("h3", { class: "label" }, one.label),
      html("div", { class: "scrolls" }, drawing(one, overview, width, chosen, choose)),
    ),
  );
}

function edgesOf({ status, fleet }, name) {
  const { pipe: from, to } = status.filters[name];
  const deadTo = fleet.filters[name]?.dead_to;
  const copies = deadTo && !to.includes(deadTo) ? [{ from, to: deadTo, kind: "copies" }] : [];
  return [...to.map((to) => ({ from, to, kind: "" })), ...copies];
}

function drawing({ pipes, readers, edges }, overview, room, chosen, choose) {
  const node = (pipe, style) =>
    html(
      "div",
      { key: pipe, class: "node", style },
      pipeLabel(pipe, overview.status),
      readers.has(pipe) && filterCard(readers.get(pipe), overview, chosen, choose),
      deadLink(pipe, overview.status),
    );
  const nodes = [...pipes].map((name) => ({ name, ...sizeOf([name, readers.get(name)], () => node(name)) }));
  const { boxes, edges: paths, width, height, scale } = layOut(nodes, edges, room);
  const isChosen = ({ from, to }) => [from, to].includes(overview.status.filters[chosen]?.pipe);
  return html(
    "div",
    { class: "graph", style: `width:${width}px;height:${height}px;zoom:${scale}` },
    svg(
      "svg",
      { width, height, "aria-hidden": "true" },
      paths
        .toSorted((a, b) => isChosen(a) - isChosen(b))
        .map((edge) => svg("path", { d: edge.path, class: `${edge.kind} ${isChosen(edge) ? "chosen" : ""}` })),
    ),
    [...boxes].map(([pipe, box]) => node(pipe, `left:${box.x}px;top:${box.y}px;width:${box.width}px`)),
  );
}

/** Measured once, so that no name is cut, and nothing moves as the figures change. */
function sizeOf(names, make) {
  const key = JSON.stringify(names);
  if (!sizes.has(key)) {
    const probe = document.body.appendChild(make());
    sizes.set(key, { width: probe.offsetWidth + 1, height: probe.offsetHeight });
    probe.remove();
  }
  return sizes.get(key);
}

function pipeLabel(name, { pipes, elsewhere }) {
  const label = (title, depth, kind = "") =>
    html("div", { class: `pipe ${kind}`, title }, html("span", {}, name), html("b", {}, depth));
  if (Object.hasOwn(elsewhere, name)) return label(`${name} is on ${elsewhere[name]}`, "remote");
  if (!Object.hasOwn(pipes, name)) return label(name, "?");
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

function filterCard(name, overview, chosen, choose) {
  const { status } = overview;
  const { recent, workers, paused, hold } = status.filters[name];
  const isLimit = isConstraint(overview, name);
  const mark = paused ? "paused" : hold ? "held" : isLimit && "constraint";
  return html(
    "button",
    {
      class: `filter ${isLimit ? "constraint" : ""}`,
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
    status.runners != null &&
      html("span", { class: "meter" }, html("i", { style: `width:${percent(recent?.busy ?? 0)}` })),
    mark && html("span", { class: `badge ${mark}` }, mark),
  );
}
