"""What a runner measures each second. Stores keep it as MessagePack; fields are only added."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from operator import add, sub
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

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
    RESTARTING = "restarting"
    """Its worker died or was spent, and the next is loading."""


class Profile(Struct, frozen=True):
    """What one message costs a filter, failed attempts included."""

    service: float
    """Seconds of a slot, less any wait for a core."""
    cpu: float
    outputs: dict[str, float]
    error: float = 0.0
    """The relative standard error of `service`."""
    restart: float = 0.0
    """Seconds of a slot that are lost to replacing workers."""
    cost: float = 1.0
    """What it counts against a rate."""
    failed: float = 0.0
    """The share of calls, as is `deferred`."""
    deferred: float = 0.0


class Ceiling(Struct, frozen=True):
    """The point past which more workers gave a filter nothing."""

    workers: int
    rate: float


class Commits(Struct, frozen=True, array_like=True):
    """A runner's rounds with the broker that has a filter's pipe."""

    count: int = 0
    seconds: float = 0.0
    size: int = 0
    """Bytes of messages, both ways."""
    outages: int = 0

    def plus(self, other: "Commits") -> "Commits":
        return Commits(*map(add, astuple(self), astuple(other)))

    def since(self, earlier: "Commits") -> "Commits":
        return Commits(*map(sub, astuple(self), astuple(earlier)))


class FilterSample(Struct, omit_defaults=True):
    workers: int = 0
    is_starting: bool = False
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
    """Of its hold, or else of its latest failure."""
    profile: Profile | None = None
    """Carried forward, so that it outlives the filter's last message."""
    ceiling: Ceiling | None = None
    is_shared: bool = False
    """It takes turns on workers that other filters use too."""
    failed: int = 0
    """Messages whose attempt failed. Those that died of it are also `dead`, and `consumed`."""
    dead: int = 0
    deferred: int = 0
    """Messages that a call put back uncharged."""
    delayed: int = 0
    cost: float = 0.0
    """What its finished calls counted against its rate."""
    batches: tuple[float, float, float] | None = None
    """Sums over its calls: of size, of size squared, and of size times length."""
    load_seconds: float = 0.0
    """How long its latest worker took to start."""
    commits: Commits | None = None
    runners: int = 1
    """That serve it."""
    is_failing: bool = False
    """Nearly all of its latest calls failed, however long ago those were."""
    scales: bool = False
    """More workers were seen to finish more messages, although it defers many calls."""

    @property
    def finished(self) -> int:
        return self.consumed - self.dead

    @property
    def is_idle(self) -> bool:
        has_calls = self.consumed or self.failed or self.deferred
        return not (
            has_calls or self.backlog or self.in_flight or (self.delayed and self.is_failing)
        )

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
    """By pipe. A filter that is idle and has no worker may be left out."""
    pid: int = 0
    skew: float | None = None
    """How far the store's clock, which `at` follows, is ahead of the host's."""

    @property
    def is_idle(self) -> bool:
        return all(f.is_idle for f in self.filters.values())


def bucket(seconds: float) -> int:
    return round(math.log2(max(seconds, 1e-7)) * _BUCKETS_PER_DOUBLING)


def length_of(bucket: int) -> float:
    return float(2 ** (bucket / _BUCKETS_PER_DOUBLING))


def percentile(took: Mapping[int, int], fraction: float) -> float | None:
    remaining = fraction * sum(took.values())
    for index, count in sorted(took.items()):
        remaining -= count
        if remaining <= 0:
            return length_of(index)
    return None


_AMOUNTS = (
    *("consumed", "gave", "service", "claimed", "waited", "cpu", "cpu_wait"),
    *("failed", "dead", "deferred", "cost"),
)


def total(samples: Sequence[FilterSample]) -> FilterSample:
    """Amounts added up, with the levels of the last sample."""
    *earlier, last = samples
    summed = replace(last, time={**last.time}, outputs={**last.outputs}, took={**last.took})
    for sample in reversed(earlier):
        for name in _AMOUNTS:
            setattr(summed, name, getattr(summed, name) + getattr(sample, name))
        summed.full_pipe = summed.full_pipe or sample.full_pipe
        summed.error = summed.error or sample.error
        _add(summed.time, sample.time)
        _add(summed.outputs, sample.outputs)
        _add(summed.took, sample.took)
        if sample.commits:
            summed.commits = sample.commits.plus(summed.commits or Commits())
    return summed


def _add(sums: dict[Any, Any], more: Mapping[Any, float]) -> None:
    for key, amount in more.items():
        sums[key] = sums.get(key, 0) + amount
