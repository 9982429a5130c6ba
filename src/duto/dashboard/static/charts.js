// Throughput, depth and latency over time, with a line for each filter.

import { redraw } from "./api.js";
import { html, svg } from "./dom.js";
import { amount, brief, clock, count, duration } from "./format.js";

const COLOURS = 7;
const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [132, 54, 4, 8, 20];
const [GAP, PADDING] = [12, 30];
// In the order of a point's fields.
const KINDS = [
  { title: "Throughput", unit: "messages a second", format: amount },
  { title: "Depth", unit: "ready messages", format: brief },
  { title: "Wait", unit: "mean, in the pipe", format: duration },
  { title: "Call time", unit: "95th percentile", format: duration },
];

let pointedAt = null;

export function charts({ times, pipes, depth_limit }, { status, explanation }, chosen, width) {
  if (times.length < 2) {
    return html("p", { class: "card empty" }, "Charts appear after a few seconds of work.");
  }
  const measured = Object.entries(status.filters).filter(([, f]) => Object.hasOwn(pipes, f.pipe));
  // Past a handful, colours cannot be told apart, so only the two lines that matter have one.
  const colour = (name, index) => {
    if (name === explanation.constraint) return "limit";
    if (measured.length <= COLOURS) return `series-${index}`;
    return name === chosen ? "series-0" : "other";
  };
  const lines = measured.map(([name, { pipe }], index) => ({
    name,
    colour: colour(name, index),
    isChosen: name === chosen,
    points: pipes[pipe],
  }));
  const across = width >= 1100 ? 4 : width >= 600 ? 2 : 1;
  const each = Math.floor((width - GAP * (across - 1)) / across) - PADDING;
  const entry = (colour, text) => html("li", { class: colour }, text);
  return html(
    "section",
    { "aria-label": "Charts" },
    html(
      "div",
      { class: "charts", style: `--across:${across}` },
      KINDS.map((kind, field) => chart(kind, field, times, lines, each, field === 1 && depth_limit)),
    ),
    html(
      "ul",
      { class: "legend" },
      lines.filter((line) => line.colour !== "other").map((line) => entry(line.colour, line.name)),
      measured.length > COLOURS && entry("other", "the other filters"),
    ),
  );
}

function chart({ title, unit, format }, field, times, lines, width, limit) {
  const values = (line) => line.points.map((point) => point?.[field] ?? null);
  const most = Math.max(0, ...lines.map((line) => Math.max(...values(line))));
  const chosen = lines.find((line) => line.isChosen);
  const ceiling = roundUp(limit ? Math.max(most, 2) : most || 1);
  const { ticks, share, isLog } = axis(ceiling, chosen ? Math.max(...values(chosen)) : 0);
  const span = width - LEFT - RIGHT;
  const x = (index) => LEFT + (span * index) / (times.length - 1);
  const y = (value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - share(value));
  const point = (time) => {
    if (time === pointedAt) return;
    pointedAt = time;
    redraw();
  };
  const onpointermove = (event) => {
    const across = event.clientX - event.currentTarget.getBoundingClientRect().left - LEFT;
    point(times[Math.round((across / span) * (times.length - 1))] ?? null);
  };
  const at = times.indexOf(pointedAt);
  const reading = chosen && values(chosen).at(at);
  const weight = (line) => line.isChosen + (line.colour !== "other");
  const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
  return html(
    "figure",
    { class: "card" },
    html(
      "figcaption",
      {},
      html("h3", {}, title),
      html("span", {}, limit && most >= limit ? `counted up to ${count(limit)}` : unit),
      html(
        "p",
        {},
        chosen && [`${chosen.name} `, html("b", {}, reading == null ? "–" : format(reading))],
        at >= 0 ? ` at ${clock(pointedAt)}` : isLog && " · log scale",
      ),
    ),
    svg(
      "svg",
      {
        width,
        height: HEIGHT,
        role: "img",
        "aria-label": `${title}: at most ${format(most)}`,
        onpointermove,
        onpointerleave: () => point(null),
      },
      ticks.map((value) => [
        svg("path", { class: "grid", d: `M${LEFT},${y(value)}h${span}` }),
        label(LEFT - 6, y(value) + 4, "end", format(value)),
      ]),
      label(LEFT, HEIGHT - 3, "start", clock(times[0])),
      label(LEFT + span, HEIGHT - 3, "end", clock(times.at(-1))),
      lines
        .toSorted((a, b) => weight(a) - weight(b))
        .map((line) =>
          svg("path", {
            class: `line ${line.colour} ${line.isChosen ? "chosen" : ""}`,
            d: path(values(line), x, y),
          }),
        ),
      at >= 0 && svg("path", { class: "cursor", d: `M${x(at)},${TOP}V${y(0)}` }),
    ),
  );
}

// Logarithmic where another filter's burst would flatten the chosen line.
function axis(ceiling, peak) {
  if (!peak || peak > ceiling / 12) {
    return { ticks: [0, ceiling / 2, ceiling], share: (value) => value / ceiling };
  }
  const tick = 10 ** Math.floor(Math.log10(peak));
  const share = (value) => Math.log1p((5 * value) / tick) / Math.log1p((5 * ceiling) / tick);
  return { ticks: [0, tick, ceiling], share, isLog: true };
}

// A gap breaks the line, and the `h0` leaves a dot where a point stands alone.
const path = (values, x, y) =>
  values
    .map((value, index) => {
      if (value === null) return "";
      const place = `${x(index).toFixed(1)},${y(value).toFixed(1)}`;
      return values[index - 1] == null ? `M${place}h0` : `L${place}`;
    })
    .join("");

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value * 0.999);
}
