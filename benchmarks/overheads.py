"""What Duto itself takes: CPU, memory and start-up time.

--store bears on the idle runner, and on the backlog, which otherwise is on SQLite.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import psutil

import duto
from benchmarks import usage
from benchmarks.options import STORES, run_cases
from benchmarks.rig import TRIVIAL, Rig, medians, server
from duto.model.envelope import MIB

CORES = len(os.sched_getaffinity(0))


def idle(kind, seconds):
    with server(kind) as broker, Rig(TRIVIAL, broker.new_url()) as rig:
        runner = rig.run()
        time.sleep(seconds)
        share = usage.share_of_a_core(runner.pid, seconds)
    print(f"An idle runner on {kind}, with its workers: {share:.1%} of a core")


def burn(_):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass


def against_a_pool(options):
    count = options.scaled(500 * CORES)

    def pool():
        with multiprocessing.Pool(CORES) as workers:
            began = time.monotonic()
            workers.map(burn, range(count))
            return time.monotonic() - began

    def pipeline(**settings):
        with Rig([{"cpu": 0.01}], options=settings) as rig:
            rig.load(count)
            rig.run()
            return rig.time_to_pass(count)

    pooled, fixed, automatic = medians(
        pool, partial(pipeline, workers=CORES), pipeline, runs=options.runs
    )
    print(
        f"{count:,} calls of 10 ms of CPU, against multiprocessing.Pool: {pooled / fixed:.1%} "
        f"with workers={CORES}, {pooled / automatic:.1%} starting from one worker"
    )


def pace_and_peak(rig, count):
    """Messages a second, and the runner's largest resident size in MiB."""
    runner = psutil.Process(rig.run().pid)
    return count / rig.time_to_pass(count), usage.peak_mib([runner])


def backlogs(options):
    counts = options.scaled(200_000), options.scaled(2_000_000)

    def run(kind, count, peaks):
        with server(kind) as broker, Rig(TRIVIAL, broker.new_url()) as rig:
            rig.load(count)
            pace, peak = pace_and_peak(rig, count)
        peaks[count] = max(peak, peaks.get(count, 0))
        return pace

    for kind in options.store or ["sqlite"]:
        peaks = {}
        small, large = medians(*(partial(run, kind, n, peaks) for n in counts), runs=options.runs)
        print(
            f"On {kind}, a backlog of {counts[1]:,} passes at {large:,.0f} a second, "
            f"{large / small:.0%} of the speed of {counts[0]:,}; "
            f"the runner peaks at {peaks[counts[1]]:.0f} and {peaks[counts[0]]:.0f} MiB"
        )


def large_bodies(_):
    for megabytes in (1, 20):
        with Rig(TRIVIAL, blobs="blobs", sink=True) as rig:
            app = duto.Pipeline(url=rig.url, blobs=rig.folder / "blobs")
            app.pipe("p0").send_many([os.urandom(megabytes * MIB)] * 20)
            _, peak = pace_and_peak(rig, 20)
        print(f"Twenty blobs of {megabytes} MiB: the runner peaks at {peak:.0f} MiB")


def commands(options):
    rows = options.scaled(500_000)
    with Rig([]) as rig:

        def seconds(*arguments):
            began = time.monotonic()
            command = [sys.executable, "-m", "duto", *arguments]
            subprocess.run(command, env=rig.environment, capture_output=True, check=True)
            return time.monotonic() - began

        for arguments in (["--help"], ["send", "p", "hello"]):
            median = statistics.median(seconds(*arguments) for _ in range(9))
            print(f"duto {' '.join(arguments)}: {median:.2f} s")
        table = rig.folder / "rows.csv"
        table.write_text("id,buyer,pages\n" + "".join(f"{n},Ann Lee,1-20\n" for n in range(rows)))
        [median] = medians(partial(seconds, "send", "p", "--file", str(table)), runs=options.runs)
        print(f"duto send --file: {rows / median:,.0f} rows a second")


def idle_runners(options):
    for kind in options.stores:
        idle(kind, 10 * options.scale)


CASES = {
    "commands": commands,
    "idle": idle_runners,
    "pool": against_a_pool,
    "backlog": backlogs,
    "blobs": large_bodies,
}


if __name__ == "__main__":
    run_cases(__doc__, CASES, STORES)
