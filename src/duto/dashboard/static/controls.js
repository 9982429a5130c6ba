// What can be done to the chosen filter: pause it, scale it, or look closer.

import { act, actionButton } from "./actions.js";
import { link } from "./api.js";
import { html } from "./dom.js";
import { counted } from "./format.js";

export function controls(overview, name, whatIf) {
  const { paused, pipe } = overview.status.filters[name];
  const toggle = () =>
    act("pause", { filter: name, paused: !paused }, () => `${name} is ${paused ? "resumed" : "paused"}.`);
  return html(
    "div",
    { class: "controls", key: name, role: "group", "aria-label": `Controls of ${name}` },
    html(
      "div",
      { class: "row top" },
      html("h3", {}, name),
      actionButton(paused ? "Resume" : "Pause", toggle),
      overview.explanation && [
        html("a", { href: link("profile", name) }, "Profile"),
        html("a", { href: link("keys", pipe) }, "Busiest keys"),
      ],
    ),
    scaleForm(overview, name),
    overview.explanation && whatIf.draw(overview, name),
  );
}

/** What its code asks for. */
function declared({ least_workers: least, most_workers: most }) {
  if (least === most) return `${least}, fixed`;
  if (most) return `${least} to ${most}`;
  return least > 1 ? `${least} or more` : "auto";
}

function scaleForm({ scaled, fleet }, filter) {
  const set = Object.hasOwn(scaled, filter) ? scaled[filter] : null;
  const inCode = Object.hasOwn(fleet.filters, filter) ? declared(fleet.filters[filter]) : "unknown";
  const scale = (workers) =>
    act("scale", { filter, workers }, () =>
      workers
        ? `${filter} has ${counted(workers, "worker")} in each runner.`
        : `${filter} follows its code again (${inCode}).`,
    );
  const onsubmit = (event) => {
    event.preventDefault();
    scale(event.target.elements.workers.valueAsNumber);
  };
  const field = { type: "number", name: "workers", min: 1, max: 1024, required: true };
  return html(
    "form",
    { class: "row top", onsubmit },
    html(
      "label",
      { class: "row" },
      "Workers per runner",
      html("input", { ...field, key: set, value: set, placeholder: inCode }),
    ),
    actionButton("Scale"),
    set && actionButton(`Back to ${inCode}`, () => scale(null)),
  );
}
