"""What a runner measures each second. Stores keep it as MessagePack; fields are only added."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import StrEnum

from msgspec import Struct

JOURNAL = "samples"
BACKLOG_LIMIT = 10_000
"""Counting stops here, and the backlog is taken to be endless."""
_BUCKETS_PER_DOUBLING = 8


class Activity(StrEnum):
    """What a worker's slot is doing."""

    BUSY = "busy"
    STARVED = "starved"
    BLOCKED = "blocked"
    RATE = "rate"
    KEY = "key"
    PAUSED = "paused"
    BROKER = "broker"
    FAILING = "failing"
    LIMIT = "limit"


class Profile(Struct, frozen=True):
    """What one message costs a filter, failed attempts included."""

    service: float
    """Seconds of a slot, less any wait for a core."""
    cpu: float
    outputs: dict[str, float]
    error: float = 0.0
    """The relative standard error of `service`."""


class Ceiling(Struct, frozen=True):
    """The point past which more workers gave a filter nothing."""

    workers: int
    rate: float


class FilterSample(Struct, omit_defaults=True):
    workers: int = 0
    is_starting: bool = False
    is_shared: bool = False
    time: dict[Activity, float] = {}
    """Seconds, summed over slots."""
    consumed: int = 0
    gave: int = 0
    outputs: dict[str, int] = {}
    """What it adds to the work of each pipe. A join's is its groups, not their parts."""
    service: float = 0.0
    """Seconds that the finished calls took."""
    longest_call: float = 0.0
    """The age of the oldest call still running."""
    took: dict[int, int] = {}
    """Calls, by `bucket` of their length."""
    claimed: int = 0
    waited: float = 0.0
    cpu: float = 0.0
    cpu_wait: float = 0.0
    """Seconds spent ready to run with no core free."""
    worker_bytes: int = 0
    backlog: int = 0
    in_flight: int = 0
    full_pipe: str | None = None
    error: str | None = None
    """Of its latest hold."""
    profile: Profile | None = None
    """Carried forward, so that it outlives the filter's last message."""
    ceiling: Ceiling | None = None

    def share(self, *activities: Activity) -> float:
        total = sum(self.time.values())
        return sum(self.time.get(a, 0.0) for a in activities) / total if total else 0.0


class Sample(Struct, kw_only=True):
    runner: str
    host: str
    at: float
    seconds: float
    budget: int
    cores: float
    idle_cpu: float
    """Core-seconds that nothing on the machine used."""
    runner_cpu: float
    spare_bytes: int
    """Memory that new workers may take."""
    filters: dict[str, FilterSample]
    """By pipe."""

    @property
    def is_idle(self) -> bool:
        return not any(f.consumed or f.backlog or f.in_flight for f in self.filters.values())


def bucket(seconds: float) -> int:
    return round(math.log2(max(seconds, 1e-7)) * _BUCKETS_PER_DOUBLING)


def _seconds(bucket: int) -> float:
    return float(2 ** (bucket / _BUCKETS_PER_DOUBLING))


def percentile(took: Mapping[int, int], fraction: float) -> float | None:
    remaining = fraction * sum(took.values())
    for index, count in sorted(took.items()):
        remaining -= count
        if remaining <= 0:
            return _seconds(index)
    return None


def variation(took: Mapping[int, int]) -> float:
    """The standard deviation over the mean."""
    if not (count := sum(took.values())):
        return 0.0
    mean = sum(_seconds(index) * n for index, n in took.items()) / count
    return math.sqrt(sum((_seconds(i) - mean) ** 2 * n for i, n in took.items()) / count) / mean


def total(samples: Iterable[FilterSample]) -> FilterSample:
    """Amounts added up, with the levels of the last sample."""
    summed = FilterSample()
    time: dict[Activity, float] = dict.fromkeys(Activity, 0.0)
    outputs: Counter[str] = Counter()
    took: Counter[int] = Counter()
    for sample in samples:
        for name in ("consumed", "gave", "service", "claimed", "waited", "cpu", "cpu_wait"):
            setattr(summed, name, getattr(summed, name) + getattr(sample, name))
        for name in ("workers", "longest_call", "backlog", "in_flight", "profile", "ceiling"):
            setattr(summed, name, getattr(sample, name))
        summed.full_pipe = sample.full_pipe or summed.full_pipe
        summed.error = sample.error or summed.error
        for activity, seconds in sample.time.items():
            time[activity] += seconds
        outputs.update(sample.outputs)
        took.update(sample.took)
    summed.time, summed.outputs, summed.took = time, dict(outputs), dict(took)
    return summed
