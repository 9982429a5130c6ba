"""Naming the constraint of one pipeline's run, live or finished."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from duto.constraint.histories import (
    HELD_UP,
    SHORT_BACKLOG_SECONDS,
    arrivals,
    is_growing,
    keeps_up,
    latest_window,
    since_outage,
    until_dry,
)
from duto.constraint.model import MOSTLY_DEFERRED, Bound, Limit, Model, first_of, is_broker_full
from duto.constraint.observation import Observation, Observed, observe
from duto.constraint.samples import Activity, Profile, Sample
from duto.model.plan import MAX_WORKERS, FilterSpec
from duto.model.topology import Topology

LEAST_MESSAGES = 5
CLOSE = 1.1
"""A limit that workers cannot lift is the cause once it is this near to theirs."""
MANY_MESSAGES = 20
NEARLY_ALL = 0.85
MOST_ERROR = 0.15
"""A time left is given only if the pace has a smaller standard error."""

STOPS = (Limit.UNSERVED, Limit.FAILING, Limit.PAUSED)
"""These need someone's attention whatever else is slow, in this order."""
_SEEN_WAITING = (Limit.PAUSED, Limit.FAILING, Limit.OUTPUT, Limit.KEY, Limit.RATE, Limit.BROKER)
"""Workers were seen to wait for these. Each may be the reason for those after it."""


@dataclass
class Diagnosis:
    model: Model
    cause: Bound
    throughput: float
    is_backlog_growing: bool = False
    input_error: float = 0.0
    """The relative standard error of the throughput, if the input is the limit."""

    @property
    def is_stopped(self) -> bool:
        """How fast it would go once that is put right cannot be told from its present state."""
        return self.cause.limit in STOPS

    def recommend(self, budget: int | None = None, *, past_bounds: bool = False) -> dict[str, int]:
        """The best workers by pipe. A fixed number may change, but a range is kept to."""
        model = self.model
        if self.is_stopped:
            return model.workers
        budget = budget or max(model.observation.budget, sum(model.workers.values()))
        budget += model.observation.places - model.observation.budget
        least, most = model.workers, {}
        for pipe, observed in model.filters.items():
            spec, runners = observed.spec, observed.runners
            is_bound = spec.least_workers < spec.most_workers and not past_bounds
            most[pipe] = spec.most_workers * runners if is_bound else MAX_WORKERS
            if spec.seals:  # Its user has no say in its workers.
                most[pipe] = observed.workers
            elif pipe in model.profiles:
                fewest = max(spec.least_workers, 1) if is_bound else 1
                least[pipe] = min(fewest * runners, max(observed.workers, 1))
        best = model.allocate(budget, least, most)
        is_better = self.predict(best) > 1.03 * self.predict(model.workers)
        return best if is_better else model.workers

    def next_bound(self, workers: Mapping[str, int]) -> Bound | None:
        """What would limit the flow if the cause did not."""
        cause = self.cause
        others = [
            bound
            for bound in self.model.bounds(workers)
            if bound.pipe != cause.pipe or Limit.WORKERS is cause.limit is not bound.limit
        ]
        return others[0] if others else None

    def bounds(self, workers: Mapping[str, int]) -> list[Bound]:
        """Tightest first, with a cause that the model has no term for, such as the input."""
        bounds = self.model.bounds(workers)
        if self.cause.limit is not Limit.WORKERS and self.cause not in bounds:
            bounds = sorted([self.cause, *bounds], key=lambda bound: bound.throughput)
        return bounds

    def predict(self, workers: Mapping[str, int]) -> float:
        return min([self.model.throughput(workers), *(b.throughput for b in self.bounds(workers))])

    def margin(self, workers: Mapping[str, int]) -> float:
        """Two standard errors of a prediction, as a share of it."""
        predicted, margin, seen = self.predict(workers), 0.0, self.model.observation
        for bound in self.bounds(workers) if predicted else ():
            error = self.input_error if bound.limit is Limit.INPUT else self.model.error(bound)
            if bound.limit is Limit.CPU and workers != self.model.workers:
                # Other programs would yield or gain an unknown part of the cores.
                error = max(error, (seen.cores / seen.usable_cores - 1) / 2)
            margin = max(margin, 2 * error - (bound.throughput / predicted - 1))
        return margin

    def rival(self) -> Bound | None:
        """Another filter's limit that the measurements cannot yet tell from the cause."""
        cause, model = self.cause, self.model
        if cause.limit is not Limit.WORKERS or not (other := self.next_bound(model.workers)):
            return None
        error = math.hypot(model.error(cause), model.error(other))
        return other if error > 0.03 and other.throughput < cause.throughput * (1 + error) else None

    def seconds_left(self, loads: Mapping[str, int]) -> float | None:
        """Until each filter has passed all that is still to reach it. `loads` are by pipe."""
        model, cause = self.model, self.cause
        if self.is_stopped or self.is_backlog_growing or not self.throughput:
            return None
        if cause.limit in (Limit.INPUT, Limit.OUTPUT) or model.error(cause) > MOST_ERROR:
            return None
        to_come: dict[str, float] = {}
        for pipe, load in loads.items():
            if load and pipe not in model.profiles:
                return None
            for reached, visits in model.visits_from([pipe]).items() if load else ():
                to_come[reached] = to_come.get(reached, 0.0) + load * visits
        if not to_come.keys() <= model.profiles.keys():
            return None
        entering = {pipe: count / model.visits[pipe] for pipe, count in to_come.items()}
        times = [
            entering.get(bound.pipe or model.sources[0], 0.0) / bound.throughput
            for bound in model.bounds(model.workers)
            if bound.throughput and bound != cause
        ]
        own = entering.get(cause.pipe or model.sources[0], 0.0) / self.throughput
        return max([own, *times]) or None


