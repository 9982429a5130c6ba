"""Jobs and `map`: their latency, speed and memory, and the time that a cancellation takes."""

import asyncio
import multiprocessing
import os
import random
import runpy
import statistics
import time
from contextlib import chdir, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path

import psutil

from benchmarks import table
from benchmarks.options import STORES, parse
from benchmarks.overheads import CORES, burn
from benchmarks.peers.field import BROKERS
from benchmarks.peers.servers import empty_url
from benchmarks.rig import BODY, TRIVIAL, Rig, medians, server
from duto import loading
from duto.model.envelope import MIB


def lone_times(*calls, count):
    """The median of each in milliseconds. They take turns, at uneven gaps."""
    times = [[] for _ in calls]
    for _ in range(5 + count):
        for call, own in zip(calls, times, strict=True):
            time.sleep(random.uniform(0.05, 0.1))
            began = time.monotonic()
            assert call(BODY) == BODY
            own.append(time.monotonic() - began)
    return [1000 * statistics.median(own[5:]) for own in times]


def latency(options):
    table.heading("Store", "A lone message, ms", "Submit to result", "Ratio", "Celery")
    for kind in options.stores:
        with server(kind) as broker, Rig(TRIVIAL, empty_url(kind, broker)) as rig:
            rig.run()
            first = rig.app.pipe("p0")
            with rig.app.pipe("p3").receive(limit=10**6, wait=10**4) as arrivals:

                def lone(body, first=first, arrivals=arrivals):
                    first.send(body)
                    return next(arrivals).body

                calls = [lone, lambda body, first=first: first.submit(body, reply="p3").result()]
                calls += [celery_beside(rig)] if kind == "redis" else []
                plain, job, *peer = lone_times(*calls, count=options.scaled(50))
        figures = f"{plain:.1f}", f"{job:.1f}", f"{job / plain:.2f}"
        table.row(BROKERS[kind], *figures, f"{peer[0]:.1f}" if peer else "")


def celery_beside(rig):
    code = Path(__file__).with_name("celery_chain.py").read_text()
    (rig.folder / "celery_chain.py").write_text(code)
    quiet = "--without-gossip", "--without-mingle", "--without-heartbeat"
    rig.spawn("--app", "celery_chain", "worker", "--pool", "solo", *quiet, program=["-m", "celery"])
    os.environ["DUTO_URL"] = rig.url
    return runpy.run_path(str(rig.folder / "celery_chain.py"))["through_three"]


@contextmanager
def mapping(stages, url=None):
    """The rig's pipeline in this process, with no runner yet."""
    with Rig(stages, url) as rig, chdir(rig.folder):
        os.environ["DUTO_URL"] = rig.url
        name = rig.folder / f"app_{time.monotonic_ns()}.py"
        yield loading.import_file((rig.folder / "app.py").rename(name)).app


def timed(results, count):
    """The seconds until the first result, and from then until the last."""
    began = time.monotonic()
    assert next(results) in (BODY, None)
    first = time.monotonic()
    assert sum(1 for _ in zip(range(count - 1), results, strict=False)) == count - 1
    last = time.monotonic()
    assert list(results) == []
    return first - began, last - first


def against_a_pool(options):
    count, starts = options.scaled(1000 * CORES), []

    def pool():
        with multiprocessing.Pool(CORES) as workers:
            return sum(timed(workers.imap(burn, range(count)), count))

    def pipeline():
        with mapping([{"cpu": 0.01}]) as app:
            start, rest = timed(app.map("p0", repeat(BODY, count), reply="p1"), count)
        starts.append(start)
        return rest

    pooled, mapped = medians(pool, pipeline, runs=options.runs)
    start = statistics.median(starts)
    print(
        f"\n{count:,} calls of 10 ms of CPU, against Pool.imap: {pooled / mapped:.1%} after the "
        f"first result, which took {start:.2f} s, and {pooled / (start + mapped):.1%} in all"
    )


def trivial(options):
    count = options.scaled(30_000)

    def mapped(broker):
        with mapping([{}], broker.new_url()) as app:
            return count / timed(app.map("p0", repeat(BODY, count), reply="p1"), count)[1]

    table.heading("Store", "Trivial inputs a second, through one filter")
    for kind in options.stores:
        with server(kind) as broker:
            [rate] = medians(partial(mapped, broker), runs=options.runs)
        table.row(BROKERS[kind], f"{rate:,.0f}")


def memory(options):
    count, own = options.scaled(1_000_000), psutil.Process()
    table.heading("Inputs", "The caller, MiB", "The runner", "The SQLite files")
    with mapping([{}]) as app:
        for number, _ in enumerate(app.map("p0", repeat(BODY, count), reply="p1"), 1):
            if number % (count // 4) == 0:
                sizes = [each.memory_info().rss for each in (own, *own.children())]
                sizes.append(sum(path.stat().st_size for path in Path().glob("duto.db*")))
                table.row(f"{number:,}", *(f"{size / MIB:.0f}" for size in sizes))


def cancelling(options):
    parts = options.scaled(100_000)
    table.heading("Store", f"Cancelling {parts:,} parts, s", "Until the pipes are empty")
    for kind in options.stores:
        stages = [{"fan_out": parts}, {"wait": 0.05}]
        with server(kind) as broker, Rig(stages, broker.new_url()) as rig:
            rig.run()
            job = rig.app.pipe("p0").submit(BODY, reply="p2")
            rig.time_to_pass(20, "p1")
            began = time.monotonic()
            assert job.cancel()
            took = time.monotonic() - began
            while any(depth.load for depth in rig.broker.depths(["p0", "p1", "p2"]).values()):
                time.sleep(0.02)
            table.row(BROKERS[kind], f"{took:.1f}", f"{time.monotonic() - began:.1f}")


def waiters(options):
    count = options.scaled(10_000)

    async def wait_for_all(rig):
        pipe = rig.app.pipe("p0")
        jobs = await asyncio.gather(*(pipe.asubmit(n, reply="p1") for n in range(count)))
        rig.app.close()
        waits = asyncio.gather(*(job.aresult() for job in jobs))
        await asyncio.sleep(3)
        before = time.process_time()
        await asyncio.sleep(3)
        idle, sockets = (time.process_time() - before) / 3, psutil.Process().net_connections()
        rig.run()
        began = time.monotonic()
        assert await waits == list(range(count))
        return len(sockets), f"{idle:.0%}", f"{time.monotonic() - began:.1f}"

    table.heading(
        "Store", f"Connections of {count:,} waits", "Their share of a core", "Then done in"
    )
    for kind in options.stores:
        with server(kind) as broker, Rig([{}], broker.new_url()) as rig:
            table.row(BROKERS[kind], *asyncio.run(wait_for_all(rig)))


CASES = {
    "latency": latency,
    "pool": against_a_pool,
    "trivial": trivial,
    "memory": memory,
    "cancel": cancelling,
    "waiters": waiters,
}

if __name__ == "__main__":
    chosen = parse(__doc__, CASES, STORES)
    for case in chosen.cases:
        CASES[case](chosen)
