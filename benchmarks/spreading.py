"""Whether slow calls spread over workers and runners, although their messages came together."""

import time
from collections import Counter
from functools import partial
from statistics import median

from benchmarks import table
from benchmarks.options import STORES, parse
from benchmarks.rig import Rig, server
from tests.project import eventually

WORKERS = 4
CALL_SECONDS = 0.01


def time_calls(rig, sleeps, awaited):
    """Sends them at once to idle runners. Gives the seconds until that many calls are stored."""
    began = time.monotonic()
    rig.send("p0", sleeps)
    rig.time_to_pass(awaited, pipe="p1")
    return time.monotonic() - began


def start(rig):
    runner = rig.run()
    eventually(lambda: len(runner.descendants()) > WORKERS)
    time.sleep(0.5)  # For the last of them to load.
    return runner


def behind_a_fast_filter(runners, broker, options):
    count = options.scaled(800 * runners)

    def run():
        with Rig([{}], broker.new_url(), sleepers=WORKERS) as rig:
            started = [start(rig) for _ in range(runners)]
            seconds = time_calls(rig, [CALL_SECONDS] * count, count)
            calls = Counter(rig.bodies("p2"))
            assert calls.total() == count
            busy = [[calls[w.pid] for w in r.descendants() if w.pid in calls] for r in started]
        return seconds, [sorted(each + [0] * (WORKERS - len(each)), reverse=True) for each in busy]

    runs = sorted(run() for _ in range(options.runs))
    # The shares are those of the slowest run.
    shares = "; ".join(
        f"{sum(each) / count:.0%} ({', '.join(f'{calls / count:.0%}' for calls in each)})"
        for each in runs[-1][1]
    )
    ideal = count * CALL_SECONDS / (WORKERS * runners)
    work = f"{count:,} calls of 10 ms, {runners} x {WORKERS} workers"
    return work, [seconds for seconds, _ in runs], ideal, shares


def behind_a_long_call(broker, options):
    def run():
        with Rig([{}], broker.new_url(), sleepers=WORKERS) as rig:
            start(rig)
            return time_calls(rig, [0] * 1000 + [20] + [0.1] * 40, 1040)

    work = "40 calls of 0.1 s, after 1,000 instant ones and one of 20 s"
    return work, [run() for _ in range(options.runs)], 40 * 0.1 / (WORKERS - 1), ""


CASES = {
    "workers": partial(behind_a_fast_filter, 1),
    "runners": partial(behind_a_fast_filter, 2),
    "long-call": behind_a_long_call,
}


def main():
    options = parse(__doc__, CASES, STORES)
    table.heading("Work", "Store", "Seconds", "Slowest run", "Ideal", "Each runner (its workers)")
    for kind in options.stores:
        with server(kind) as broker:
            for name in options.cases:
                work, runs, ideal, shares = CASES[name](broker, options)
                times = (f"{seconds:.2f}" for seconds in (median(runs), max(runs), ideal))
                table.row(work, kind, *times, shares)


if __name__ == "__main__":
    main()
