// Single dead letters: a line each, which opens to its body, its traceback and an editor.

import { act, actionButton } from "./actions.js";
import { address, get, link, redraw } from "./api.js";
import { settleButtons } from "./dead-actions.js";
import { html } from "./dom.js";
import { counted, moment } from "./format.js";
import { note } from "./parts.js";

/** Gives a function that draws one. A letter whose id is searched for starts open. */
export function letterList(pipe, match) {
  const states = new Map();

  return (listed, title, hasTraces) => {
    const { id, trace, error, attempts, died_at, preview, is_part } = listed;
    const key = `${id} ${died_at}`;
    if (!states.has(key)) states.set(key, { isOpen: id === match });
    const state = states.get(key);
    const which = { pipe, id, match };
    const ontoggle = async (event) => {
      state.isOpen = event.target.open;
      if (state.isOpen) state.letter = await get("letter", which).catch((failure) => failure);
      redraw();
    };
    const edit = () => {
      state.draft = state.letter.body;
      redraw();
    };
    return html(
      "details",
      { key, open: state.isOpen, ontoggle },
      html(
        "summary",
        {},
        html("code", {}, id),
        html("span", { class: "when" }, `${counted(attempts, "attempt")} · ${moment(died_at)}`),
        error !== title && html("span", { class: "error" }, error),
        html("span", { class: "preview" }, preview),
      ),
      state.isOpen &&
        html(
          "div",
          { class: "letter" },
          contents(state.letter),
          state.draft != null && editor(pipe, id, state, hasTraces),
          html(
            "div",
            { class: "row top" },
            settleButtons("", { pipe, ids: [id] }, { count: 1, parts: Number(is_part) }, `\n${id}`),
            state.letter?.edited_as && state.draft == null && html("button", { onclick: edit }, "Edit"),
            html("a", { href: address("body", which), download: id }, "Download the body"),
            hasTraces && html("a", { href: link("trace", trace) }, "See its trace"),
          ),
        ),
    );
  };
}

function contents(letter) {
  if (!letter || letter instanceof Error) return html("p", {}, letter?.message ?? "Reading…");
  const part = (title, text, kind) =>
    text && [html("h4", {}, title), html("pre", { class: kind, tabindex: 0 }, text)];
  const headers = Object.entries(letter.headers).map(([name, value]) => `${name}: ${value}`);
  return html(
    "div",
    {},
    part(`Body (${letter.content_type})`, letter.body || " "),
    letter.is_cut && note("This is only the start. Download the body to see it all."),
    part("Key", letter.key),
    part("Headers", headers.join("\n")),
    part("Traceback", letter.traceback, "traceback") || part("Error", letter.error),
  );
}

function editor(pipe, id, state, hasTraces) {
  const json = state.letter.edited_as === "json";
  const close = () => {
    state.draft = null;
    redraw();
  };
  const retry = async () => {
    const describe = () => "Retrying it with the corrected body.";
    if (await act("letter", { pipe, id, body: state.draft, json }, describe)) close();
  };
  const field = { rows: 8, spellcheck: "false", oninput: (event) => (state.draft = event.target.value) };
  return html(
    "div",
    { class: "editor" },
    html("label", {}, html("h4", {}, `Corrected body, as ${json ? "JSON" : "text"}`), html("textarea", field, state.draft)),
    note(hasTraces ? "The original stays in its trace." : "This broker keeps no history, so the original is lost."),
    html("div", { class: "row" }, actionButton("Retry with this body", retry), html("button", { onclick: close }, "Cancel")),
  );
}
