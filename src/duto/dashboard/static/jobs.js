// Jobs, with their progress.

import { act, actionButton } from "./actions.js";
import { get, link, orProblem } from "./api.js";
import { html } from "./dom.js";
import { amount, count, counted } from "./format.js";
import { needsStore, note, searchForm, table } from "./parts.js";

const COLUMNS = {
  State: ({ state }) => html("span", { class: `badge ${state === "failed" ? "bad" : ""}` }, state),
  "Messages left": (job) => count(job.pending),
  Progress: ({ progress }) => (progress ? meter(...progress) : "–"),
  Error: ({ id, state, error, dead_in }) =>
    state !== "failed" ? "–" : dead_in ? html("a", { href: link("dead", dead_in, id) }, error) : error,
  Actions: (job) => (job.pending > 0 && job.state !== "cancelled" ? cancelButton(job) : "–"),
};

export function jobsView(id) {
  let found;
  return {
    async load({ explanation }) {
      if (!explanation) return;
      found = await (id ? orProblem(get("job", { id }).then((job) => ({ jobs: [job] }))) : get("jobs"));
    },
    draw(overview) {
      if (!overview.explanation) return needsStore(overview, "jobs");
      const heading = (id) => html("a", { href: link("trace", id) }, html("code", {}, id));
      const rows = (found?.jobs ?? []).map((job) => [job.id, job]);
      return [
        searchForm("Job id", id, (wanted) => (location.hash = link("jobs", wanted))),
        note(found?.problem ?? (id ? "" : scope(found))),
        table("Job", COLUMNS, rows, { heading, wordy: true }),
      ];
    },
  };
}

const scope = (found) =>
  found?.is_complete
    ? `Found ${counted(found.jobs.length, "job")} by recent hops and the first messages of each pipe. ` +
      "There may be others, which you can find by their ids."
    : "Searching…";

const meter = (done, total) =>
  total ? [html("progress", { value: done, max: total }), ` ${amount(done)} of ${amount(total)}`] : amount(done);

function cancelButton({ id, pending }) {
  const question = `Cancel the job ${id}, and remove its ${counted(pending, "message")}?`;
  const describe = (answer) => (answer.count ? "The job is cancelled." : "The job had already ended.");
  return actionButton("Cancel", () => act("cancel", { id }, describe, question), { class: "danger" });
}
