// Small parts that several views share.

import { html, sentence } from "./dom.js";
import { count } from "./format.js";

export const note = (text) => html("p", { class: "note" }, sentence(text));

export const empty = (title, text) =>
  html("section", { class: "card empty" }, html("h2", {}, title), html("p", {}, sentence(text)));

export const needsStore = ({ broker }, what) =>
  empty(`${broker} keeps no ${what}`, "That needs SQLite, PostgreSQL or Redis.");

export function searchForm(label, value, search, button = "Find") {
  const onsubmit = (event) => {
    event.preventDefault();
    search(event.target.elements.wanted.value.trim());
  };
  const field = { name: "wanted", type: "search", value, spellcheck: "false" };
  return html(
    "form",
    { class: "row search", role: "search", onsubmit },
    html("label", { class: "row" }, label, html("input", field)),
    html("button", {}, button),
  );
}

/** `go` is given the start of the page to show. */
export function pager(noun, start, size, total, go) {
  const last = Math.floor((total - 1) / size) * size;
  const button = (label, to) =>
    html("button", { disabled: to === start || to < 0 || to > last, onclick: () => go(to) }, label);
  return (
    total > size &&
    html(
      "div",
      { class: "row pager", role: "group", "aria-label": `Pages of ${noun}` },
      button("First", 0),
      button("Previous", start - size),
      html("span", {}, `${count(start + 1)}–${count(Math.min(total, start + size))} of ${count(total)} ${noun}`),
      button("Next", start + size),
      button("Last", last),
    )
  );
}

/** `rows` are pairs of a name and an entry, and each column makes a cell from those. */
export function table(noun, columns, rows, { marked, heading = (name) => name, wordy } = {}) {
  const headings = [noun, ...Object.keys(columns)].map((text) => html("th", { scope: "col" }, text));
  const row = ([name, entry]) =>
    html(
      "tr",
      { key: name, class: marked?.(name) && "marked" },
      html("th", { scope: "row" }, heading(name, entry)),
      Object.entries(columns).map(([label, cell]) => html("td", { "data-label": label }, cell(entry, name))),
    );
  return (
    rows.length > 0 &&
    html(
      "section",
      { class: `card scrolls ${wordy ? "wordy" : ""}`, tabindex: 0, "aria-label": `${noun}s` },
      html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows.map(row))),
    )
  );
}
