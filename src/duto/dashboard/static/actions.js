// Changing things: one change at a time, and none until the last one's effect has been seen.

import { post, redraw, reload } from "./api.js";
import { html } from "./dom.js";

const TOAST_MS = 8000;
const SEEING_MS = 600;

let toastTimer;
let phase = "idle";

/** Ask `question` if there is one, make the change, and say how it went. True if it was made. */
export async function act(name, body, describe, question) {
  if (phase !== "idle" || (question && !confirm(question))) return false;
  phase = "working";
  toast("Working…");
  redraw();
  try {
    toast(describe(await post(name, body)));
    return true;
  } catch (error) {
    const doubt = error.status ? "" : " The change may or may not have been made.";
    toast(error.message + doubt);
    return false;
  } finally {
    toastTimer = setTimeout(toast, TOAST_MS, "");
    phase = "reading";
    reload();
  }
}

/** The page has been drawn from a new reading. */
export function noteFresh() {
  if (phase !== "reading") return;
  phase = "showing";
  setTimeout(() => {
    phase = "idle";
    redraw();
  }, SEEING_MS);
}

/** A button that changes something. With no `onclick`, it submits its form. */
export function actionButton(label, onclick, properties = {}) {
  const once = (event) => (event.detail > 1 ? event.preventDefault() : onclick?.());
  // Not `disabled`, which would take the keyboard's focus away.
  const state = { "aria-disabled": phase !== "idle" && "true", type: onclick && "button" };
  return html("button", { ...properties, ...state, onclick: once }, label);
}

function toast(text) {
  clearTimeout(toastTimer);
  document.getElementById("toast").textContent = text;
}
