// The live runners, and the runs of the last 30 days.

import { get, redraw } from "./api.js";
import { html } from "./dom.js";
import { count, duration, moment, seconds } from "./format.js";
import { needsStore, note, pager, table } from "./parts.js";

const PAGE = 25;
const RUNNER_COLUMNS = {
  Process: (runner) => runner.pid,
  Pipeline: (runner) => runner.pipeline,
  Workers: ({ workers, is_loading }) =>
    is_loading ? "Loading its filters" : Object.entries(workers).map(([name, n]) => `${name}: ${n}`).join(", "),
};
const RUN_COLUMNS = {
  Pipeline: (run) => run.pipeline,
  State: (run) => run.state,
  Took: (run) => duration(run.seconds),
  Entered: (run) => count(run.entered),
  Dead: (run) => count(run.dead),
  "Messages by filter": (run) =>
    Object.entries(run.filters).map(([name, { done, retried, dead }]) =>
      html("p", {}, `${name}: ${count(done)} done, ${count(retried)} retried, ${count(dead)} dead`),
    ),
};

export function runsView() {
  let runs;
  let start = 0;
  const go = (to) => {
    start = to;
    redraw();
  };
  return {
    async load() {
      runs = await get("runs");
    },
    draw(overview) {
      if (!overview.explanation) return needsStore(overview, "record of runners or runs");
      const page = [...(runs ?? []).entries()].slice(start, start + PAGE);
      const started = (_, run) => moment(seconds(run.started_at));
      const runners = [...overview.fleet.runners.entries()];
      return [
        html("h2", {}, "Live runners"),
        table("Host", RUNNER_COLUMNS, runners, { heading: (_, { host }) => host, wordy: true }) ||
          note("No runner is running."),
        html("h2", {}, "Runs of the last 30 days"),
        table("Run", RUN_COLUMNS, page, { heading: started, wordy: true }) ||
          note(runs ? "No run is recorded." : "Reading…"),
        runs && pager("runs", start, PAGE, runs.length, go),
      ];
    },
  };
}
