"""One call that yields 990,000 parts for a join, and one that yields a tenth of that.

The parts pass a trivial filter on their way. Meanwhile single messages pass another filter, and
the longest stall is the longest that one of them took, from its send until it was received.
Memory is the peak resident size of the largest process in each role, idle size included.
"""

import time
from statistics import median

import psutil

from benchmarks import table, usage
from benchmarks.options import STORES, parse
from benchmarks.rig import BODY, Rig, server
from duto.model.envelope import MIB

PARTS = {"tenth": 99_000, "whole": 990_000}
PATIENCE = 300


def pass_one(rig):
    began = time.monotonic()
    rig.app.pipe("p0").send(BODY)
    with rig.app.pipe("p1").receive(limit=1, wait=PATIENCE) as messages:
        assert [message.body for message in messages] == [BODY]
    return time.monotonic() - began


def split_and_join(kind, parts):
    """On a new server, since a peak is never forgotten."""
    with server(kind) as broker:
        servers = usage.children()
        with Rig([{}], broker.new_url(), large_split=len(BODY)) as rig:
            runner = rig.run()
            pass_one(rig)
            stall = worker_peak = server_peak = 0.0
            began = time.monotonic()
            rig.send("orders", [parts])
            while True:
                stall = max(stall, pass_one(rig))
                joined, seconds = rig.bodies("joined"), time.monotonic() - began
                # Read often, since a process that ends takes its peak with it.
                worker_peak = max(worker_peak, usage.peak_mib(runner.descendants()))
                server_peak = max(server_peak, usage.peak_mib(usage.family(servers)))
                if joined:
                    break
                assert seconds < PATIENCE, runner.log
                assert not any(tally.failed for tally in rig.broker.tallies().values()), runner.log
                time.sleep(0.1)
            assert joined == [parts]
            runner_peak = usage.peak_mib([psutil.Process(runner.pid)])
    return seconds, stall, runner_peak, worker_peak, server_peak


def main():
    options = parse(__doc__, PARTS, STORES)
    times = "Seconds", "µs a part", "Longest stall, s"
    table.heading("Store", "Parts", *times, "Parts, MiB", "Runner", "Worker", "Server")
    for kind in options.stores:
        for name in options.cases:
            parts = options.scaled(PARTS[name])
            runs = [split_and_join(kind, parts) for _ in range(options.runs)]
            seconds, stall, *peaks = map(median, zip(*runs, strict=True))
            times = f"{seconds:.1f}", f"{1e6 * seconds / parts:.1f}", f"{stall:.2f}"
            sizes = (f"{size:,.0f}" if size else "" for size in (parts * len(BODY) / MIB, *peaks))
            table.row(kind, f"{parts:,}", *times, *sizes)


if __name__ == "__main__":
    main()
