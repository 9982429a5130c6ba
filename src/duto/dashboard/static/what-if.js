// Asking what other numbers of workers would give. The answer is kept current.

import { orProblem, post, redraw } from "./api.js";
import { html, sentence } from "./dom.js";
import { counted } from "./format.js";

const SETTLING_MS = 120;

export function whatIf() {
  const supposed = new Map();
  let answer, timer;
  let asked = 0;
  let resets = 0;

  /** For the chosen filter's pipeline. A filter that cannot be predicted is left out, and named. */
  async function load({ fleet }, chosen) {
    const mine = ++asked;
    const pipeline = fleet.filters[chosen]?.pipeline;
    const wanted = [...supposed].filter(([name]) => fleet.filters[name]?.pipeline === pipeline);
    const ask = (pairs) => orProblem(post("what-if", Object.fromEntries(pairs)));
    let found = wanted.length ? [await ask(wanted)] : [];
    if (found[0]?.problem && wanted.length > 1) {
      const each = [];
      for (const pair of wanted) each.push(await ask([pair]));
      const sound = wanted.filter((_, index) => !each[index].problem);
      found = [...(sound.length ? [await ask(sound)] : []), ...each.filter((one) => one.problem)];
    }
    if (mine === asked) answer = { pipeline, text: found.map((one) => one.problem ?? one.advice).join(" ") };
  }

  function suppose(overview, name, workers) {
    supposed.set(name, workers);
    [answer, asked] = [undefined, asked + 1];
    redraw();
    clearTimeout(timer);
    // After a failure the next poll asks again, and says what is wrong.
    timer = setTimeout(() => load(overview, name).then(redraw, redraw), SETTLING_MS);
  }

  function reset() {
    clearTimeout(timer);
    supposed.clear();
    [answer, asked, resets] = [undefined, asked + 1, resets + 1];
    redraw();
  }

  function draw(overview, name) {
    const { status, explanation, fleet } = overview;
    const now = status.filters[name].workers || explanation.filters[name]?.workers || 1;
    const workers = supposed.get(name) ?? now;
    const slider = html("input", {
      key: resets,
      type: "range",
      min: 1,
      max: Math.min(1024, Math.max(32, 4 * now, workers)),
      value: workers,
      oninput: (event) => suppose(overview, name, event.target.valueAsNumber),
    });
    const text = answer && answer.pipeline === fleet.filters[name]?.pipeline && answer.text;
    return [
      html(
        "div",
        { class: "row what-if" },
        html("label", { class: "row" }, "What if", slider),
        html("span", {}, counted(workers, "worker")),
        html("button", { onclick: reset, disabled: !supposed.size }, "Reset"),
      ),
      html("output", {}, text && sentence(text)),
    ];
  }

  return { load, draw };
}
