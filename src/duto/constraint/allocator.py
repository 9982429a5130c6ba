"""Sharing one runner's budget of workers among its filters."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median_low
from typing import NamedTuple

from duto.constraint.histories import SHORT_BACKLOG_SECONDS
from duto.constraint.model import Model, first_of
from duto.constraint.needs import IDLE_SECONDS, MOST_IDLE_SECONDS, Needs
from duto.constraint.observation import Observation, Observed, observe, on_hand
from duto.constraint.profiler import Profiler
from duto.constraint.samples import Activity, Sample
from duto.model.plan import Plan
from duto.model.text import amount, counted
from duto.model.topology import Topology

RECENT_SAMPLES = 2
LEAST_GAIN = 1.025
SECONDS_A_GIGABYTE = 4
"""Of work that a new worker must have ahead of it, to be worth its memory."""
LONG_BACKLOG_SECONDS = 60
"""Beside which a few seconds of measuring cost nothing."""
SATURATED = 0.7
ENOUGH_CALLS = 5
"""To quote the rate at which they ended."""


class Decision(NamedTuple):
    workers: dict[str, int]
    """By pipe, for the filters that change."""
    reason: str


class Allocator:
    def __init__(self, plan: Plan, budget: int) -> None:
        self._plan = plan
        self._topology = Topology(plan.filters)
        self._specs = self._topology.readers
        self._budget = budget
        self._profilers: dict[str, Profiler] = {}
        self._needs: dict[str, Needs] = {}
        self._recent: deque[Sample] = deque(maxlen=4)
        self._now = 0.0
        """Seconds of samples so far."""
        self._settled_at = self._moved_at = 0.0
        self._moves = 0
        self._own_share = 1.0
        """Of the cores: what it uses, and what nothing does."""
        self._before_trial: Observed | None = None
        self._said_memory_is_short = False

    def decide(
        self, sample: Sample, workers: Mapping[str, int], scaled: Mapping[str, int]
    ) -> Decision | None:
        """Take in a sample, writing estimates on it. `scaled` is what an operator has set."""
        self._take_in(sample)
        specs = {pipe: self._specs[pipe] for pipe in workers}
        least = {pipe: scaled.get(pipe, max(1, spec.least_workers)) for pipe, spec in specs.items()}
        most = {pipe: scaled.get(pipe, spec.most_workers) for pipe, spec in specs.items()}
        if self._now < self._settled_at or least == most:
            return None
        known = {pipe: profiler.profile for pipe, profiler in self._profilers.items()}
        recent = list(self._recent)[-RECENT_SAMPLES:]
        seen = observe([recent], [self._specs[pipe] for pipe in known], known)
        # Cores are shared by process, so other programs yield to as many workers as there are.
        self._own_share, seen.usable_cores = seen.usable_cores / seen.cores, seen.cores
        decision = (
            self._undo(workers, least)
            or self._grow(seen, workers, least, most)
            or self._shrink(workers, least)
        )
        if decision is None:
            return self._result_of_trial(seen)
        for pipe, count in decision.workers.items():
            self._needs[pipe].changed_at = self._now
            self._settled_at = self._now + RECENT_SAMPLES + 0.5
            if count > workers[pipe]:
                self._needs[pipe].note_growth(count, self._now)
        return decision

    def _take_in(self, sample: Sample) -> None:
        self._now += sample.seconds
        self._recent.append(sample)
        for pipe, measured in sample.filters.items():
            if pipe not in self._profilers:
                self._profilers[pipe], self._needs[pipe] = Profiler(self._specs[pipe]), Needs()
            self._profilers[pipe].follow(measured, sample.seconds, self._now)
            needed = measured.share(Activity.BUSY, Activity.RESTARTING) * measured.workers
            if self._specs[pipe].concurrency > 1:
                needed = max(needed, measured.cpu / sample.seconds)
            self._needs[pipe].note(measured, needed, self._now)
            if measured.is_starting and not measured.is_shared:
                self._needs[pipe].changed_at = self._now
            if measured.commits and measured.commits.outages:
                self._settled_at = self._now + RECENT_SAMPLES - 0.5

    def _undo(self, workers: Mapping[str, int], least: Mapping[str, int]) -> Decision | None:
        for pipe, count in workers.items():
            ceiling = self._profilers[pipe].trials.ceiling
            if ceiling and count > (useful := max(ceiling.workers, least[pipe])):
                profile, name = self._profilers[pipe].profile, self._specs[pipe].name
                if profile and profile.deferred:
                    return Decision({pipe: useful}, f"more workers only made {name} defer more")
                return Decision(
                    {pipe: useful}, f"more workers only made each call of {name} slower"
                )
        return None

    def _grow(
        self,
        seen: Observation,
        workers: Mapping[str, int],
        least: Mapping[str, int],
        most: Mapping[str, int],
    ) -> Decision | None:
        pressed = [
            pipe
            for pipe, observed in seen.filters.items()
            if observed.has_work and observed.totals.backlog and pipe in workers
        ]
        # A filter that has finished nothing yet does not show where its messages go.
        known = [pipe for pipe in pressed if (p := seen.filters[pipe].profile) and p.outputs]
        ends = [pipe for pipe in pressed if pipe not in known]
        sources = first_of(known, self._topology)
        fed = {pipe for source in sources for pipe in self._topology.downstream(source)}
        sources += [pipe for pipe in ends if pipe not in fed and seen.filters[pipe].profile]
        # Separate backlogs are tried one by one too: a limit on one must not hold back another.
        for chosen in [sources, *([source] for source in sources if len(sources) > 1)]:
            if chosen and (decision := self._grow_flow(Model(seen, chosen), workers, least, most)):
                return decision
        return None

    def _grow_flow(
        self,
        model: Model,
        awake: Mapping[str, int],
        least: Mapping[str, int],
        most: Mapping[str, int],
    ) -> Decision | None:
        # A filter that sleeps has no say, but will need a worker once the flow reaches it.
        sleepers = {pipe: 1 for pipe in model.profiles if pipe not in awake}
        workers = {**awake, **sleepers}
        slowest = min(model.profiles, key=lambda p: model.capacity(p, workers[p]), default=None)
        if slowest is None or not self._is_pressed(model.filters[slowest]):
            return None
        floors, caps = {**least, **sleepers}, {**most, **sleepers}
        current, arriving = model.throughput(workers), self._arrivals(model)
        waiting, enough = self._work_ahead(model, slowest, current, arriving)
        is_long = waiting > LONG_BACKLOG_SECONDS * current
        if is_long and self._profilers[slowest].trials.lacks_baseline:
            return None
        for pipe, count in awake.items():
            spec = self._specs[pipe]
            observed = model.filters[pipe]
            if pipe not in model.profiles:
                # It keeps what it has needed lately, unless it has run dry.
                seconds = IDLE_SECONDS if not observed.totals.is_idle else RECENT_SAMPLES
                needed = self._needs[pipe].needed_since(self._now - seconds)
                is_free = not (observed.workers or observed.totals.is_shared or observed.has_work)
                floors[pipe] = 0 if is_free else max(least[pipe], min(count, needed))
                continue
            if waiting < SHORT_BACKLOG_SECONDS * current and arriving:
                floors[pipe] = count
            calls = waiting * model.visits[pipe] / (spec.concurrency * (spec.batch or 1))
            useful = min(calls, self._profilers[pipe].trials.most_workers, self._budget)
            if observed.totals.is_failing:
                useful = 0
            caps[pipe] = min(most[pipe], max(count, math.ceil(useful - 1e-9), 1))
        wanted = model.allocate(model.observation.places, floors, caps, enough)
        if all(wanted[pipe] <= workers[pipe] for pipe in wanted):
            return None
        affordable = self._within_memory(wanted, workers, model)
        if any(affordable[pipe] < wanted[pipe] for pipe in wanted):
            fitting = model.allocate(sum(affordable.values()), floors, caps, enough)
            affordable = self._within_memory(fitting, workers, model)
        return self._propose(model, model.filters[slowest], workers, wanted, affordable)

    def _is_pressed(self, observed: Observed) -> bool:
        """Its workers have been in place for the samples in hand, and were hardly ever idle."""
        is_settled = self._now - self._needs[observed.spec.pipe].changed_at > RECENT_SAMPLES - 0.5
        working = observed.share(Activity.BUSY, Activity.RESTARTING)
        between = min(observed.share(Activity.BROKER), working / 2)
        return is_settled and working + between >= SATURATED

    def _propose(
        self,
        model: Model,
        constraint: Observed,
        workers: Mapping[str, int],
        wanted: Mapping[str, int],
        affordable: Mapping[str, int],
    ) -> Decision | None:
        current, predicted = model.throughput(workers), model.throughput(affordable)
        # Spare workers are cheap to try. Taking them from a filter needs a gain clear of noise.
        donors = [pipe for pipe in model.profiles if affordable[pipe] < workers[pipe]]
        wariness = 0.0
        if donors:
            self._moves *= self._now - self._moved_at < MOST_IDLE_SECONDS / 4
            wariness = min(0.5 + self._moves / 2, 3)
        # Each move that had to be followed by another shows that the model is out.
        doubt = model.profiles[constraint.spec.pipe].error + 0.01 * self._moves
        assured = min(
            [
                predicted,
                *(
                    model.capacity(pipe, affordable[pipe])
                    / (1 + wariness * math.hypot(model.profiles[pipe].error, doubt))
                    for pipe in donors
                ),
            ]
        )
        if donors and model.cpu_bound:
            assured = min(assured, model.cpu_bound.throughput * self._own_share)
        if not current or assured < current * LEAST_GAIN:
            if model.throughput(wanted) > predicted * LEAST_GAIN and not self._said_memory_is_short:
                self._said_memory_is_short = True
                return Decision(
                    {}, f"{constraint.spec.name} could use more workers, but memory is short"
                )
            return None
        if donors:
            self._moves, self._moved_at = self._moves + 1, self._now
        self._before_trial = constraint
        return Decision(
            {
                pipe: max(n, 1)
                for pipe, n in affordable.items()
                if max(n, 1) != max(workers[pipe], 1)
            },
            f"{constraint.spec.name} is the constraint, {constraint.share(Activity.BUSY):.0%} busy "
            f"with {counted(constraint.workers, 'worker')}; expecting "
            f"{predicted / current:.1f} times the throughput",
        )

    def _work_ahead(
        self, model: Model, slowest: str, current: float, arriving: float
    ) -> tuple[float, float]:
        """The entering messages that new workers would still find, and the pace that they merit."""
        waiting = 0.0
        for pipe, visits in model.visits.items():
            if pipe != slowest and slowest not in self._topology.downstream(pipe):
                continue
            totals, capacity = model.filters[pipe].totals, self._plan.pipes[pipe].capacity
            count = totals.backlog + totals.in_flight
            has_more = self._specs[pipe].source and count  # Of a total that nobody knows.
            is_held_back = pipe in model.sources and capacity and count > capacity / 2
            if has_more or is_held_back or on_hand(totals) is None:
                return math.inf, math.inf
            waiting += count / visits / totals.runners
        needs = self._needs[slowest]
        waiting = max(0.0, waiting - (current - arriving) * needs.load_seconds)
        # A worker is not worth starting for less work than it costs to start.
        price = max(1.0, needs.load_seconds + SECONDS_A_GIGABYTE * needs.worker_bytes / 1e9)
        return waiting + arriving * price, arriving + waiting / price

    def _arrivals(self, model: Model) -> float:
        """The lasting rate, which one burst does not raise."""
        rates = []
        for before, after in zip(self._recent, list(self._recent)[1:], strict=False):
            arrived = 0.0
            for pipe in model.sources:
                then, now = before.filters.get(pipe), after.filters.get(pipe)
                if then and now:
                    growth = (on_hand(now) or 0) - (on_hand(then) or 0)
                    arrived += growth / now.runners + now.consumed
            rates.append(arrived / after.seconds)
        return max(0.0, median_low(rates)) if len(rates) > 1 else 0.0

    def _within_memory(
        self, wanted: Mapping[str, int], workers: Mapping[str, int], model: Model
    ) -> dict[str, int]:
        """Grow toward what is wanted, taking from other filters only what the budget requires."""
        result, spare = dict(workers), self._recent[-1].spare_bytes
        while short := [pipe for pipe in wanted if result[pipe] < wanted[pipe]]:
            pipe = min(short, key=lambda pipe: self._capacity(model, pipe, result[pipe]))
            size, donor = self._needs[pipe].worker_bytes, None
            if sum(result.values()) >= model.observation.places or size > spare:
                donors = [pipe for pipe in wanted if result[pipe] > wanted[pipe]]
                if not donors:
                    break
                donor = max(donors, key=lambda pipe: self._capacity(model, pipe, result[pipe] - 1))
                spare += self._needs[donor].worker_bytes
            if (spare := spare - size) < 0:
                break
            result[pipe] += 1
            if donor is not None:
                result[donor] -= 1
        return result

    @staticmethod
    def _capacity(model: Model, pipe: str, workers: int) -> float:
        return model.capacity(pipe, workers) if pipe in model.profiles else math.inf

    def _shrink(self, workers: Mapping[str, int], least: Mapping[str, int]) -> Decision | None:
        sample, fewer = self._recent[-1], {}
        loading = [p for p, f in sample.filters.items() if f.is_starting and not f.is_shared]
        for pipe, count in workers.items():
            needs = self._needs[pipe]
            is_memory_short = sample.spare_bytes < needs.worker_bytes
            since = self._now - needs.patience(is_memory_short=is_memory_short)
            needed = max(least[pipe], needs.needed_since(since))
            # Workers that are loading elsewhere may soon bring it more to do.
            if needed < 0.8 * count and since >= 0 and not loading:
                fewer[pipe], needs.shrunk_at = needed, self._now
                needs.was_in_use = needs.needed_since(self._now - IDLE_SECONDS / 2) > 0
        return Decision(fewer, "the rest were idle") if fewer else None

    def _result_of_trial(self, seen: Observation) -> Decision | None:
        before = self._before_trial
        if before is None or self._now - self._needs[before.spec.pipe].changed_at < RECENT_SAMPLES:
            return None
        self._before_trial = None
        if not (after := seen.filters[before.spec.pipe]).has_work:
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
