// Retrying and deleting dead letters.

import { act, actionButton } from "./actions.js";
import { html } from "./dom.js";
import { counted } from "./format.js";

/** `chosen` tells the server which. `shown` has their `count`, and how many are `parts` of joins. */
export function settleButtons(suffix, chosen, shown, description) {
  const settle = (action, done, question) =>
    act("dead", { action, ...chosen }, (answer) => outcome(done, answer.count, shown.count), question);
  const warning =
    `\n\nWarning: this deletes ${counted(shown.parts, "part")} of a join. The other parts of the ` +
    "same split are then discarded, and the join is never called for it.";
  const question = `Delete ${counted(shown.count, "dead letter")} of ${chosen.pipe} for good?${description}`;
  return html(
    "div",
    { class: "row actions" },
    actionButton(`Retry${suffix}`, () => settle("retry", "Retrying")),
    actionButton(`Delete${suffix}`, () => settle("delete", "Deleted", question + (shown.parts ? warning : "")), {
      class: "danger",
    }),
  );
}

const outcome = (done, count, expected) =>
  `${done} ${counted(count, "dead letter")}.` +
  (count < expected ? ` ${counted(expected - count, "other")} had already gone.` : "");
