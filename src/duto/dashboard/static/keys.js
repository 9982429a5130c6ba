// The keys with the most ready messages in one pipe.

import { get, orProblem } from "./api.js";
import { html } from "./dom.js";
import { count, counted, percent } from "./format.js";
import { note, table } from "./parts.js";

export function keysView(pipe) {
  let found;
  return {
    async load() {
      found = await orProblem(get("keys", { pipe }));
    },
    draw() {
      const title = html("h2", {}, `The busiest keys of ${pipe}`);
      if (!found || found.problem) return [title, note(found?.problem ?? "Counting…")];
      const { keys, read, without_key, is_complete } = found;
      const columns = { Waiting: (n) => count(n), Share: (n) => percent(n / read) };
      const scope = is_complete ? "It has" : "Still counting. So far there are";
      return [
        title,
        note(`${scope} ${counted(read, "ready message")}, of which ${count(without_key)} have no key.`),
        table("Key", columns, keys.map(({ key, waiting }) => [key, waiting]), { wordy: true }),
      ];
    },
  };
}
