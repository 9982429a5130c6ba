"""What a simulated pipeline is made of, and a seeded generator of them."""

import math
import random
from dataclasses import dataclass, field
from itertools import pairwise

from duto.model.plan import MAX_WORKERS, FilterSpec, PipeOptions, Plan

ENDLESS = 10**9


@dataclass
class Stage:
    """A filter and its pipe, with what its calls really cost."""

    name: str
    wait: float = 0.0
    cpu: float = 0.0
    to: dict[str, float] = field(default_factory=dict)
    """Outputs for each input, by pipe."""
    lengths: str = "steady"
    """A key of `world.LENGTHS`."""
    concurrency: int = 1
    batch: int | None = None
    fixed_share: float = 0.0
    """Of a full batch's cost, the part that an empty one would have too."""
    joins: str | None = None
    """The stage that splits."""
    fails: float = 0.0
    polls: float = 0.0
    """The share of calls that are deferred whatever the load."""
    allowance: float | None = None
    """Calls a second that what it calls accepts. The rest are deferred."""
    dependency: int | None = None
    """Calls at once that what it calls serves. The rest queue."""
    rate: float | None = None
    cost: float = 1.0
    limit: int | None = None
    keys: int | None = None
    outage: tuple[float, float] | None = None
    """From when to when its calls fail."""
    holds: bool = False
    load: float = 0.3
    max_calls: int | None = None
    least: int = 1
    most: int = MAX_WORKERS
    capacity: int | None = None
    later: tuple[float, float] | None = None
    """When its costs change, and by what factor."""


@dataclass
class Case:
    stages: list[Stage]
    budget: int = 12
    cores: int = 2
    runners: int = 1
    shares_host: bool = False
    backlog: int = ENDLESS
    arrivals: float = 0.0
    worker_bytes: int = 40_000_000
    memory: float = math.inf
    """For each runner's workers."""
    link: float | None = None
    """Messages a second that the broker can carry, for each runner."""
    hand_over: float = 0.002
    """Seconds between a worker's chunks."""
    seed: int = 0

    def plan(self):
        specs = [
            FilterSpec(
                name=stage.name,
                pipe=stage.name,
                to=tuple(stage.to),
                of=stage.joins,
                least_workers=stage.least,
                most_workers=stage.most,
                max_calls=stage.max_calls,
                concurrency=stage.concurrency,
                batch=stage.batch,
                rate=stage.rate,
                limit=stage.limit,
                ordered=stage.keys is not None,
            )
            for stage in self.stages
        ]
        pipes = {stage.name: PipeOptions(stage.capacity) for stage in self.stages}
        return Plan(name="", url="", filters=specs, pipes=pipes, traits={})


def chain(*stages, **options):
    """Each gives one output to the next, unless it says otherwise."""
    for stage, following in pairwise(stages):
        stage.to = stage.to or {following.name: 1}
    return Case(list(stages), **options)


def generate(seed):
    """Its load is set later, by `scoring`, since that is a share of what it can pass."""
    chance = random.Random(seed)
    stages = [_stage(name, chance) for name in "abcdef"[: chance.randint(2, 6)]]
    case = chain(
        *stages,
        budget=max(chance.choice([8, 12, 16, 24]), len(stages) + 2),
        cores=chance.choice([2, 4, 8]),
        runners=chance.choice([1, 1, 1, 2, 3]),
        shares_host=chance.random() < 0.3,
        hand_over=_between(chance, 0.0005, 0.005),
        seed=seed,
    )
    _reshape(stages, chance)
    if chance.random() < 0.5:
        for stage in stages[1:]:
            stage.capacity = chance.choice([500, 2000])
    if chance.random() < 0.15:
        for stage in stages:
            stage.least = stage.most = chance.randint(1, max(1, case.budget // len(stages)))
    if chance.random() < 0.05:
        case.worker_bytes = 10**9
        case.memory = (sum(stage.least for stage in stages) + chance.randint(1, 6) + 0.5) * 10**9
    if chance.random() < 0.04:
        case.link = _between(chance, 5, 100)
    if chance.random() < 0.1:
        chance.choice(stages).later = 20, chance.choice([0.25, 4])
    if chance.random() < 0.1:
        broken = chance.choice(stages)
        broken.outage = chance.choice([(0, math.inf), (30, math.inf), (10, 25)])
        broken.holds = chance.random() < 0.5
    return case


def _between(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def _stage(name, chance):
    length = _between(chance, 0.005, 1.0)
    on_cpu = chance.choice([0.01, 0.01, 0.05, 0.4, 1.0])
    stage = Stage(name, length * (1 - on_cpu), length * on_cpu)
    stage.lengths = chance.choice(["steady", "steady", "varied", "exponential", "heavy", "spiky"])
    if (kind := chance.random()) < 0.12 and on_cpu < 0.1:
        stage.concurrency = chance.choice([4, 10])
    elif kind > 0.9:
        stage.batch, stage.fixed_share = chance.choice([10, 50]), chance.random()
    if chance.random() < 0.12:
        stage.fails = chance.uniform(0.05, 0.4)
    if chance.random() < 0.08:
        stage.load = _between(chance, 3, 12)
    elif chance.random() < 0.04 and stage.concurrency == 1 and not stage.batch:
        stage.max_calls = chance.choice([1, 5, 20])
    if chance.random() < 0.08:
        stage.most = chance.randint(2, 4)
    # Each limit is worth between one and eight workers, so that it often decides the matter.
    slots = chance.randint(1, 8) * stage.concurrency
    pace = _between(chance, 1, 8) * stage.concurrency * (stage.batch or 1) / length
    match chance.choice([*["none"] * 18, "rate", "limit", "keys", "dependency", "429", "polls"]):
        case "rate":
            stage.cost = chance.choice([1, 1, 50])
            stage.rate = pace * stage.cost
        case "limit":
            stage.limit = slots
        case "keys" if not stage.batch:
            stage.keys = slots
        case "dependency" if on_cpu < 0.1:
            stage.dependency = slots
        case "429" if on_cpu < 0.1 and not stage.batch:
            stage.allowance = pace
        case "polls" if not stage.batch:
            stage.polls = chance.uniform(0.1, 0.7)
    return stage


def _reshape(stages, chance):
    at = chance.randrange(len(stages) - 1)
    here, after = stages[at], stages[at + 1 :]
    match chance.choice(["chain", "chain", "split", "join", "drop", "branch", "fan", "cycle"]):
        case "split":
            here.to = {after[0].name: chance.choice([2.5, 5, 20])}
        case "join" if len(after) >= 2:
            here.to = {after[0].name: chance.choice([3, 10])}
            after[1].joins = here.name
        case "drop":
            here.to = {after[0].name: chance.uniform(0.1, 0.8)}
        case "branch" if len(after) >= 2:
            share = chance.uniform(0.2, 0.8)
            here.to = {after[0].name: share, after[1].name: 1 - share}
        case "fan" if len(after) >= 2:
            here.to, after[0].to = {after[0].name: 1, after[1].name: 1}, {}
        case "cycle" if at:
            share = chance.uniform(0.2, 0.6)
            here.to = {stages[chance.randint(1, at)].name: share, after[0].name: 1 - share}
