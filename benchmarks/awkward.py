"""Loads on which an explanation or an allocation easily goes wrong. Each gives lines to print."""

import json
import re
import shutil
import socketserver
import threading
import time
from collections import Counter
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path

from benchmarks.rig import Rig, server
from tests.proxy import Proxy


@contextmanager
def serving(handler):
    """Gives the port."""
    socketserver.TCPServer.request_queue_size = 64
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        try:
            yield service.server_address[1]
        finally:
            service.shutdown()


def awkward_rig(kind, **settings):
    rig = Rig([{}])
    shutil.copy(Path(__file__).with_name("awkward_filters.py"), rig.folder / "app.py")
    (rig.folder / "awkward.json").write_text(json.dumps([kind, settings]))
    return rig


def verdicts(rig, seconds):
    """What `explain` says, twice a second."""
    found, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        found.append(rig.app.explain())
        time.sleep(0.5)
    return found


def tally(found):
    return ", ".join(f"{limit} {n} times" for limit, n in Counter(f.limit for f in found).items())


def steps(runner):
    return "; ".join(re.findall(r"Workers: (.*?) \(", runner.log)) or "none"


def slow_link():
    with server("redis") as redis, Proxy(redis.port, bytes_a_second=2e6) as proxy:
        for size, count in ((2_000, 20_000), (100_000, 600)):
            with Rig([{"wait": 0.001}] * 2, url := redis.new_url()) as rig:
                rig.send("p0", repeat("x" * size, count))
                rig.run("--url", proxy.in_front_of(url))
                time.sleep(6)
                found = verdicts(rig, 12)
                yield f"bodies of {size:,} bytes at 2 MB/s: {tally(found)}"
                yield found[-1].summary


def outage():
    with server("redis") as redis, Proxy(redis.port) as proxy:
        url = redis.new_url()
        with Rig([{"wait": 0.05}], url, options={"workers": 2}) as rig:
            rig.load(20_000)
            doomed, _ = (rig.run("--url", proxy.in_front_of(url)) for _ in range(2))
            time.sleep(3)
            proxy.is_down = True
            proxy.cut()
            doomed.kill()
            time.sleep(5)
            proxy.is_down = False
            found = verdicts(rig, 7)
    workers = sorted({f.filters["f0"].workers for f in found if f.filters})
    yield f"after 5 s with no broker, in which one of two runners died: {tally(found)}"
    yield f"workers counted: {workers}, of 2 alive. {found[-1].summary}"


class Allowance(socketserver.BaseRequestHandler):
    """An API that answers ten calls in each second, and refuses the rest."""

    lock, answered, counts = threading.Lock(), Counter(), Counter()

    def handle(self):
        with self.lock:
            self.answered[second := int(time.monotonic())] += 1
            is_allowed = self.answered[second] <= 10
            self.counts[is_allowed] += 1
        time.sleep(0.2 if is_allowed else 0.02)
        self.request.sendall(b"!" if is_allowed else b"?")


def refusals():
    with serving(Allowance) as port, awkward_rig("Caller", port=port) as rig:
        rig.load(2000)
        runner = rig.run("--workers", 16)
        time.sleep(12)
        Allowance.counts.clear()
        found = verdicts(rig, 15)
        answers, refused = Allowance.counts[True], Allowance.counts[False]
        yield f"an API that allows 10 a second: {steps(runner)}"
        yield f"then {answers} answers and {refused} refusals in 15 s: {tally(found)}"
        yield found[-1].summary


def slow_load():
    for count in (60, 500):
        with awkward_rig("Heavy", seconds=4, size=10**9) as rig:
            rig.load(count)
            runner = rig.run("--workers", 8)
            seconds = rig.time_to_pass(count)
            handled = Counter(message.body for message in rig.app.pipe("p1").peek(limit=count))
            time.sleep(10 * (count > 100))
            yield (
                f"{count} calls of 0.1 s, with workers that load 1 GB in 4 s: {steps(runner)}; "
                f"done in {seconds:.1f} s, with {sorted(handled.values())} for each worker"
            )


def long_tail():
    with awkward_rig("Uneven", mean=0.2, spread=1.5) as rig:
        rig.load(20_000)
        runner = rig.run("--workers", 12)
        time.sleep(5)
        found = verdicts(rig, 20)
        yield f"calls with a median of 65 ms and a mean of 200: {steps(runner)}; {tally(found)}"
        yield f"{found[-1].summary} {found[-1].advice}"


CASES = {case.__name__: case for case in (slow_link, outage, refusals, slow_load, long_tail)}
