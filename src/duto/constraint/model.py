"""What limits a pipeline's throughput, for any number of workers."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from duto.constraint.observation import Observation, Observed
from duto.constraint.samples import Activity, Profile
from duto.model.topology import Topology

HEADROOM = 1.15
"""Spare for a waiting filter, so that it is not what keeps another limit from being reached."""


class Limit(StrEnum):
    WORKERS = "workers"
    CPU = "cpu"
    RATE = "rate"
    KEY = "key"
    DEPENDENCY = "dependency"
    PAUSED = "paused"
    OUTPUT = "output"
    BROKER = "broker"
    INPUT = "input"
    FAILING = "failing"
    LIMIT = "limit"
    UNKNOWN = "unknown"


class Bound(NamedTuple):
    throughput: float
    """Entering messages a second."""
    limit: Limit
    pipe: str | None


class Model:
    """Throughput is the least of several bounds, each counted in messages that enter `sources`."""

    def __init__(self, observation: Observation, sources: Iterable[str]) -> None:
        self.observation = observation
        self.filters = observation.filters
        self.visits = self.visits_from(list(sources))
        self.profiles: dict[str, Profile] = {
            pipe: profile for pipe in self.visits if (profile := self.filters[pipe].profile)
        }

    @property
    def workers(self) -> dict[str, int]:
        return {pipe: observed.workers for pipe, observed in self.filters.items()}

    def bounds(self, workers: Mapping[str, int]) -> list[Bound]:
        """Tightest first."""
        by_workers = [
            Bound(self.capacity(pipe, workers[pipe]), Limit.WORKERS, pipe) for pipe in self.profiles
        ]
        return sorted([*self.fixed_bounds(), *by_workers], key=lambda bound: bound.throughput)

    def throughput(self, workers: Mapping[str, int]) -> float:
        return min((bound.throughput for bound in self.bounds(workers)), default=0.0)

    def capacity(self, pipe: str, workers: int) -> float:
        observed, profile = self.filters[pipe], self.profiles[pipe]
        each = observed.spec.concurrency / profile.service
        if observed.spec.concurrency > 1 and profile.cpu:
            # Calls in one process share its GIL, unless it is seen to use more than one core.
            each = min(each, max(1.0, observed.cores / max(observed.workers, 1)) / profile.cpu)
        return workers * each / self.visits[pipe]

    def fixed_bounds(self) -> list[Bound]:
        """Those that no worker can lift."""
        bounds = [
            Bound(rate / visits, limit, None if limit is Limit.BROKER else pipe)
            for pipe, visits in self.visits.items()
            for rate, limit in self._own_limits(self.filters[pipe])
        ]
        cpu = {pipe: self.visits[pipe] * profile.cpu for pipe, profile in self.profiles.items()}
        if any(cpu.values()):
            # The runner's own cost hardly grows with the load, as its commits only get larger.
            seen = self.observation
            others = sum(f.cores for pipe, f in self.filters.items() if pipe not in cpu)
            cores = max(seen.usable_cores - seen.runner_cores - others, 0.1)
            bounds.append(
                Bound(cores / sum(cpu.values()), Limit.CPU, max(cpu, key=cpu.__getitem__))
            )
        return bounds

    def allocate(
        self,
        budget: int,
        least: Mapping[str, int],
        most: Mapping[str, int],
        enough: float = math.inf,
    ) -> dict[str, int]:
        """The fewest workers that give the most throughput, or `enough`, within a budget."""
        goal = min([enough, *(bound.throughput for bound in self.fixed_bounds())])
        workers = dict(least)
        growing = set(self.profiles)
        while growing and sum(workers.values()) < budget:
            pipe = min(sorted(growing), key=lambda pipe: self.capacity(pipe, workers[pipe]))
            capacity, profile = self.capacity(pipe, workers[pipe]), self.profiles[pipe]
            ceiling = self.filters[pipe].ceiling
            waits = profile.cpu < profile.service / 2
            allowed = min(most[pipe], self.filters[pipe].spec.useful_workers)
            if workers[pipe] >= allowed or (ceiling and workers[pipe] >= ceiling.workers):
                goal = min(goal, capacity)
                growing.remove(pipe)
            elif capacity >= goal * (HEADROOM if waits else 0.97):
                growing.remove(pipe)
            else:
                workers[pipe] += 1
        return workers

    def _own_limits(self, observed: Observed) -> Iterator[tuple[float, Limit]]:
        if observed.share(Activity.PAUSED) > 0.5:
            yield 0.0, Limit.PAUSED
        if observed.share(Activity.FAILING) > 0.3:
            yield observed.rate, Limit.FAILING
        if observed.spec.limit and observed.profile:
            is_at_limit = observed.share(Activity.LIMIT) > 0.1 and observed.rate > 0
            most = observed.spec.limit / observed.profile.service
            yield min(most, observed.rate if is_at_limit else math.inf), Limit.LIMIT
        if observed.spec.rate is not None:
            # Other runners may hold the rest of the allowance.
            is_throttled = observed.share(Activity.RATE) > 0.1 and observed.rate > 0
            yield min(observed.spec.rate, observed.rate if is_throttled else math.inf), Limit.RATE
        if observed.ceiling is not None:
            yield observed.ceiling.rate, Limit.DEPENDENCY
        if not observed.has_work:
            return
        if observed.share(Activity.KEY) > 0.2:
            yield observed.rate, Limit.KEY
        if observed.share(Activity.BROKER) > 0.5:
            yield observed.rate, Limit.BROKER
        if observed.share(Activity.BLOCKED) > 0.2:
            reader = self.filters.get(observed.totals.full_pipe or "")
            # A reader with work is itself the cause. One without is starved by a small capacity.
            if reader is None or not reader.has_work:
                yield observed.rate, Limit.OUTPUT

    def visits_from(self, sources: list[str]) -> dict[str, float]:
        """How many messages each filter handles for one that enters."""
        weights = {pipe: self.filters[pipe].rate or 1.0 for pipe in sources}
        entering = {pipe: weight / sum(weights.values()) for pipe, weight in weights.items()}
        visits: dict[str, float] = {}
        wave = entering
        for _ in range(1000):  # A cycle's series converges, or is cut off.
            following: dict[str, float] = {}
            for pipe, count in wave.items():
                visits[pipe] = visits.get(pipe, 0.0) + count
                profile = self.filters[pipe].profile
                for output, ratio in profile.outputs.items() if profile else ():
                    if output in self.filters and 1e-6 < count * ratio < 1e12:
                        following[output] = following.get(output, 0.0) + count * ratio
            if not (wave := following):
                break
        return visits


def first_of(pipes: Iterable[str], topology: Topology) -> list[str]:
    """Those of the pipes that no other of them feeds. Of a cycle, one."""
    among = set(pipes)
    chosen: list[str] = []
    for spec in topology.in_flow_order():
        if spec.pipe in among and not any(spec.pipe in topology.downstream(c) for c in chosen):
            chosen.append(spec.pipe)
    return chosen
