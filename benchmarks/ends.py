"""The two ends of a pipeline: sources, watched folders and collected batches."""

import statistics
import time
from functools import partial
from itertools import pairwise

from benchmarks import usage
from benchmarks.options import STORES, run_cases
from benchmarks.rig import Rig, medians, server
from tests.project import eventually

SOURCE_TO_COLLECT = """
    @app.source(to="rows")
    def read(tick: duto.Tick[int]):
        done = tick.cursor or 0
        yield from ["x" * 100] * min(5000, {count} - done)
        tick.cursor = min(done + 5000, {count})
        if tick.cursor < {count}:
            tick.again()

    @app.filter("rows", to="checked")
    def check(row):
        return row

    @app.collect("checked", to="sizes", wait=0.1)
    def write(batch):
        return len(batch)
"""
IDLE_SCHEDULES = """
    for number in range({count}):
        schedule = dict(every=3600) if number % 2 else dict(cron=f"{{number % 60}} 3 1 1 *")
        app.source(name=f"job{{number}}", **schedule)(lambda: None)
"""
EACH_SECOND = """
    @app.source(every=1)
    def beat(tick: duto.Tick):
        note("ticks", f"{tick.at.timestamp()} {time.time()}")
"""


def throughput(options):
    count = options.scaled(300_000)

    def plain(url):
        with Rig([{}, {}, {}], url()) as rig:
            rig.load(count)
            rig.run()
            return count / rig.time_to_pass(count)

    def ends(url):
        with Rig([], url()) as rig:
            rig.write(SOURCE_TO_COLLECT.format(count=count))
            rig.run()
            seconds = rig.time_to_pass(count, "checked")
            began = time.monotonic()
            while sum(rig.bodies("sizes")) < count:
                time.sleep(0.01)
            return count / (seconds + time.monotonic() - began)

    for kind in options.stores:
        with server(kind) as broker:
            runs = (partial(run, broker.new_url) for run in (plain, ends))
            filters, both = medians(*runs, runs=options.runs)
        print(
            f"On {kind}, a source, a filter and a collector pass {both:,.0f} rows a second: "
            f"{both / filters:.0%} of three filters"
        )


def idle_schedules(options):
    count, seconds = options.scaled(1000), 20 * options.scale
    for kind in options.stores:
        with server(kind) as broker, Rig([], broker.new_url()) as rig:
            rig.write(IDLE_SCHEDULES.format(count=count))
            runner = rig.run()
            rig.time_to_pass(1, f"source.job{count - 1 - count % 2}")
            time.sleep(seconds)
            share = usage.share_of_a_core(runner.pid, seconds)
        print(f"{count:,} idle schedules on {kind}: {share:.1%} of a core")


def ticks(options):
    count = options.scaled(30)
    with server("postgres") as broker, Rig([], broker.new_url()) as rig:
        rig.write(EACH_SECOND)
        rig.start()
        rig.run()
        eventually(lambda: len(rig.notes("ticks")) >= count + 3, count + 60)
        calls = [tuple(map(float, line.split())) for line in rig.notes("ticks")[-count:]]
    gaps = [later[0] - earlier[0] for earlier, later in pairwise(calls)]
    lateness = [1000 * (ran - due) for due, ran in calls]
    print(
        f"{count} ticks on two runners were due {min(gaps):.3f} to {max(gaps):.3f} s apart, "
        f"and ran {statistics.median(lateness):.0f} ms late (at most {max(lateness):.0f})"
    )


def watched_files(options):
    count = options.scaled(100_000)
    with Rig([]) as rig:
        for number in range(count):
            path = rig.folder / "inbox" / str(number % 100) / f"{number}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        rig.write("""app.watch("inbox/**/*.txt", to="files", settle=0.1)""")

        def seconds_until(sent):
            began = time.monotonic()
            eventually(lambda: rig.broker.depths(["files"])["files"].ready == sent, 600)
            return time.monotonic() - began

        runner = rig.run()
        first = seconds_until(count)
        time.sleep(5)
        share = usage.share_of_a_core(runner.pid, 30 * options.scale)
        (rig.folder / "inbox" / "new.txt").touch()
        one_more = seconds_until(count + 1)
        peak = usage.peak_mib(usage.family([runner.pid]))
    print(
        f"{count:,} files are sent in {first:.1f} s, and one more in {one_more:.1f} s; watching "
        f"them takes {share:.0%} of a core, and no process passes {peak:.0f} MiB"
    )


CASES = {
    "throughput": throughput,
    "schedules": idle_schedules,
    "ticks": ticks,
    "files": watched_files,
}


if __name__ == "__main__":
    run_cases(__doc__, CASES, STORES)
