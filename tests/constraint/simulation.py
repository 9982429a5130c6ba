"""A pipeline as a fluid, on a simulated clock, measured as a runner would measure it."""

import random
from dataclasses import dataclass

from duto.constraint.allocator import Allocator
from duto.constraint.samples import BACKLOG_LIMIT, Activity, FilterSample, Sample, bucket
from duto.control.explanation import explain
from duto.control.runs import Run
from duto.model.plan import FilterSpec, PipeOptions, Plan

STEPS = 20
WORKER_BYTES = 100


@dataclass
class Stage:
    name: str
    wait: float = 0.0
    cpu: float = 0.0
    fan_out: float = 1.0
    dependency: float = float("inf")
    """How many calls at once what it waits for can serve."""
    rate: float | None = None
    workers: int = 1
    is_fixed: bool = False
    queue: float = 0.0


class World:
    def __init__(self, *stages, budget=12, cores=2, memory=10**9, noise=0.03):
        self.stages = {stage.name: stage for stage in stages}
        self.budget, self.cores, self.memory, self.noise = budget, cores, memory, noise
        self.arrivals = 0.0
        stages[0].queue = 1e9
        self.specs = [
            FilterSpec(
                name=stage.name,
                pipe=stage.name,
                to=(following,),
                rate=stage.rate,
                least_workers=stage.workers,
                most_workers=stage.workers if stage.is_fixed else 1000,
            )
            for stage, following in zip(stages, [*list(self.stages)[1:], "out"], strict=True)
        ]
        pipes = dict.fromkeys([*self.stages, "out"], PipeOptions())
        plan = Plan(name="", url="", filters=self.specs, pipes=pipes, traits={})
        self._allocator = Allocator(plan, self.specs, budget)
        self._chance = random.Random(0)
        self._owed = dict.fromkeys(self.stages, 0.0)
        self.samples = []
        self.reallocations = []
        self.reasons = []
        self.throughput = 0.0

    @property
    def workers(self):
        return [stage.workers for stage in self.stages.values()]

    def run(self, seconds):
        for _ in range(seconds):
            sample = self._second()
            self.samples.append(sample)
            workers = dict(zip(self.stages, self.workers, strict=True))
            if decision := self._allocator.decide(sample, workers, {}):
                self.reasons.append(decision.reason)
                for name, count in decision.workers.items():
                    self.stages[name].workers = count
                if decision.workers:
                    self.reallocations.append(sample.at)
        return self

    def explain(self, is_live=True, **what_if):
        names = {name: name for name in self.stages}
        return explain(Run([self.samples], is_live), self.specs, names, what_if)

    def _flows(self, stretch):
        """Each stage's messages in one step, and the length of a call."""
        flows, arriving = [], self.arrivals / STEPS
        for stage in self.stages.values():
            call = stage.wait * max(1, stage.workers / stage.dependency) + stage.cpu * stretch
            most = min(stage.workers / call, stage.rate or float("inf")) / STEPS
            flows.append((min(most, stage.queue + arriving), call, arriving))
            arriving = flows[-1][0] * stage.fan_out
        return flows

    def _stretch(self):
        """How much longer CPU work takes while the cores are shared."""
        stretch = 1.0
        while True:
            flows = zip(self.stages.values(), self._flows(stretch), strict=True)
            if sum(stage.cpu * count for stage, (count, *_) in flows) * STEPS <= self.cores:
                return stretch
            stretch *= 1.01

    def _second(self):
        counts, busy, waited = (dict.fromkeys(self.stages, 0.0) for _ in range(3))
        for _ in range(STEPS):
            stretch = self._stretch()
            flows = zip(self.stages.items(), self._flows(stretch), strict=True)
            for (name, stage), (count, call, arriving) in flows:
                stage.queue += arriving - count
                counts[name] += count
                busy[name] += count * call
                waited[name] += count * stage.cpu * (stretch - 1)
        filters = {
            spec.pipe: self._measure(spec, counts[spec.pipe], busy[spec.pipe], waited[spec.pipe])
            for spec in self.specs
        }
        self.throughput = counts[self.specs[-1].pipe]
        for stage in list(self.stages.values())[:-1]:
            self.throughput /= stage.fan_out
        return Sample(
            runner="r",
            host="h",
            at=len(self.samples) + 1.0,
            seconds=1.0,
            budget=self.budget,
            cores=self.cores,
            idle_cpu=self.cores - sum(measured.cpu for measured in filters.values()),
            runner_cpu=0.0,
            spare_bytes=self.memory - WORKER_BYTES * sum(self.workers),
            filters=filters,
        )

    def _measure(self, spec, count, busy, waited):
        stage = self.stages[spec.pipe]
        consumed, self._owed[spec.pipe] = divmod(self._owed[spec.pipe] + count, 1)
        call = busy / count * self._chance.gauss(1, self.noise) if count else 0.0
        idleness = Activity.RATE if stage.rate and stage.queue > 1 else Activity.STARVED
        return FilterSample(
            workers=stage.workers,
            time={Activity.BUSY: busy, idleness: max(0.0, stage.workers - busy)},
            consumed=int(consumed),
            outputs={spec.to[0]: round(consumed * stage.fan_out)},
            service=call * consumed,
            took={bucket(call): int(consumed)} if consumed else {},
            cpu=stage.cpu * count,
            cpu_wait=waited,
            worker_bytes=WORKER_BYTES,
            backlog=min(int(stage.queue), BACKLOG_LIMIT),
        )
