"""Sharing one runner's budget of workers among its filters."""

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from duto.constraint.model import Limit, Model, first_of
from duto.constraint.observation import Observation, Observed, observe
from duto.constraint.profiler import RECENT_SAMPLES, Profiler
from duto.constraint.samples import BACKLOG_LIMIT, Activity, Sample
from duto.model.plan import FilterSpec, Plan
from duto.model.text import amount, counted
from duto.model.topology import Topology

LEAST_GAIN = 1.06
IDLE_SAMPLES = 8
"""A filter keeps the workers that it needed in any of this many samples."""
TARGET_BUSY = 0.7
SATURATED = 0.7
ENOUGH_CALLS = 5
"""To quote the rate at which they ended."""


class Decision(NamedTuple):
    workers: dict[str, int]
    """By pipe, for the filters that change."""
    reason: str


class Allocator:
    def __init__(self, plan: Plan, served: list[FilterSpec], budget: int) -> None:
        self._plan = plan
        self._specs = {spec.pipe: spec for spec in served}
        self._topology = Topology(plan.filters)
        self._budget = budget
        self._profilers = {spec.pipe: Profiler(spec) for spec in served}
        self._recent: deque[Sample] = deque(maxlen=IDLE_SAMPLES)
        self._samples_to_skip = 0
        self._before_trial: Observed | None = None
        self._said_memory_is_short = False

    def decide(
        self, sample: Sample, workers: Mapping[str, int], scaled: Mapping[str, int]
    ) -> Decision | None:
        """Take in a sample, writing estimates on it. `scaled` is what an operator has set."""
        for pipe, measured in sample.filters.items():
            self._profilers[pipe].follow(measured, sample.at)
        self._recent.append(sample)
        if any(measured.is_starting for measured in sample.filters.values()):
            self._samples_to_skip = RECENT_SAMPLES
            return None
        if self._samples_to_skip:
            self._samples_to_skip -= 1
            return None
        least = {pipe: scaled.get(pipe, spec.least_workers) for pipe, spec in self._specs.items()}
        most = {pipe: scaled.get(pipe, spec.most_workers) for pipe, spec in self._specs.items()}
        seen = observe([list(self._recent)[-RECENT_SAMPLES:]], self._specs.values())
        decision = (
            self._undo(seen, workers, least)
            or self._grow(seen, workers, least, most)
            or self._shrink(workers, least)
        )
        if decision is None:
            return self._result_of_trial(seen)
        if decision.workers:
            self._samples_to_skip = RECENT_SAMPLES
        return decision

    def _undo(
        self, seen: Observation, workers: Mapping[str, int], least: Mapping[str, int]
    ) -> Decision | None:
        for pipe, observed in seen.filters.items():
            if observed.ceiling and workers[pipe] > max(observed.ceiling.workers, least[pipe]):
                return Decision(
                    {pipe: max(observed.ceiling.workers, least[pipe])},
                    f"more workers only made each call of {observed.spec.name} slower",
                )
        return None

    def _grow(
        self,
        seen: Observation,
        workers: Mapping[str, int],
        least: Mapping[str, int],
        most: Mapping[str, int],
    ) -> Decision | None:
        pressed = [pipe for pipe, f in seen.filters.items() if f.has_work and f.totals.backlog]
        sources = first_of(pressed, self._topology)
        # Separate backlogs are tried one by one too: a limit on one must not hold back another.
        for chosen in [sources, *([source] for source in sources if len(sources) > 1)]:
            if chosen and (decision := self._grow_flow(Model(seen, chosen), workers, least, most)):
                return decision
        return None

    def _grow_flow(
        self,
        model: Model,
        workers: Mapping[str, int],
        least: Mapping[str, int],
        most: Mapping[str, int],
    ) -> Decision | None:
        bounds = model.bounds(workers)
        if not bounds or bounds[0].limit is not Limit.WORKERS or bounds[0].pipe is None:
            return None
        current, constraint = bounds[0].throughput, model.filters[bounds[0].pipe]
        if constraint.share(Activity.BUSY) < SATURATED:
            return None
        waiting = self._waiting(model)
        floors, caps = dict(least), dict(most)
        for pipe, spec in self._specs.items():
            if pipe not in model.profiles:
                floors[pipe] = max(least[pipe], min(workers[pipe], self._needed(pipe)))
            elif waiting < math.inf:
                useful = waiting * model.visits[pipe] / (spec.concurrency * (spec.batch or 1))
                caps[pipe] = min(most[pipe], max(workers[pipe], math.ceil(useful - 1e-9)))
        # There is no use in being able to clear the whole backlog in under a second.
        wanted = model.allocate(self._budget, floors, caps, enough=current + waiting)
        affordable = self._within_memory(wanted, workers, model)
        predicted = model.throughput(affordable)
        noise = 2 * max(profile.error for profile in model.profiles.values())
        # Spare workers are cheap to try. Taking them from a filter needs a gain clear of noise.
        takes = any(affordable[pipe] < workers[pipe] for pipe in workers)
        if predicted < current * (LEAST_GAIN + (noise if takes else 0)):
            if model.throughput(wanted) > predicted * LEAST_GAIN and not self._said_memory_is_short:
                self._said_memory_is_short = True
                return Decision(
                    {}, f"{constraint.spec.name} could use more workers, but memory is short"
                )
            return None
        self._before_trial = constraint
        return Decision(
            {pipe: count for pipe, count in affordable.items() if count != workers[pipe]},
            f"{constraint.spec.name} is the constraint, {constraint.share(Activity.BUSY):.0%} busy "
            f"with {counted(constraint.workers, 'worker')}; expecting "
            f"{predicted / current:.1f} times the throughput",
        )

    def _waiting(self, model: Model) -> float:
        """The work on hand, in entering messages."""
        waiting = 0.0
        for pipe, visits in model.visits.items():
            totals, capacity = model.filters[pipe].totals, self._plan.pipes[pipe].capacity
            on_hand = totals.backlog + totals.in_flight
            is_source = not any(f.pipe in model.visits for f in self._topology.feeders(pipe))
            has_more = self._specs[pipe].source and on_hand  # Of a total that nobody knows.
            if (
                has_more
                or totals.backlog >= BACKLOG_LIMIT
                or (is_source and capacity and on_hand > capacity / 2)
            ):
                return math.inf
            waiting += on_hand / visits
        return waiting

    def _within_memory(
        self, wanted: Mapping[str, int], workers: Mapping[str, int], model: Model
    ) -> dict[str, int]:
        """Grow toward what is wanted, taking from other filters only what the budget requires."""
        sample = self._recent[-1]
        result, spare = dict(workers), sample.spare_bytes
        while short := [pipe for pipe in wanted if result[pipe] < wanted[pipe]]:
            pipe = min(short, key=lambda pipe: self._capacity(model, pipe, result[pipe]))
            donor = None
            if sum(result.values()) >= self._budget:
                donors = [pipe for pipe in wanted if result[pipe] > wanted[pipe]]
                if not donors:
                    break
                donor = max(donors, key=lambda pipe: self._capacity(model, pipe, result[pipe] - 1))
                spare += sample.filters[donor].worker_bytes
            spare -= sample.filters[pipe].worker_bytes
            if spare < 0:
                break
            result[pipe] += 1
            if donor is not None:
                result[donor] -= 1
        return result

    @staticmethod
    def _capacity(model: Model, pipe: str, workers: int) -> float:
        return model.capacity(pipe, workers) if pipe in model.profiles else math.inf

    def _shrink(self, workers: Mapping[str, int], least: Mapping[str, int]) -> Decision | None:
        if len(self._recent) < IDLE_SAMPLES:
            return None
        fewer = {
            pipe: needed
            for pipe in workers
            if (needed := max(least[pipe], self._needed(pipe, IDLE_SAMPLES))) < workers[pipe]
            and self._recent[0].filters[pipe].workers == workers[pipe]
        }
        return Decision(fewer, "the rest were idle") if fewer else None

    def _needed(self, pipe: str, samples: int = RECENT_SAMPLES) -> int:
        recent = [sample.filters[pipe] for sample in list(self._recent)[-samples:]]
        busiest = max(
            max(
                f.share(Activity.BUSY) * f.workers,
                f.cpu / s.seconds if self._specs[pipe].concurrency > 1 else 0,
            )
            for f, s in zip(recent, list(self._recent)[-samples:], strict=True)
        )
        return math.ceil(busiest / TARGET_BUSY)

    def _result_of_trial(self, seen: Observation) -> Decision | None:
        before, self._before_trial = self._before_trial, None
        if before is None or not (after := seen.filters[before.spec.pipe]).has_work:
            return None
        if before.totals.consumed >= ENOUGH_CALLS:
            earlier = f"passed {amount(before.rate)}"
        elif after.profile is not None:
            slots = before.workers * before.spec.concurrency
            earlier = f"could pass about {amount(slots / after.profile.service)}"
        else:
            return None
        return Decision(
            {},
            f"{after.spec.name} {earlier} messages a second before scaling, "
            f"and passes {amount(after.rate)} now",
        )
