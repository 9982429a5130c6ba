// What can be done to the chosen filter: pause it, scale it, or ask what more workers would give.

import { act, post, redraw } from "./api.js";
import { html, sentence } from "./dom.js";
import { counted } from "./format.js";

const SETTLING_MS = 120;

export function controls() {
  const whatIf = whatIfControl();
  return (overview, name) =>
    html(
      "div",
      { class: "controls", key: name, role: "group", "aria-label": `Controls of ${name}` },
      html("div", { class: "row" }, html("h3", {}, name), pauseButton(overview, name)),
      scaleForm(overview, name),
      overview.explanation && whatIf(overview, name),
    );
}

function pauseButton({ status }, filter) {
  const paused = !status.filters[filter].paused;
  const onclick = () =>
    act("pause", { filter, paused }, () => `${filter} is ${paused ? "paused" : "resumed"}.`);
  return html("button", { onclick }, paused ? "Pause" : "Resume");
}

function scaleForm({ scaled }, filter) {
  const set = Object.hasOwn(scaled, filter) ? scaled[filter] : null;
  const scale = (workers) =>
    act("scale", { filter, workers }, () =>
      workers
        ? `${filter} has ${counted(workers, "worker")} in each runner.`
        : `${filter} follows its code and the allocator again.`,
    );
  const onsubmit = (event) => {
    event.preventDefault();
    scale(event.target.elements.workers.valueAsNumber);
  };
  const field = { type: "number", name: "workers", min: 1, max: 1024, required: true };
  return html(
    "form",
    { class: "row", onsubmit },
    html(
      "label",
      { class: "row" },
      "Workers per runner",
      html("input", { ...field, key: set, value: set, placeholder: "auto" }),
    ),
    html("button", {}, "Scale"),
    set && html("button", { type: "button", onclick: () => scale(null) }, "Auto"),
  );
}

function whatIfControl() {
  const supposed = new Map();
  let answer, timer;
  let asked = 0;
  let resets = 0;

  function suppose(name, workers) {
    const mine = ++asked;
    supposed.set(name, workers);
    redraw();
    clearTimeout(timer);
    timer = setTimeout(async () => {
      const text = await post("what-if", Object.fromEntries(supposed)).then(
        (found) => found.advice,
        (error) => error.message,
      );
      if (mine === asked) answer = text;
      redraw();
    }, SETTLING_MS);
  }

  function reset() {
    clearTimeout(timer);
    supposed.clear();
    [answer, asked, resets] = [undefined, asked + 1, resets + 1];
    redraw();
  }

  return ({ status, explanation }, name) => {
    const now = status.filters[name].workers || explanation.filters[name]?.workers || 1;
    const workers = supposed.get(name) ?? now;
    const slider = html("input", {
      key: resets,
      type: "range",
      min: 1,
      max: Math.min(1024, Math.max(32, 4 * now, workers)),
      value: workers,
      oninput: (event) => suppose(name, event.target.valueAsNumber),
    });
    return [
      html(
        "div",
        { class: "row what-if" },
        html("label", { class: "row" }, "What if", slider),
        html("span", {}, counted(workers, "worker")),
        html("button", { onclick: reset, disabled: !supposed.size }, "Reset"),
      ),
      html("output", {}, answer && sentence(answer)),
    ];
  };
}
