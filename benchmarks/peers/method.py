"""One run of one contender, in a process of its own. Prints the figure.

Throughput: the input is loaded before any worker exists. The clock runs from the first call of
the first filter until the fourth pipe holds every output. That pipe is only counted once the last
input has reached the third filter, so that counting takes nothing from the workers.

Latency: single messages go through idle workers, each timed from the start of its send until a
waiting reader of the fourth pipe has it.
"""

import importlib
import json
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

from benchmarks.peers import workload
from benchmarks.peers.processes import python

PATIENCE = 120
WARM_UP = 5


def throughput(contender, setting, count):
    """Messages a second."""
    texts = workload.inputs(count)
    contender.load(texts)
    with _workers(contender, setting) as workers:
        wait_until(lambda: workload.marks("ending"), workers)
        wait_until(lambda: contender.count() >= count, workers)
        ended = time.monotonic()
    _verify(texts, contender.outputs())
    return count / (ended - min(workload.marks("started")))


def latency(contender, setting, count):
    """The median, in milliseconds."""
    texts = workload.inputs(1 + WARM_UP + count)
    outputs, times = [], []
    contender.load(texts[:1])
    with _workers(contender, setting) as workers, closing(contender.arrivals()) as arrivals:
        wait_until(contender.count, workers)
        outputs.append(next(arrivals))
        for text in texts[1:]:
            # Uneven, so that the sends cannot fall in step with anyone's polling.
            time.sleep(random.uniform(0.05, 0.15))
            sent = time.monotonic()
            contender.send(text)
            outputs.append(next(arrivals))
            times.append(time.monotonic() - sent)
    _verify(texts, outputs)
    return 1000 * statistics.median(times[WARM_UP:])


def wait_until(condition, workers, pause=0.01):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if any(worker.poll() is not None for worker in workers):
            sys.exit("A worker ended early.")
        if time.monotonic() > deadline:
            sys.exit(f"The outputs did not arrive in {PATIENCE} s.")
        time.sleep(pause)


@contextmanager
def _workers(contender, setting):
    with ExitStack() as stack:
        commands = contender.commands(**setting)
        yield [stack.enter_context(python(c.split(), stdout=sys.stderr)) for c in commands]


def _verify(texts, outputs):
    wanted, found = Counter(map(workload.expected, texts)), Counter(outputs)
    if wanted != found:
        missing, extra = (wanted - found).total(), (found - wanted).total()
        sys.exit(f"Wrong outputs: {missing} missing, {extra} doubled or unexpected.")


if __name__ == "__main__":
    measure, name, setting, count = sys.argv[1:]
    contender = importlib.import_module(f"benchmarks.peers.contenders.{name}")
    run = {"throughput": throughput, "latency": latency}[measure]
    print(run(contender, json.loads(setting), int(count)))
