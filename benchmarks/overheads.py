"""What Duto itself takes: CPU, memory and start-up time."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import psutil

import duto
from benchmarks.rig import TRIVIAL, Rig, medians, server
from duto.model.envelope import MIB

CORES = len(os.sched_getaffinity(0))


def idle(kind):
    with server(kind) as broker, Rig(TRIVIAL, broker.new_url()) as rig:
        runner = rig.run()
        time.sleep(10)
        processes = [psutil.Process(runner.pid), *runner.descendants()]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(10)
        used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    print(f"An idle runner on {kind}, with its workers: {used / 10:.1%} of a core")


def burn(_):
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass


def against_a_pool(count=3000):
    def pool():
        with multiprocessing.Pool(CORES) as workers:
            began = time.monotonic()
            workers.map(burn, range(count))
            return time.monotonic() - began

    def pipeline(**options):
        with Rig([{"cpu": 0.01}], options=options) as rig:
            rig.load(count)
            rig.run()
            return rig.time_to_pass(count)

    pooled, fixed, automatic = medians(pool, partial(pipeline, workers=CORES), pipeline)
    print(
        f"Calls of 10 ms of CPU, as a share of multiprocessing.Pool: {pooled / fixed:.0%} with "
        f"workers={CORES}, {pooled / automatic:.0%} starting from one worker"
    )


def pace_and_peak(rig, count):
    """Messages a second, and the runner's largest resident size in MiB."""
    runner, sizes = psutil.Process(rig.run().pid), []
    seconds = rig.time_to_pass(count, lambda: sizes.append(runner.memory_info().rss))
    return count / seconds, max(sizes) / MIB


def backlogs():
    results = []
    for count in (200_000, 2_000_000):
        with Rig(TRIVIAL) as rig:
            rig.load(count)
            results.append(pace_and_peak(rig, count))
    (small, small_peak), (large, large_peak) = results
    print(
        f"A backlog of 2,000,000 passes at {large / small:.0%} of the speed of 200,000; "
        f"the runner peaks at {large_peak:.0f} and {small_peak:.0f} MiB"
    )


def large_bodies():
    for megabytes in (1, 20):
        with Rig(TRIVIAL, blobs="blobs", sink=True) as rig:
            app = duto.Pipeline(url=rig.url, blobs=rig.folder / "blobs")
            app.pipe("p0").send_many([os.urandom(megabytes * MIB)] * 20)
            _, peak = pace_and_peak(rig, 20)
        print(f"Twenty blobs of {megabytes} MiB: the runner peaks at {peak:.0f} MiB")


def commands(rows=500_000):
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
        [median] = medians(partial(seconds, "send", "p", "--file", str(table)))
        print(f"duto send --file: {rows / median:,.0f} rows a second")


def main():
    commands()
    for kind in ("sqlite", "postgres", "redis"):
        idle(kind)
    against_a_pool()
    backlogs()
    large_bodies()


if __name__ == "__main__":
    main()
