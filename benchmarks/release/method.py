"""One run of one case, by the Duto that $PYTHONPATH names. Prints its figures as JSON.

The input is loaded before the runner starts. The clock runs from the first call until the last
output is stored. The broker is not asked until the last input has reached the third filter.
"""

import json
import multiprocessing
import os
import sys
import time
from collections import Counter
from pathlib import Path

import duto
from benchmarks import usage
from benchmarks.peers import method, workload
from benchmarks.peers.contenders import duto as contender
from benchmarks.peers.processes import python
from benchmarks.release import pipeline
from benchmarks.release.pipeline import CASE, FAILURES, KEYS, app

PRODUCERS = 8


def throughput(count, servers):
    texts = workload.inputs(count)
    FAILURES.mkdir()
    load([pipeline.message(*numbered) for numbered in enumerate(texts)])
    with python(["-m", "duto", "run", pipeline.__name__], stdout=sys.stderr) as runner:
        method.wait_until(lambda: workload.marks("started"), [runner])
        before = usage.cpu_seconds([runner.pid], servers) | {"polling": time.process_time()}
        method.wait_until(lambda: workload.marks("ending"), [runner], pause=0.02)
        method.wait_until(lambda: contender.count() >= count, [runner])
        seconds = time.monotonic() - min(workload.marks("started"))
        after = {"polling": time.process_time()} | usage.cpu_seconds([runner.pid], servers)
        if (stored := contender.broker.depths(["done"])["done"].ready) != count:
            sys.exit(f"The clock stopped with {stored:,} outputs stored, not {count:,}.")
        runner.terminate()
        runner.wait()
    verify([pipeline.output(*numbered) for numbered in enumerate(texts)])
    cpu = {role: 1e6 * (after[role] - before[role]) / count for role in before}
    return {"figure": count / seconds, "seconds": seconds, "cpu": cpu}


def load(messages):
    if CASE == "singly":
        with multiprocessing.get_context("fork").Pool(PRODUCERS) as producers:
            producers.map(send, messages)
    else:
        app.pipe("one").send_many(messages)


def send(message):
    app.pipe("one").send(message)


def verify(wanted):
    with app.pipe("done").receive(limit=len(wanted), wait=method.PATIENCE) as messages:
        found = [pipeline.received(message.body) for message in messages]
    if Counter(found) != Counter(wanted):
        sys.exit("An output is missing, doubled or wrong.")
    if any(app.pipe(name).peek(limit=1) for name in ("one", "two", "three", "done")):
        sys.exit("A message is left over.")
    if CASE == "ordered":
        keys = {body: number % KEYS for number, body in enumerate(wanted)}
        if sorted(found, key=keys.get) != sorted(wanted, key=keys.get):
            sys.exit("A key's outputs are out of order.")
    if CASE == "failing":
        # Numbers 100, 200 and so on fail in each filter. The last message has no number.
        due = len(workload.HOPS) * len(range(100, len(wanted) - 1, 100))
        if (failed := len(list(FAILURES.iterdir()))) != due:
            sys.exit(f"{failed} calls failed, not {due}.")


if __name__ == "__main__":
    if not Path(duto.__file__).is_relative_to(os.environ["PYTHONPATH"]):
        sys.exit(f"The wrong Duto was imported: {duto.__file__}")
    count, *servers = map(int, sys.argv[1:])
    if CASE == "latency":
        print(json.dumps({"figure": method.latency(contender, {}, count)}))
    else:
        print(json.dumps(throughput(count, servers)))
