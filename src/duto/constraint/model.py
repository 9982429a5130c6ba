"""What limits a pipeline's throughput, for any number of workers."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from duto.constraint.observation import Observation, Observed
from duto.constraint.samples import Activity, Profile
from duto.model.topology import Topology

HEADROOM = 1.15
"""Spare for a filter, so that it is not what keeps another limit from being reached."""
KNEE = 6
"""How sharply workers that mostly wait meet the limit of the cores. At the knee, 11% is lost."""
MOSTLY_DEFERRED = 0.5
HEAVY_COMMIT_BYTES = 64 * 1024
"""Commits this large take longer for their size, so more workers cannot just share them."""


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
    UNSERVED = "unserved"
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
        self.sources = list(sources)
        self.visits = self.visits_from(self.sources)
        self.profiles: dict[str, Profile] = {
            pipe: profile for pipe in self.visits if (profile := self.filters[pipe].profile)
        }
        self._each = {pipe: self._pace(pipe) / self.visits[pipe] for pipe in self.profiles}
        self._cpu = {pipe: self.visits[pipe] * p.cpu for pipe, p in self.profiles.items()}

    @property
    def workers(self) -> dict[str, int]:
        return {pipe: observed.workers for pipe, observed in self.filters.items()}

    def capacity(self, pipe: str, workers: int) -> float:
        """A filter that shares workers gets one whenever it has work."""
        return max(workers, 1) * self._each[pipe]

    def bounds(self, workers: Mapping[str, int]) -> list[Bound]:
        """Tightest first."""
        by_workers = [
            Bound(self.capacity(pipe, workers[pipe]), Limit.WORKERS, pipe) for pipe in self.profiles
        ]
        bounds = [*self.fixed_bounds, *by_workers, *filter(None, [self.shared_bound])]
        return sorted(bounds, key=lambda bound: bound.throughput)

    def throughput(self, workers: Mapping[str, int]) -> float:
        least = min((bound.throughput for bound in self.bounds(workers)), default=0.0)
        if cpu := self.cpu_bound:
            # Near that limit calls queue for a core, so it is reached gradually.
            for pipe in self.profiles:
                low, high = sorted([self.capacity(pipe, workers[pipe]), cpu.throughput])
                sharpness = KNEE / max(self._slack(pipe), 0.01)
                least = min(least, low / (1 + (low / high) ** sharpness) ** (1 / sharpness))
        return least

    def error(self, bound: Bound) -> float:
        """The relative standard error of a bound."""
        if bound.pipe not in self.profiles:
            return 0.0
        assert bound.pipe is not None
        observed, error = self.filters[bound.pipe], self.profiles[bound.pipe].error
        if bound.limit in (Limit.KEY, Limit.OUTPUT, Limit.FAILING):  # These are counts.
            return max(error, 1 / math.sqrt(max(observed.totals.consumed, 1)))
        return 0.0 if bound.limit is Limit.RATE else error

    @cached_property
    def fixed_bounds(self) -> list[Bound]:
        """Those that no worker can lift."""
        bounds = [
            Bound(rate / visits, limit, pipe)
            for pipe, visits in self.visits.items()
            for rate, limit in self._own_limits(self.filters[pipe])
        ]
        return [*bounds, *filter(None, [self.cpu_bound, self._broker_bound()])]

    def _broker_bound(self) -> Bound | None:
        """The hops that it carries now, shared as they would be if no filter ran ahead."""
        flow = [self.filters[pipe] for pipe in self.visits]
        if not any(
            (f.has_work and _waits_for_broker(f)) or (f.queued > 0.5 and _starves_for_broker(f))
            for f in flow
        ):
            return None
        carried = needed = 0.0
        for observed in flow:
            profile = observed.profile
            attempts = 1 / max(1 - profile.failed - profile.deferred, 0.01) if profile else 1
            carried += observed.rate * attempts
            needed += self.visits[observed.spec.pipe] * attempts
        return Bound(carried / needed, Limit.BROKER, None)

    @cached_property
    def shared_bound(self) -> Bound | None:
        """What the filters that take turns can pass with the workers that are left for them."""
        demand = {p: 1 / each for p, each in self._each.items() if self.filters[p].totals.is_shared}
        if len(demand) < 2:
            return None
        taken = sum(
            f.busy_slots / f.spec.concurrency if f.totals.is_shared else f.workers
            for pipe, f in self.filters.items()
            if pipe not in demand
        )
        pool = max(self.observation.budget - taken, 1)
        return Bound(
            pool / sum(demand.values()), Limit.WORKERS, max(demand, key=demand.__getitem__)
        )

    def allocate(
        self,
        budget: int,
        least: Mapping[str, int],
        most: Mapping[str, int],
        enough: float = math.inf,
    ) -> dict[str, int]:
        """The fewest workers that give the most throughput, or `enough`, within a budget."""
        limits = [*self.fixed_bounds, *filter(None, [self.shared_bound])]
        goal = min([enough, *(bound.throughput for bound in limits)])
        workers = dict(least)
        growing = sorted(self.profiles)
        for _ in range(budget - sum(workers.values())):
            while growing:
                pipe = min(growing, key=lambda pipe: self.capacity(pipe, workers[pipe]))
                if workers[pipe] >= min(most[pipe], self.useful_workers(pipe)):
                    goal = min(goal, self.capacity(pipe, workers[pipe]))
                elif workers[pipe] < self._workers_for(pipe, goal):
                    workers[pipe] += 1
                    break
                growing.remove(pipe)
        return workers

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
                    is_known = output in self.filters
                    if is_known and 1e-4 * visits.get(output, 0.01) < count * ratio < 1e12:
                        following[output] = following.get(output, 0.0) + count * ratio
            if not (wave := following):
                break
        return visits

    def useful_workers(self, pipe: str) -> int:
        """Under a ceiling, or a limit on calls. A worker that restarts makes none."""
        observed, profile = self.filters[pipe], self.profiles[pipe]
        useful = observed.spec.useful_workers * observed.runners
        useful = math.ceil(useful * (1 + profile.restart / profile.service) - 0.1)
        return min(useful, observed.ceiling.workers) if observed.ceiling else useful

    def _pace(self, pipe: str) -> float:
        """Messages a second for one worker."""
        observed, profile = self.filters[pipe], self.profiles[pipe]
        seconds = profile.service + profile.restart
        working = observed.share(Activity.BUSY, Activity.RESTARTING)
        between = observed.share(Activity.BROKER)
        if working + between > 0.9 and working and not _waits_for_broker(observed):
            # Only a filter that is never short of work shows what passes between its calls.
            seconds *= 1 + between / working
        each = observed.spec.concurrency / seconds
        if observed.spec.concurrency > 1 and profile.cpu:
            # Calls in one process share its GIL, unless it is seen to use more than one core.
            each = min(each, max(1.0, observed.cores / max(observed.workers, 1)) / profile.cpu)
        if (ceiling := observed.ceiling) and observed.workers >= ceiling.workers:
            return max(each, ceiling.rate / ceiling.workers)  # The rest of a call is queueing.
        return each

    @cached_property
    def cpu_bound(self) -> Bound | None:
        cpu, seen = self._cpu, self.observation
        if not any(cpu.values()):
            return None
        # The runner's own cost hardly grows with the load, as its commits only get larger.
        others = sum(f.cores for pipe, f in self.filters.items() if pipe not in cpu)
        cores = max(seen.usable_cores - seen.runner_cores - others, 0.1)
        return Bound(cores / sum(cpu.values()), Limit.CPU, max(cpu, key=cpu.__getitem__))

    def _slack(self, pipe: str) -> float:
        """Zero for a filter that never waits, and has the cores to itself."""
        on_cpu = min(1.0, self._cpu[pipe] * self._each[pipe])
        return 1 - on_cpu * self._cpu[pipe] / sum(self._cpu.values())

    def _workers_for(self, pipe: str, goal: float) -> float:
        needed = goal / self._each[pipe]
        if not self.cpu_bound or goal * HEADROOM < self.cpu_bound.throughput:
            return needed * HEADROOM
        # Cores stay full only if some call is always ready for one.
        return 0.97 * needed + 1.5 * math.sqrt(needed * max(0.0, self._slack(pipe) - 0.1))

    def _own_limits(self, observed: Observed) -> Iterator[tuple[float, Limit]]:
        spec, profile, rate = observed.spec, observed.profile, observed.rate
        if observed.share(Activity.PAUSED) > 0.5:
            yield 0.0, Limit.PAUSED
        if observed.share(Activity.FAILING) > 0.3:
            yield rate, Limit.FAILING
        # A limit that it meets only part of the time is that much higher than its pace.
        able = max(1 - observed.share(Activity.BLOCKED, Activity.STARVED), 0.05)
        # What it would pass at its usual cost, which a few seconds' count only scatters around.
        usual = observed.busy_slots / profile.service if profile and not spec.batch else rate
        if spec.limit and profile:
            # Other runners may hold the rest of an allowance.
            is_at_limit = observed.share(Activity.LIMIT) > 0.1 and usual > 0
            most = spec.limit / profile.service
            yield min(most, usual / able if is_at_limit else math.inf), Limit.LIMIT
        if spec.rate is not None:
            # A count is needed only where unseen runners or limits take a part of the allowance.
            is_whole = observed.runners >= observed.totals.runners and not spec.fair
            is_throttled = observed.share(Activity.RATE) > 0.1 and rate > 0
            is_throttled &= not (is_whole and profile and rate * profile.cost > 0.7 * spec.rate)
            most = spec.rate / (profile.cost if profile else 1)
            yield min(most, rate / able if is_throttled else math.inf), Limit.RATE
        if observed.ceiling is not None:
            is_refused = observed.deferred > MOSTLY_DEFERRED and rate > 0
            yield rate if is_refused else max(observed.ceiling.rate, usual), Limit.DEPENDENCY
        if not observed.has_work:
            return
        if observed.share(Activity.KEY) > 0.1:
            yield usual / able, Limit.KEY
        if observed.share(Activity.BLOCKED) > 0.2:
            reader = self.filters.get(observed.totals.full_pipe or "")
            # A reader with work is itself the cause. One without is starved by a small capacity.
            if reader is None or not (reader.has_work or reader.deferred > MOSTLY_DEFERRED):
                yield rate, Limit.OUTPUT


def is_broker_full(observed: Observed) -> bool:
    """One commit follows another with no gap, and it is their size that takes the time."""
    commits = observed.totals.commits
    is_heavy = commits is not None and commits.size > HEAVY_COMMIT_BYTES * commits.count
    return is_heavy and observed.committing > 0.9


def _waits_for_broker(observed: Observed) -> bool:
    return observed.share(Activity.BROKER) > (0.15 if is_broker_full(observed) else 0.5)


def _starves_for_broker(observed: Observed) -> bool:
    """Messages that wait in its pipe reach it late, and so look like a lack of input."""
    is_idle = observed.share(Activity.STARVED, Activity.BROKER) > 0.5
    return is_idle and is_broker_full(observed) and not observed.spec.batch


def first_of(pipes: Iterable[str], topology: Topology) -> list[str]:
    """Those of the pipes that no other of them feeds. Of a cycle, one."""
    among = set(pipes)
    if len(among) <= 1:
        return list(among)
    chosen: list[str] = []
    fed: set[str] = set()
    for spec in topology.in_flow_order():
        if spec.pipe in among and spec.pipe not in fed:
            chosen.append(spec.pipe)
            fed |= topology.downstream(spec.pipe)
    return chosen
