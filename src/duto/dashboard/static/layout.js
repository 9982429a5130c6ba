// Where the nodes and edges of a graph go: across the page if they fit, and else down it.

import { Graph, layout } from "./dagre/dagre.js";

const LEAST_SCALE = 0.8;
const ARROW = 6;
const known = new Map();

/** `nodes` have a `name`, a `width` and a `height`, and `edges` have `from` and `to`. */
export function layOut(nodes, edges, width) {
  const key = JSON.stringify([nodes, edges]);
  if (known.size > 100) known.clear();
  if (!known.has(key)) known.set(key, ["LR", "TB"].map((way) => arrange(nodes, edges, way)));
  const [across, down] = known.get(key);
  const best = across.width * LEAST_SCALE <= width || across.width <= down.width ? across : down;
  return { ...best, scale: Math.max(LEAST_SCALE, Math.min(1, width / best.width)) };
}

function arrange(nodes, edges, rankdir) {
  const graph = new Graph();
  graph.setGraph({ rankdir, nodesep: 24, edgesep: 14, ranksep: 40, marginx: 16, marginy: 20 });
  // By number, since the library takes some names, such as "constructor", for its own.
  const ids = new Map(nodes.map(({ name }, index) => [name, `n${index}`]));
  for (const { name, width, height } of nodes) graph.setNode(ids.get(name), { width, height });
  for (const { from, to } of edges) if (from !== to) graph.setEdge(ids.get(from), ids.get(to), {});
  layout(graph);
  const box = (name) => {
    const { x, y, width, height } = graph.node(ids.get(name));
    return { x: x - width / 2, y: y - height / 2, width, height };
  };
  const points = ({ from, to }) =>
    from === to ? loop(box(from)) : graph.edge(ids.get(from), ids.get(to)).points;
  return {
    width: graph.graph().width,
    height: graph.graph().height,
    boxes: new Map(nodes.map(({ name }) => [name, box(name)])),
    edges: edges.map((edge) => ({ ...edge, path: curve(points(edge)) })),
  };
}

const loop = ({ x, y, width }) =>
  [[-20, 0], [-20, -16], [-48, -16], [-48, 0]].map(([dx, dy]) => ({ x: x + width + dx, y: y + dy }));

function curve(points) {
  const text = ({ x, y }) => `${x.toFixed(1)},${y.toFixed(1)}`;
  const between = (a, b) => text({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
  const bends = points
    .slice(1, -1)
    .map((point, i) => `L${between(points[i], point)}Q${text(point)} ${between(point, points[i + 2])}`);
  const [before, tip] = points.slice(-2);
  const angle = Math.atan2(tip.y - before.y, tip.x - before.x);
  const barb = (turn) =>
    text({ x: tip.x - ARROW * Math.cos(angle + turn), y: tip.y - ARROW * Math.sin(angle + turn) });
  return `M${text(points[0])}${bends.join("")}L${text(tip)}M${barb(0.5)}L${text(tip)}L${barb(-0.5)}`;
}
