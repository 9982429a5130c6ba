"""Running one generated case, and marking Duto's answers against the truth."""

import random
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from tests.constraint.simulator.cases import generate
from tests.constraint.simulator.truth import Truth
from tests.constraint.simulator.world import World

SECONDS = 90
MEASURED_SECONDS = 20


class Score(NamedTuple):
    seed: int
    said: tuple[str, str | None]
    causes: set[tuple[str, str | None]]
    share: float | None
    """Of the best throughput, over the last seconds. `None` if there was nothing to allocate."""
    what_if_error: float | None
    """`None` if a filter fails for good."""
    is_within_margin: bool
    reversals: int
    """The most times that any filter's workers changed direction, in the second half."""

    @property
    def is_right(self):
        return self.said in self.causes

    @property
    def oscillates(self):
        return self.reversals >= 2


def load(seed):
    """One case in six is fed at a part of what it could pass. The rest have a backlog."""
    case, chance = generate(seed), random.Random(f"load {seed}")
    if chance.random() < 1 / 6:
        case.backlog, case.arrivals = 0, Truth(case).best() * chance.uniform(0.1, 0.85)
    return case


def score(seed, seconds=SECONDS):
    case = load(seed)
    truth, world = Truth(case), World(case).run(seconds - MEASURED_SECONDS)
    allocations = [tuple(world.run(1).workers.items()) for _ in range(MEASURED_SECONDS)]
    found, workers = world.explain(), world.workers
    share = error = None
    is_within_margin = False
    if not truth.broken:
        if any(stage.least < stage.most for stage in case.stages):
            passed = [truth.throughput(dict(a)) * allocations.count(a) for a in {*allocations}]
            share = sum(passed) / len(allocations) / truth.best()
        change = question(seed, workers, found.constraint)
        answer, actual = world.explain(**change), truth.throughput(workers | change)
        error = (answer.predicted or 0) / actual - 1
        is_within_margin = abs(error) <= max(0.1, answer.margin or 0)
    said = str(found.limit), found.constraint
    reversals = _reversals(world.changes, since=seconds / 2)
    return Score(seed, said, truth.causes(workers), share, error, is_within_margin, reversals)


def question(seed, workers, constraint):
    """What a user might ask, mostly of the filter that was named."""
    chance = random.Random(f"question {seed}")
    name = constraint if constraint and chance.random() < 0.8 else chance.choice(list(workers))
    now = workers[name]
    return {name: chance.choice([max(1, now // 2), now + 1, 2 * now, now + 6])}


def _reversals(changes, since):
    directions = defaultdict(list)
    for at, runner, name, before, after in changes:
        if at > since:
            directions[runner, name].append(after > before)
    return max((sum(a != b for a, b in pairwise(d)) for d in directions.values()), default=0)
