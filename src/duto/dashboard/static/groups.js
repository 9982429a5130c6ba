// The splits that joins still wait for.

import { link } from "./api.js";
import { html } from "./dom.js";
import { count, moment } from "./format.js";
import { empty, note, table } from "./parts.js";

const COLUMNS = {
  Opened: (group) => moment(group.opened_at),
  Arrived: (group) => count(group.arrived),
  Missing: (group) => html("a", { href: link("trace", group.trace) }, `${count(group.pending)} missing`),
  "Dead parts": (group) =>
    group.dead.length
      ? group.dead.map(({ pipe, id, error }) => html("p", {}, html("a", { href: link("dead", pipe, id) }, error)))
      : "None seen",
};

export function groupsView(name) {
  return {
    async load() {},
    draw({ status }) {
      const { open_groups = 0, oldest_groups = [] } = status.filters[name] ?? {};
      if (!open_groups) return empty(`${name} has no open groups`, "A group is open from its split until its last part arrives.");
      return [
        html("h2", {}, `Open groups of ${name}`),
        note(`These are the oldest ${oldest_groups.length} of ${count(open_groups)}. A group's trace shows where each missing part is.`),
        table("Trace", COLUMNS, oldest_groups.map((group, index) => [index, group]), {
          heading: (_, { trace }) => html("a", { href: link("trace", trace) }, html("code", {}, trace)),
          wordy: true,
        }),
      ];
    },
  };
}
