"""Gathering one filter's measurements between samples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from duto.constraint.samples import Activity, FilterSample, bucket
from duto.model.plan import FilterSpec
from duto.model.records import Depth
from duto.model.text import one_line
from duto.system.resources import Usage

TIMINGS_PER_CHUNK = 16


class Slots(NamedTuple):
    """What a filter's workers are doing, with a slot for each call that they can make at once."""

    busy: int = 0
    idle: int = 0
    idle_because: Activity = Activity.STARVED
    full_pipe: str | None = None


class Meter:
    def __init__(self, spec: FilterSpec) -> None:
        self._spec = spec
        self._ready_before = 0
        self._error: str | None = None
        self._reset()

    def _reset(self) -> None:
        self._sample = FilterSample()
        self._time = dict.fromkeys(Activity, 0.0)
        self._outputs: Counter[str] = Counter()
        self._took: Counter[int] = Counter()

    def count_claimed(self, count: int, waited: float) -> None:
        self._sample.claimed += count
        self._sample.waited += max(0.0, waited)

    def count_consumed(self, count: int, gave: int, sent: Mapping[str, int]) -> None:
        self._sample.consumed += count
        self._sample.gave += gave
        self._outputs.update(sent)

    def count_failed(self, error: str) -> None:
        self._sample.failed += 1
        self._error = error

    def count_dead(self) -> None:
        self._sample.consumed += 1
        self._sample.dead += 1

    def count_deferred(self) -> None:
        self._sample.deferred += 1

    def count_cost(self, cost: float) -> None:
        self._sample.cost += cost

    def pass_time(self, seconds: float, slots: Slots, restarting: int = 0) -> None:
        """`restarting` counts workers."""
        if restarting:
            self._time[Activity.RESTARTING] += restarting * self._spec.concurrency * seconds
        self._time[Activity.BUSY] += slots.busy * seconds
        self._time[slots.idle_because] += slots.idle * seconds
        if slots.idle_because is Activity.BLOCKED:
            self._sample.full_pipe = slots.full_pipe

    def time_calls(self, took: Sequence[float]) -> float:
        """Record how long calls took, and give the seconds for which they held their slot."""
        if self._spec.batch is not None:
            size, took = len(took), took[:1]  # One call served them all.
            sizes, squares, products = self._sample.batches or (0, 0, 0)
            self._sample.batches = sizes + size, squares + size**2, products + size * took[0]
        stride = len(took) // TIMINGS_PER_CHUNK + 1
        for seconds in took[::stride]:
            self._took[bucket(seconds)] += stride
        self._sample.service += (held := sum(took))
        return held

    def move_to_broker(self, seconds: float) -> None:
        """Time that looked busy, but went on carrying a chunk to its worker and back."""
        self._time[Activity.BUSY] -= seconds
        self._time[Activity.BROKER] += seconds

    def take(self, depth: Depth, usage: Usage) -> FilterSample:
        sample, time = self._sample, self._time
        # Only the pipe's depth can tell why claims came up short.
        spec = self._spec
        if depth.ready and self._ready_before and spec.is_limited and not spec.source:
            is_at_limit = spec.limit and (not spec.rate or depth.in_flight >= spec.limit)
            cause = Activity.LIMIT if is_at_limit else Activity.RATE if spec.rate else Activity.KEY
            # While every claim is met in full, the wait for it is the broker's.
            if time[Activity.STARVED] > time[Activity.BROKER] / 10:
                time[cause] += time.pop(Activity.STARVED) + time.pop(Activity.BROKER)
        elif depth.held and not depth.ready:
            time[Activity.KEY] += time.pop(Activity.STARVED)
        elif depth.ready and self._ready_before > sample.claimed and self._spec.batch is None:
            # The pipe never ran dry, so the broker gave less than it had.
            time[Activity.BROKER] += time.pop(Activity.STARVED)
        self._ready_before = depth.ready
        sample.time = {activity: seconds for activity, seconds in time.items() if seconds > 0}
        sample.outputs, sample.took = dict(self._outputs), dict(self._took)
        sample.cpu, sample.cpu_wait, sample.worker_bytes = usage
        sample.backlog = depth.ready or min(depth.held, 1)
        sample.in_flight, sample.delayed = depth.in_flight, depth.delayed
        if sample.finished and not sample.failed:
            self._error = None
        sample.error = self._error and one_line(self._error)
        self._reset()
        return sample
