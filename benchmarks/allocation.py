"""The allocator against fixed allocations, and `explain` against what then happens."""

import socketserver
import sys
import threading
import time
from functools import partial
from itertools import permutations

from benchmarks.rig import Rig, medians
from duto.control.catalog import Catalog
from tests.project import eventually

BUDGET = 12
CAPACITY = 50
SETTLE_SECONDS = 15
MEASURE_SECONDS = 3


class Dependency(socketserver.BaseRequestHandler):
    slots = threading.Semaphore(4)

    def handle(self):
        with self.slots:
            time.sleep(0.05)
        self.request.sendall(b"!")


def scenarios(port):
    """Each one's stages, and the index of its constraint."""
    return {
        "waiting": ([{"wait": 0.008}, {"wait": 0.090}, {"wait": 0.018}], 1),
        "cpu": ([{"cpu": 0.002}, {"cpu": 0.020}, {"cpu": 0.004}], 1),
        "mix": ([{"cpu": 0.003}, {"wait": 0.150}, {"cpu": 0.008}], 1),
        "split": ([{"wait": 0.030, "fan_out": 20}, {"wait": 0.010}, {"wait": 0.0005}], 1),
        "moving": (
            [{"wait": 0.008}, {"wait": 0.090, "later": 0.018}, {"wait": 0.018, "later": 0.090}],
            2,
        ),
        "dependency": ([{"wait": 0.005}, {"port": port}, {"wait": 0.005}], 1),
    }


def fix(rig, workers):
    for index, count in enumerate(workers):
        Catalog(rig.broker).set_scale(f"p{index}", count)
    eventually(lambda: allocation(rig) == tuple(workers))
    time.sleep(1.5)
    return rig.rate(MEASURE_SECONDS)


def allocation(rig):
    return tuple(entry.workers for entry in rig.app.status().filters.values())


def search(rig, measured):
    """Climb from the best so far, moving one worker at a time, until no move gains 2%."""
    while True:
        best = max(measured, key=measured.get)
        for giver, taker in permutations(range(len(best)), 2):
            moved = list(best)
            moved[giver] -= 1
            moved[taker] += 1
            if min(moved) and tuple(moved) not in measured:
                measured[tuple(moved)] = fix(rig, moved)
        if max(measured.values()) < 1.02 * measured[best]:
            return max(measured, key=measured.get)


def automatic(stages, moves):
    with Rig(stages, capacity=CAPACITY) as rig:
        rig.load(20_000)
        runner = rig.run("--workers", BUDGET)
        if moves:
            time.sleep(SETTLE_SECONDS)
            rig.touch("moved")
        before = runner.log.count("Workers:")
        time.sleep(SETTLE_SECONDS)
        steps = runner.log.count("Workers:") - before
        worst = min(rig.rate(5) for _ in range(3))
        later = runner.log.count("Workers:") - before - steps
        return worst, allocation(rig), steps, later, rig.explain(), runner.log


def fixed(stages, constraint, chosen):
    with Rig(stages, capacity=CAPACITY, options={"workers": 1}) as rig:
        rig.touch("moved")
        rig.load(50_000)
        rig.run()
        time.sleep(4)
        named = rig.explain()["constraint"]
        trial = [3 if index == constraint else 1 for index in range(len(stages))]
        predicted = rig.explain("--what-if", f"f{constraint}=3")["predicted"]
        error = predicted / fix(rig, trial) - 1
        even = (BUDGET // len(stages),) * len(stages)
        lopsided = tuple(BUDGET - 2 if count == 3 else 1 for count in trial)
        measured = {workers: fix(rig, workers) for workers in (even, lopsided)}
        best = search(rig, measured)
        # The search's own figure is the largest of many noisy ones, so the best is timed afresh.
        best_rate, chosen_rate = medians(partial(fix, rig, best), partial(fix, rig, chosen))
        return named, error, measured[even], best, best_rate, chosen_rate


def main():
    socketserver.TCPServer.request_queue_size = 64
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Dependency) as dependency:
        threading.Thread(target=dependency.serve_forever, daemon=True).start()
        for name, (stages, constraint) in scenarios(dependency.server_address[1]).items():
            if name not in (sys.argv[1:] or [name]):
                continue
            rate, workers, steps, later, found, log = automatic(stages, name == "moving")
            named, error, even, best, best_rate, in_turns = fixed(stages, constraint, workers)
            print(
                f"{name}: the constraint is f{constraint}; named {named} with a worker each, and "
                f"{found['constraint']} ({found['limit']}) once settled\n"
                f"  automatic {workers}: {rate:.1f}/s, {rate / best_rate:.0%} of the best fixed "
                f"{best}, {rate / even:.2f} times an even split\n"
                f"  the same allocation, in turns with the best: {in_turns / best_rate:.0%}\n"
                f"  {steps} reallocations in {SETTLE_SECONDS} s, {later} after; "
                f"what-if error {error:+.0%}",
                flush=True,
            )
            print(log, file=sys.stderr, flush=True)
        dependency.shutdown()


if __name__ == "__main__":
    main()