def urgency(diagnosis: Diagnosis | None) -> tuple[int, float]:
    """The least is the one to tell of first."""
    if diagnosis is None:
        return len(STOPS) + 1, 0
    limit = diagnosis.cause.limit
    if limit in STOPS:
        return STOPS.index(limit), 0
    model, pace = diagnosis.model, diagnosis.throughput
    backlog = sum(model.filters[pipe].totals.backlog / n for pipe, n in model.visits.items())
    return len(STOPS) + 2 * (limit is Limit.INPUT), -backlog / pace if pace else 0


def diagnose(
    histories: Sequence[Sequence[Sample]],
    specs: Sequence[FilterSpec],
    *,
    is_live: bool,
    stops: Mapping[str, Limit] | None = None,
    now: float = 0.0,
) -> Diagnosis | None:
    """`None` when too little was measured.

    Each history is one runner's, oldest first. `stops` are by pipe, and are what the store says.
    """
    histories = [since_outage(h if is_live else until_dry(h)) for h in histories if h]
    is_cut_off = not all(histories)
    histories = [history for history in histories if history]
    known: dict[str, Profile | None] = {}
    for sample in (sample for history in histories for sample in history):
        known |= {pipe: f.profile or known.get(pipe) for pipe, f in sample.filters.items()}
    seen = observe([latest_window(history) for history in histories], specs, known)
    topology = Topology(specs)
    if stops:
        pipe, limit = min(stops.items(), key=lambda stop: STOPS.index(stop[1]))
        model = Model(seen, first_of(seen.filters, topology))
        return Diagnosis(model, Bound(0.0, limit, pipe), 0.0)
    if is_cut_off or not histories:
        return None
    latest = max(history[-1].at for history in histories)
    is_idle = is_live and now > latest + 2 and all(history[-1].is_idle for history in histories)
    now = now if is_idle else latest
    found = [
        _diagnose_flow(seen, flow, topology, histories, is_live, now)
        for flow in _flows(seen, topology)
    ]
    return min(found, key=urgency, default=None)


def _flows(seen: Observation, topology: Topology) -> list[set[str]]:
    """Filters that no message passes between have a constraint each."""
    flows: list[set[str]] = []
    for pipe in seen.filters:
        linked = {pipe, *(seen.filters.keys() & topology.outputs(pipe))}
        touched = [flow for flow in flows if flow & linked]
        flows = [flow for flow in flows if not flow & linked] + [linked.union(*touched)]
    return flows


def _diagnose_flow(
    seen: Observation,
    flow: set[str],
    topology: Topology,
    histories: Sequence[Sequence[Sample]],
    is_live: bool,
    now: float,
) -> Diagnosis | None:
    filters = {pipe: observed for pipe, observed in seen.filters.items() if pipe in flow}
    pressed = {
        pipe
        for pipe, observed in filters.items()
        if (observed.has_work and not (is_live and keeps_up(observed, histories)))
        or _is_refused(observed)
        or (observed.queued > 0.5 and is_broker_full(observed))
    }
    entries = first_of({p for p, f in filters.items() if f.profile} | pressed, topology)
    feeding = [e for e in entries if pressed & (topology.downstream(e) | {e})]
    model = Model(seen, feeding or entries)
    if pressed - set(model.visits):
        model = Model(seen, first_of(pressed, topology))
    for pipe, observed in filters.items():
        totals = observed.totals
        if totals.is_failing and (totals.failed or totals.delayed or not pressed):
            pace = observed.rate * totals.finished / max(totals.consumed, 1)
            pace /= model.visits.get(pipe, 1.0)
            return Diagnosis(model, Bound(pace, Limit.FAILING, pipe), pace)
    consumed = [
        sum(s.filters[pipe].consumed for h in histories for s in h if pipe in s.filters)
        for pipe in filters
    ]
    is_thin = max(consumed) < LEAST_MESSAGES
    if not pressed:
        if is_thin or not model.profiles:
            return None
        # Messages that go on waiting show that the input is not the limit, whatever is.
        if is_live and any(_is_stuck(observed) for observed in filters.values()):
            return None
        entered, error = arrivals(model.sources, histories, now)
        return Diagnosis(model, Bound(entered, Limit.INPUT, None), entered, input_error=error)
    cause = _cause(model)
    if cause is None or (
        is_thin and cause.limit in (Limit.WORKERS, Limit.CPU, Limit.BROKER, Limit.LIMIT)
    ):
        return None
    grows = any(is_growing(pipe, histories) for pipe in model.sources)
    return Diagnosis(model, cause, _throughput(model, cause), grows)


