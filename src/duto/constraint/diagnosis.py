"""Naming the constraint of one pipeline's run, live or finished."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from duto.constraint.model import MOSTLY_DEFERRED, Bound, Limit, Model, first_of, is_broker_full
from duto.constraint.observation import Observation, Observed, has_work, observe, on_hand
from duto.constraint.samples import Activity, Profile, Sample
from duto.model.plan import MAX_WORKERS, FilterSpec
from duto.model.topology import Topology

WINDOW_SAMPLES = 6
LONG_WINDOW_SAMPLES = 60
LEAST_MESSAGES = 5
CLOSE = 1.1
"""A limit that workers cannot lift is the cause once it is this near to theirs."""
SHORT_BACKLOG_SECONDS = 5
NEARLY_ALL = 0.85
MOST_ERROR = 0.15
"""A time left is given only if the pace has a smaller standard error."""

STOPS = (Limit.UNSERVED, Limit.FAILING, Limit.PAUSED)
"""These need someone's attention whatever else is slow, in this order."""
_SEEN_WAITING = (Limit.PAUSED, Limit.FAILING, Limit.OUTPUT, Limit.KEY, Limit.RATE, Limit.BROKER)
"""Workers were seen to wait for these. Each may be the reason for those after it."""
_HELD_UP = (Activity.BLOCKED, Activity.FAILING)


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
        predicted, margin = self.predict(workers), 0.0
        for bound in self.bounds(workers) if predicted else ():
            error = self.input_error if bound.limit is Limit.INPUT else self.model.error(bound)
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
) -> Diagnosis | None:
    """`None` when too little was measured.

    Each history is one runner's, oldest first. `stops` are by pipe, and are what the store says.
    """
    histories = [_since_outage(h if is_live else _until_dry(h)) for h in histories if h]
    is_cut_off = not all(histories)
    histories = [history for history in histories if history]
    known: dict[str, Profile | None] = {}
    for sample in (sample for history in histories for sample in history):
        known |= {pipe: f.profile or known.get(pipe) for pipe, f in sample.filters.items()}
    seen = observe([_window(history) for history in histories], specs, known)
    topology = Topology(specs)
    for pipe, limit in sorted((stops or {}).items(), key=lambda stop: STOPS.index(stop[1])):
        model = Model(seen, first_of(seen.filters, topology))
        return Diagnosis(model, Bound(0.0, limit, pipe), 0.0)
    if is_cut_off:
        return None
    found = [
        _diagnose_flow(seen, flow, topology, histories, is_live) for flow in _flows(seen, topology)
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
) -> Diagnosis | None:
    filters = {pipe: observed for pipe, observed in seen.filters.items() if pipe in flow}
    pressed = {
        pipe
        for pipe, observed in filters.items()
        if (observed.has_work and not (is_live and _keeps_up(observed, histories)))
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
        entered, error = _arrivals(model.sources, histories)
        return Diagnosis(model, Bound(entered, Limit.INPUT, None), entered, input_error=error)
    cause = _cause(model)
    if cause is None or (
        is_thin and cause.limit in (Limit.WORKERS, Limit.CPU, Limit.BROKER, Limit.LIMIT)
    ):
        return None
    is_growing = any(_is_growing(pipe, histories) for pipe in model.sources)
    return Diagnosis(model, cause, _throughput(model, cause), is_growing)


def _until_dry(history: Sequence[Sample]) -> Sequence[Sample]:
    """A finished run is judged before it ran out of work."""
    loaded = [i for i, s in enumerate(history) if any(f.backlog for f in s.filters.values())]
    active = [i for i, sample in enumerate(history) if not sample.is_idle]
    if loaded and active[-1] - loaded[-1] < WINDOW_SAMPLES:
        return history[: loaded[-1] + 1]
    return history[: active[-1] + 1] if active else history


def _since_outage(history: Sequence[Sample]) -> Sequence[Sample]:
    """What was measured across an outage of the broker describes only the outage."""
    for index in reversed(range(len(history))):
        if any(f.commits and f.commits.outages for f in history[index].filters.values()):
            return history[index + 1 :]
    return history


def _window(history: Sequence[Sample]) -> Sequence[Sample]:
    """The latest samples under one allocation."""
    window = list(history[-WINDOW_SAMPLES:])
    states = [_state(sample) for sample in window]
    start = max((i + 1 for i, state in enumerate(states) if state != states[-1]), default=0)
    # The first sample of a state may span the change to it.
    return window[start + 1 :] if start and len(window) - start > 1 else window[start:]


def _state(sample: Sample) -> object:
    return (
        [
            (f.workers, f.is_starting, f.share(Activity.PAUSED) > 0.5)
            for f in sample.filters.values()
            if not f.is_shared
        ],
        any(has_work(f) for f in sample.filters.values()),
    )


def _keeps_up(observed: Observed, histories: Sequence[Sequence[Sample]]) -> bool:
    """A filter that is often idle also has busy spells, in which a short queue builds."""
    pace = observed.busy_slots / observed.profile.service if observed.profile else observed.rate
    if observed.totals.backlog > SHORT_BACKLOG_SECONDS * pace or not observed.shares:
        return False
    if observed.share(*_HELD_UP) > 0.1:
        return False
    starved = seconds = 0.0
    for history in histories:
        parts = [s.filters.get(observed.spec.pipe) for s in history[-LONG_WINDOW_SAMPLES // 2 :]]
        for part in reversed(parts):
            if part is None or part.is_idle:
                break
            starved += part.time.get(Activity.STARVED, 0.0)
            seconds += sum(part.time.values())
    # Short batches keep a filter busy however few messages come.
    is_short_of_input = observed.spec.batch and observed.totals.backlog < observed.spec.batch
    return starved > 0.1 * seconds or bool(is_short_of_input)


def _arrivals(pipes: list[str], histories: Sequence[Sequence[Sample]]) -> tuple[float, float]:
    """Messages a second and the relative error, over as long as that rate has been steady."""
    now = max(history[-1].at for history in histories)
    count = seconds = 0.0
    for span in (3, 10, 30, LONG_WINDOW_SAMPLES):
        samples = [s for history in histories for s in history if s.at > now - span + 0.5]
        more = sum(s.filters[pipe].consumed for s in samples for pipe in pipes if pipe in s.filters)
        # An idle runner stores no samples, so the gaps between them count too.
        has_older = any(history[0].at <= now - span + 0.5 for history in histories)
        longer = span if has_older else now - min(s.at - s.seconds for s in samples)
        expected = more / longer * seconds
        if abs(count - expected) > 3 * math.sqrt(expected) + expected / 2:
            break
        count, seconds = more, longer
    return count / seconds, 1 / math.sqrt(max(count, 1))


def _is_refused(observed: Observed) -> bool:
    """Messages pile up while their calls are deferred, and not for want of workers."""
    totals = observed.totals
    is_piled_up = totals.backlog + totals.delayed > 2 * SHORT_BACKLOG_SECONDS * observed.rate
    if not is_piled_up or totals.deferred < 3 or observed.share(*_HELD_UP) > 0.1:
        return False
    if observed.share(Activity.STARVED) > 0.25:
        return observed.deferred > MOSTLY_DEFERRED
    return observed.deferred > NEARLY_ALL and not totals.scales


def _is_stuck(observed: Observed) -> bool:
    is_long = observed.totals.backlog > SHORT_BACKLOG_SECONDS * observed.rate
    return observed.queued == 1 and is_long and not (observed.spec.batch or observed.spec.source)


def _is_growing(pipe: str, histories: Sequence[Sequence[Sample]]) -> bool:
    """Messages arrive at half of the pace at which they leave, or more."""
    consumed, fall = 0, 0.0
    for history in histories:
        parts = [s.filters[pipe] for s in history[-WINDOW_SAMPLES:] if pipe in s.filters]
        counts = [on_hand(part) for part in parts]
        if len(parts) < 3:
            continue
        if counts[-1] is None:
            return counts[1] is not None
        consumed += sum(part.consumed for part in parts[2:])
        fall = max(fall, math.inf if counts[1] is None else counts[1] - counts[-1])
    return consumed > 0 and fall < consumed / 2


def _cause(model: Model) -> Bound | None:
    seen, bounds = model.observation, model.bounds(model.workers)
    for pipe, visits in model.visits.items():
        observed = model.filters[pipe]
        rate = observed.rate / visits
        is_tightest = not bounds or rate <= CLOSE * bounds[0].throughput
        if _is_refused(observed) and is_tightest:
            return Bound(rate, Limit.DEPENDENCY, pipe)
    if not bounds:
        return None
    if seen.cores_in_use < 0.8 * seen.usable_cores:
        bounds = [bound for bound in bounds if bound.limit is not Limit.CPU]
    near = [bound for bound in bounds if bound.throughput <= bounds[0].throughput * CLOSE]
    if waited_for := [bound for bound in near if bound.limit in _SEEN_WAITING]:
        return min(waited_for, key=lambda bound: _SEEN_WAITING.index(bound.limit))
    if unlifted := [bound for bound in near if bound.limit is not Limit.WORKERS]:
        return unlifted[0]
    if any(model.filters[pipe].waits_for_turn for pipe in model.visits) and model.shared_bound:
        return model.shared_bound
    # Estimates have errors, and a filter that is seen to keep up is not the constraint.
    for bound in bounds:
        doubt = 2 * math.hypot(model.error(bound), model.error(bounds[0]))
        if bound.pipe and bound.throughput <= bounds[0].throughput * (1 + doubt):
            observed = model.filters[bound.pipe]
            if observed.has_work and observed.share(Activity.BLOCKED) < 0.25:
                return bound
    return bounds[0]


def _throughput(model: Model, cause: Bound) -> float:
    """What was measured where the flow is narrowest. With few messages, the model's figure."""
    if cause.pipe is None:
        return cause.throughput
    observed = model.filters[cause.pipe]
    count, error = observed.totals.consumed, model.error(cause)
    if count < 20 or (0.05 < error < 1 / math.sqrt(count)) or observed.totals.is_shared:
        return cause.throughput
    # A short run's window takes in time after its input ran out.
    is_idle_by_cause = cause.limit is Limit.DEPENDENCY and observed.totals.deferred
    working = 1 - observed.share(Activity.STARVED) if observed.has_work else 1
    return observed.rate / model.visits[cause.pipe] / (1 if is_idle_by_cause else working)
