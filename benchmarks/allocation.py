"""The allocator against fixed allocations, and `explain` and the simulator against real runs.

Give the names of cases to run only those.
"""

import socketserver
import sys
import threading
import time
from functools import partial
from itertools import permutations

from benchmarks import awkward
from benchmarks.rig import Rig, medians
from duto.control.catalog import Catalog
from duto.system import resources
from tests.constraint.simulator.cases import Stage, chain
from tests.constraint.simulator.world import World
from tests.project import eventually

BUDGET = 12
CAPACITY = 50
SETTLE_SECONDS = 10
MEASURE_SECONDS = 2.5
SEARCHED = ("cpu", "split")
"""For the others, the best allocation is plain from the costs."""


class Dependency(socketserver.BaseRequestHandler):
    slots = threading.Semaphore(4)

    def handle(self):
        with self.slots:
            time.sleep(0.05)
        self.request.sendall(b"!")


def scenarios(port):
    """Each one's stages, the index of its constraint, and the best workers on paper."""
    moving = [{"wait": 0.008}, {"wait": 0.090, "later": 0.018}, {"wait": 0.018, "later": 0.090}]
    return {
        "waiting": ([{"wait": 0.008}, {"wait": 0.090}, {"wait": 0.018}], 1, (1, 9, 2)),
        "cpu": ([{"cpu": 0.002}, {"cpu": 0.020}, {"cpu": 0.004}], 1, (1, 9, 2)),
        "mix": ([{"cpu": 0.003}, {"wait": 0.150}, {"cpu": 0.008}], 1, (1, 10, 1)),
        "split": ([{"wait": 0.03, "fan_out": 20}, {"wait": 0.01}, {"wait": 0.0005}], 1, (2, 9, 1)),
        "moving": (moving, 2, (1, 2, 9)),
        "dependency": ([{"wait": 0.005}, {"port": port}, {"wait": 0.005}], 1, (1, 10, 1)),
    }


def fix(rig, workers):
    for index, count in enumerate(workers):
        Catalog(rig.broker).set_scale(f"p{index}", count)
    eventually(lambda: allocation(rig) == tuple(workers))
    time.sleep(1)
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
            time.sleep(SETTLE_SECONDS / 2)
            rig.touch("moved")
        before = runner.log.count("Workers:")
        time.sleep(SETTLE_SECONDS)
        steps = runner.log.count("Workers:") - before
        rate = rig.rate(8)
        later = runner.log.count("Workers:") - before - steps
        return rate, allocation(rig), steps, later, rig.explain(), runner.log


def fixed(stages, constraint, on_paper, chosen, is_searched):
    with Rig(stages, capacity=CAPACITY, options={"workers": 1}) as rig:
        rig.touch("moved")
        rig.load(50_000)
        rig.run()
        time.sleep(3.5)
        named = rig.explain()["constraint"]
        trial = tuple(3 if index == constraint else 1 for index in range(len(stages)))
        predicted = rig.explain("--what-if", f"f{constraint}=3")["predicted"]
        measured = {workers: fix(rig, workers) for workers in (trial, even(stages), on_paper)}
        best = search(rig, measured) if is_searched else max(measured, key=measured.get)
        # The search's own figure is the largest of many noisy ones, so the best is timed afresh.
        in_turns = [measured[best]] * 2
        if best != chosen:
            in_turns = medians(partial(fix, rig, best), partial(fix, rig, chosen), runs=2)
        return named, predicted / measured[trial] - 1, measured, best, *in_turns


def even(stages):
    return (BUDGET // len(stages),) * len(stages)


def simulate(stages, workers=None):
    """The throughput and the workers that the simulator comes to, given only the same costs."""
    twins = []
    for index, costs in enumerate(stages):
        wait = costs.get("later", costs.get("wait", 0.05 if "port" in costs else 0))
        twin = Stage(f"f{index}", wait, costs.get("cpu", 0), capacity=10 * CAPACITY)
        twin.dependency = 4 if "port" in costs else None
        twin.to = {f"f{index + 1}": costs["fan_out"]} if "fan_out" in costs else {}
        if workers:
            twin.least = twin.most = workers[index]
        twins.append(twin)
    world = World(chain(*twins, budget=BUDGET, cores=resources.cores())).run(60)
    before, last = world.pipes[twins[-1].name].finished, world.run(30).pipes[twins[-1].name]
    visits = max(costs.get("fan_out", 1) for costs in stages)
    return (last.finished - before) / 30 / visits, tuple(world.workers.values())


def compare(name, stages, constraint, on_paper):
    rate, workers, steps, later, found, log = automatic(stages, name == "moving")
    named, error, measured, best, best_rate, in_turns = fixed(
        stages, constraint, on_paper, workers, name in SEARCHED
    )
    print(log, file=sys.stderr, flush=True)
    yield (
        f"the constraint is f{constraint}; named {named} with a worker each, and "
        f"{found['constraint']} ({found['limit']}) once settled"
    )
    yield (
        f"automatic {workers}: {rate:.1f}/s, {rate / best_rate:.0%} of the best fixed {best}, "
        f"{rate / measured[even(stages)]:.2f} times an even split"
    )
    yield f"the same allocation, in turns with the best: {in_turns / best_rate:.0%}"
    yield f"{steps} reallocations in {SETTLE_SECONDS} s, {later} after; what-if error {error:+.0%}"
    errors = [simulate(stages, each)[0] / real - 1 for each, real in measured.items()]
    simulated, chosen = simulate(stages)
    yield (
        f"the simulator chose {chosen}: {simulated:.1f}/s; over {len(errors)} fixed allocations, "
        f"its error is {min(errors):+.0%} to {max(errors):+.0%}"
    )


def main():
    with awkward.serving(Dependency) as port:
        cases = {name: partial(compare, name, *case) for name, case in scenarios(port).items()}
        cases |= awkward.CASES
        if unknown := set(sys.argv[1:]) - set(cases):
            sys.exit(f"No case is named {', '.join(unknown)}. There are: {', '.join(cases)}.")
        for name in sys.argv[1:] or cases:
            print(name, flush=True)
            for line in cases[name]():
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
