// Filters that wait for something they depend on, in all runners.

import { act, actionButton } from "./actions.js";
import { html } from "./dom.js";
import { clock, moment, seconds } from "./format.js";

export const holds = ({ status }) =>
  Object.entries(status.filters).map(([name, filter]) => filter.hold && notice(name, filter));

function notice(filter, { hold: { cause, error, since, until }, paused }) {
  const isOutage = cause === "outage";
  const [title, next, label, done] = isOutage
    ? ["is held through an outage", "Its next probe is due at", "Probe now", "probes at once"]
    : ["has asked for a pause", "The pause ends at", "End the pause", "is resumed"];
  const onclick = () => act("pause", { filter, paused: false }, () => `${filter} ${done}.`);
  return html(
    "section",
    { class: "card notice hold", key: filter },
    html(
      "div",
      {},
      html("h2", {}, `${filter} ${title}`),
      html("p", { class: "error" }, error),
      html(
        "p",
        { class: "note" },
        `It has been held since ${moment(seconds(since))}, and spends no attempts. `,
        paused ? "It is also paused, until you resume it." : `${next} ${clock(seconds(until))}.`,
      ),
    ),
    !paused && actionButton(label, onclick),
  );
}
