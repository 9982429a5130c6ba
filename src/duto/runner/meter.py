"""Gathering one filter's measurements between samples."""

from collections import Counter

from duto.constraint.samples import Activity, FilterSample, bucket
from duto.model.plan import FilterSpec
from duto.model.records import Depth
from duto.system.resources import Usage
from duto.worker.protocol import Outcome

TIMINGS_PER_CHUNK = 16


class Meter:
    def __init__(self, spec: FilterSpec) -> None:
        self._spec = spec
        self._ready_before = 0
        self._reset()

    def _reset(self) -> None:
        self.sample = FilterSample()
        self.time = dict.fromkeys(Activity, 0.0)
        self.outputs: Counter[str] = Counter()
        self._took: Counter[int] = Counter()

    def time_calls(self, outcomes: list[Outcome]) -> float:
        """Record how long calls took, and give the seconds for which they held their slot."""
        took = [outcome.took for outcome in outcomes]
        if self._spec.batch is not None:
            took = took[:1]  # One call served them all.
        stride = len(took) // TIMINGS_PER_CHUNK + 1
        for seconds in took[::stride]:
            self._took[bucket(seconds)] += stride
        self.sample.service += (held := sum(took))
        return held

    def move_to_broker(self, seconds: float) -> None:
        """Time that looked busy, but went on carrying a chunk to its worker and back."""
        self.time[Activity.BUSY] -= seconds
        self.time[Activity.BROKER] += seconds

    def take(self, depth: Depth, usage: Usage) -> FilterSample:
        sample, time = self.sample, self.time
        # Only the pipe's depth can tell why claims came up short.
        if depth.ready and self._spec.rate is not None:
            time[Activity.RATE] += time.pop(Activity.STARVED) + time.pop(Activity.BROKER)
        elif depth.held and not depth.ready:
            time[Activity.KEY] += time.pop(Activity.STARVED)
        elif depth.ready and self._ready_before > sample.claimed and self._spec.batch is None:
            # The pipe never ran dry, so the broker gave less than it had.
            time[Activity.BROKER] += time.pop(Activity.STARVED)
        self._ready_before = depth.ready
        sample.time = {activity: seconds for activity, seconds in time.items() if seconds > 0}
        sample.outputs, sample.took = dict(self.outputs), dict(self._took)
        sample.cpu, sample.cpu_wait, sample.worker_bytes = usage
        sample.backlog = depth.ready or min(depth.held, 1)
        sample.in_flight = depth.in_flight
        self._reset()
        return sample
