// Where the nodes and edges of a graph go. Columns follow the flow and wrap like lines of text.

const NODE_HEIGHT = 92;
const MIDDLE = NODE_HEIGHT / 2;
const ROW = NODE_HEIGHT + 20;
const CHANNEL = 32;
const MOST_IN_COLUMN = 6;
const LANES = [0, -5, 5];

/** `outputs` maps each node to those it feeds, upstream first. */
export function layOut(outputs, width) {
  const columns = inColumns(outputs);
  const [gap, leastWidth] = width < 600 ? [26, 130] : [38, 148];
  const across = Math.max(1, Math.min(columns.length, Math.floor((width - gap) / (leastWidth + gap))));
  const nodeWidth = Math.min(210, Math.floor((width - gap) / across - gap));
  const left = (width - across * (nodeWidth + gap) + gap) / 2;
  const places = new Map();
  let top = CHANNEL - 8;
  for (let first = 0; first < columns.length; first += across) {
    const band = columns.slice(first, first + across);
    const rows = Math.max(...band.map((column) => column.length));
    band.forEach((column, index) =>
      column.forEach((node, row) =>
        places.set(node, {
          x: left + index * (nodeWidth + gap),
          y: top + (row + (rows - column.length) / 2) * ROW,
          column: index,
          top,
          lane: LANES[places.size % LANES.length],
        }),
      ),
    );
    top += rows * ROW - (ROW - NODE_HEIGHT) + CHANNEL;
  }
  const edges = [...outputs].flatMap(([from, targets]) =>
    targets.map((to) => ({ from, to, path: route(places.get(from), places.get(to), nodeWidth, gap) })),
  );
  return { places, edges, nodeWidth, height: top - 8 };
}

function inColumns(outputs) {
  // In this order only the edges that close a cycle point backwards.
  const order = [];
  const seen = new Set();
  const visit = (node) => {
    if (seen.has(node)) return;
    seen.add(node);
    outputs.get(node).forEach(visit);
    order.unshift(node);
  };
  [...outputs.keys()].forEach(visit);
  const depths = new Map();
  const feeders = (node) => [...depths.keys()].filter((other) => outputs.get(other).includes(node));
  for (const node of order) {
    depths.set(node, Math.max(-1, ...feeders(node).map((other) => depths.get(other))) + 1);
  }
  const layers = [];
  for (const node of outputs.keys()) (layers[depths.get(node)] ??= []).push(node);
  const rows = new Map();
  return layers.flatMap((layer) => {
    const pull = (node) => Math.min(1e9, ...feeders(node).map((other) => rows.get(other) ?? 1e9));
    layer.sort((a, b) => pull(a) - pull(b)).forEach((node, row) => rows.set(node, row));
    const size = Math.ceil(layer.length / Math.ceil(layer.length / MOST_IN_COLUMN));
    return Array.from({ length: Math.ceil(layer.length / size) }, (_, index) =>
      layer.slice(index * size, (index + 1) * size),
    );
  });
}

// Any edge but one to the next column keeps to the gaps, so that it passes behind no node.
function route(from, to, nodeWidth, gap) {
  const [x1, y1, x2, y2] = [from.x + nodeWidth, from.y + MIDDLE, to.x - 6, to.y + MIDDLE];
  const arrow = `M${x2},${y2 - 3}l4,3l-4,3z`;
  if (from.top === to.top && to.column === from.column + 1) {
    const middle = (x1 + x2) / 2;
    return `M${x1},${y1}C${middle},${y1} ${middle},${y2} ${x2},${y2}${arrow}`;
  }
  const out = x1 + gap / 2 + to.lane - 3;
  const [back, over] = [to.x - gap / 2 + to.lane / 2 - 2, to.top - CHANNEL / 2 + to.lane];
  const corners = [[x1, y1], [out, y1], [out, over], [back, over], [back, y2], [x2, y2]];
  return rounded(corners) + arrow;
}

function rounded(points) {
  const near = ([x, y], [towardsX, towardsY]) => {
    const step = (distance) => Math.sign(distance) * Math.min(7, Math.abs(distance) / 2);
    return [x + step(towardsX - x), y + step(towardsY - y)];
  };
  const turns = points
    .slice(1, -1)
    .map((point, index) => `L${near(point, points[index])}Q${point} ${near(point, points[index + 2])}`);
  return `M${points[0]}${turns.join("")}L${points.at(-1)}`;
}
