"""Naming the constraint of a run, live or finished."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from duto.constraint.model import Bound, Limit, Model, first_of
from duto.constraint.observation import has_work, observe
from duto.constraint.samples import Activity, Sample
from duto.model.plan import MAX_WORKERS, FilterSpec
from duto.model.topology import Topology

WINDOW_SAMPLES = 6
LEAST_MESSAGES = 5
CLOSE = 1.15
"""A limit that workers cannot lift is the cause once it is this near to theirs."""


@dataclass
class Diagnosis:
    model: Model
    cause: Bound
    throughput: float

    def recommend(self, budget: int | None = None) -> dict[str, int]:
        """The best workers by pipe, whatever the code has fixed."""
        model = self.model
        budget = budget or max(model.observation.budget, sum(model.workers.values()))
        least = {
            pipe: model.observation.runners if pipe in model.profiles else workers
            for pipe, workers in model.workers.items()
        }
        least = {pipe: min(count, max(model.workers[pipe], 1)) for pipe, count in least.items()}
        best = model.allocate(budget, least, dict.fromkeys(least, MAX_WORKERS))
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

    def predict(self, workers: Mapping[str, int]) -> float:
        capacity = self.model.throughput(workers)
        return min(capacity, self.throughput) if self.cause.limit is Limit.INPUT else capacity


def diagnose(
    histories: Sequence[Sequence[Sample]], specs: Sequence[FilterSpec], *, is_live: bool
) -> Diagnosis | None:
    """`None` when too little was measured. Each history is one runner's, oldest first."""
    windows = [_window(history, is_live=is_live) for history in histories if history]
    is_thin = all(
        sum(s.filters[pipe].consumed for h in histories for s in h if pipe in s.filters)
        < LEAST_MESSAGES
        for pipe in (spec.pipe for spec in specs)
    )
    if not windows:
        return None
    seen = observe(windows, specs)
    topology = Topology(specs)
    pressed = {pipe for pipe, observed in seen.filters.items() if observed.has_work}
    active = {pipe for pipe, observed in seen.filters.items() if observed.profile} | pressed
    entries = first_of(active, topology)
    feeding = [e for e in entries if pressed & (topology.downstream(e) | {e})]
    model = Model(seen, feeding or entries)
    if pressed - set(model.visits):
        model = Model(seen, first_of(pressed, topology))
    bounds = model.bounds(model.workers)
    if not bounds:
        return None
    if not pressed:
        if is_thin:
            return None
        entered = max(seen.filters[pipe].rate / visits for pipe, visits in model.visits.items())
        return Diagnosis(model, Bound(entered, Limit.INPUT, None), entered)
    cause = _cause(model, bounds)
    if is_thin and cause.limit in (Limit.WORKERS, Limit.CPU, Limit.BROKER, Limit.LIMIT):
        return None
    return Diagnosis(model, cause, _throughput(model, cause))


def _window(history: Sequence[Sample], *, is_live: bool) -> Sequence[Sample]:
    """The latest samples under one allocation. A finished run is judged before it ran dry."""
    if not is_live:
        loaded = [i for i, s in enumerate(history) if any(f.backlog for f in s.filters.values())]
        active = [i for i, sample in enumerate(history) if not sample.is_idle]
        if loaded and active[-1] - loaded[-1] < WINDOW_SAMPLES:
            history = history[: loaded[-1] + 1]
        elif active:
            history = history[: active[-1] + 1]
    window = list(history[-WINDOW_SAMPLES:])
    states = [_state(sample) for sample in window]
    start = max((i + 1 for i, state in enumerate(states) if state != states[-1]), default=0)
    # The first sample of a state may span the change to it.
    return window[start + 1 :] if start and len(window) - start > 1 else window[start:]


def _state(sample: Sample) -> object:
    return (
        [
            (f.workers, f.is_starting, f.share(Activity.PAUSED, Activity.FAILING) > 0.5)
            for f in sample.filters.values()
        ],
        any(has_work(f) for f in sample.filters.values()),
    )


def _cause(model: Model, bounds: list[Bound]) -> Bound:
    seen = model.observation
    is_cpu_full = seen.cores_in_use > 0.8 * seen.usable_cores
    near = [bound for bound in bounds if bound.throughput <= bounds[0].throughput * CLOSE]
    order = [
        Limit.PAUSED,
        Limit.FAILING,
        Limit.OUTPUT,
        Limit.KEY,
        Limit.RATE,
        Limit.BROKER,
        Limit.CPU,
        Limit.LIMIT,
        Limit.DEPENDENCY,
    ]
    for limit in order:
        for bound in near:
            if bound.limit is limit and (limit is not Limit.CPU or is_cpu_full):
                return bound
    return bounds[0]


def _throughput(model: Model, cause: Bound) -> float:
    """What was measured where the flow is narrowest. With few messages, the model's figure."""
    if cause.pipe is None or model.filters[cause.pipe].totals.consumed < 20:
        return cause.throughput
    observed = model.filters[cause.pipe]
    # A short run's window takes in time after its input ran out.
    working = 1 - observed.share(Activity.STARVED) if observed.has_work else 1
    return observed.rate / model.visits[cause.pipe] / working