def _is_refused(observed: Observed) -> bool:
    """Messages pile up while their calls are deferred, and not for want of workers."""
    totals = observed.totals
    is_piled_up = totals.backlog + totals.delayed > 2 * SHORT_BACKLOG_SECONDS * observed.rate
    if not is_piled_up or totals.deferred < MANY_MESSAGES or observed.share(*HELD_UP) > 0.1:
        return False
    if observed.share(Activity.STARVED) > 0.25:
        return observed.deferred > MOSTLY_DEFERRED
    return observed.deferred > NEARLY_ALL and not totals.scales


def _is_stuck(observed: Observed) -> bool:
    is_long = observed.totals.backlog > SHORT_BACKLOG_SECONDS * observed.rate + MANY_MESSAGES
    return observed.queued == 1 and is_long and not (observed.spec.batch or observed.spec.source)


def _cause(model: Model) -> Bound | None:
    seen, bounds = model.observation, model.bounds(model.workers)
    for pipe, visits in model.visits.items():
        observed = model.filters[pipe]
        rate = observed.rate / visits
        is_tightest = not bounds or rate <= CLOSE * bounds[0].throughput
        if _is_refused(observed) and is_tightest:
            return Bound(rate, Limit.DEPENDENCY, pipe)
    # Where workers are the tighter limit, the cores must be seen to be full.
    is_cpu_tightest = bool(bounds) and bounds[0].limit is Limit.CPU
    if seen.cores_in_use < (0.7 if is_cpu_tightest else 0.9) * seen.usable_cores:
        bounds = [bound for bound in bounds if bound.limit is not Limit.CPU]
    if not bounds:
        return None
    near = [bound for bound in bounds if bound.throughput <= bounds[0].throughput * CLOSE]
    if waited_for := [bound for bound in near if bound.limit in _SEEN_WAITING]:
        return min(waited_for, key=lambda bound: _SEEN_WAITING.index(bound.limit))
    if unlifted := [bound for bound in near if bound.limit is not Limit.WORKERS]:
        return unlifted[0]
    if any(model.filters[pipe].waits_for_turn for pipe in model.visits) and model.shared_bound:
        return model.shared_bound
    # Estimates have errors, and a filter that is seen to keep up is not the constraint.
    for bound in bounds:
        doubt = max(2 * math.hypot(model.error(bound), model.error(bounds[0])), CLOSE - 1)
        if bound.pipe and bound.throughput <= bounds[0].throughput * (1 + doubt):
            observed = model.filters[bound.pipe]
            if observed.has_work and observed.share(Activity.BLOCKED) < 0.25:
                return _past_workers(model, bound)
    return _past_workers(model, bounds[0])


def _past_workers(model: Model, bound: Bound) -> Bound:
    """Workers are not the limit of a filter that could not use another."""
    pipe = bound.pipe or ""
    if bound.limit is Limit.WORKERS and model.workers[pipe] >= model.useful_workers(pipe):
        own = [b for b in model.fixed_bounds if b.pipe == pipe and b.limit is not Limit.CPU]
        return min(own, key=lambda each: each.throughput, default=bound)
    return bound


def _throughput(model: Model, cause: Bound) -> float:
    """What was measured where the flow is narrowest. With few messages, the model's figure."""
    if cause.pipe is None:
        return cause.throughput
    observed = model.filters[cause.pipe]
    count, error = observed.totals.consumed, model.error(cause)
    if count < MANY_MESSAGES or (0.05 < error < 1 / math.sqrt(count)) or observed.totals.is_shared:
        return cause.throughput
    # A short run's window takes in time after its input ran out.
    is_idle_by_cause = cause.limit is Limit.DEPENDENCY and observed.totals.deferred
    working = 1 - observed.share(Activity.STARVED) if observed.has_work else 1
    return observed.rate / model.visits[cause.pipe] / (1 if is_idle_by_cause else working)
