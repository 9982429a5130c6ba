"""Each filter's figures over the latest minutes of work, for charts."""

from collections import Counter, defaultdict

import msgspec
from msgspec import Struct

from duto.brokers.interface import Queue, Store
from duto.constraint.samples import BACKLOG_LIMIT, JOURNAL, FilterSample, Sample, percentile
from duto.errors import UsageError

STEP_SECONDS = 3
STEPS = 100

_decode = msgspec.msgpack.Decoder(Sample).decode


class Point(Struct, array_like=True):
    rate: float
    depth: int
    wait: float | None
    p95: float | None


class Series(Struct):
    times: list[float]
    pipes: dict[str, list[Point | None]]
    """A point for each time, or `None` where no runner was at work."""
    depth_limit: int = BACKLOG_LIMIT


class Timeline:
    """Each reading decodes only the samples that are new since the last."""

    def __init__(self) -> None:
        self._newest: bytes | None = None
        self._samples: dict[int, list[Sample]] = {}
        self._points: dict[int, dict[str, Point]] = {}

    def read(self, broker: Queue) -> Series:
        if not isinstance(broker, Store):
            raise UsageError(f"{broker.title} keeps no measurements, so there is nothing to chart.")
        for step, samples in self._new_samples(broker).items():
            self._samples.setdefault(step, []).extend(samples)
            self._points[step] = _points(self._samples[step])
        last = max(self._points, default=0)
        for step in [step for step in self._points if step <= last - STEPS]:
            del self._samples[step], self._points[step]
        steps = range(min(self._points, default=1), last + 1)
        pipes = {pipe for points in self._points.values() for pipe in points}
        return Series(
            [step * STEP_SECONDS for step in steps],
            {pipe: [self._points.get(step, {}).get(pipe) for step in steps] for pipe in pipes},
        )

    def _new_samples(self, store: Store) -> dict[int, list[Sample]]:
        found: dict[int, list[Sample]] = defaultdict(list)
        newest, last = None, 0
        for entry in store.journal(JOURNAL):
            newest = newest or entry
            if entry == self._newest:
                break
            sample = _decode(entry)
            step = int(sample.at // STEP_SECONDS)
            if step <= (last := max(last, step)) - STEPS:
                break
            found[step].append(sample)
        self._newest = newest
        return found


def _points(samples: list[Sample]) -> dict[str, Point]:
    seconds: dict[str, float] = defaultdict(float)
    by_pipe: dict[str, list[tuple[str, FilterSample]]] = defaultdict(list)
    for sample in samples:
        seconds[sample.runner] += sample.seconds
        for pipe, part in sample.filters.items():
            by_pipe[pipe].append((sample.runner, part))
    points = {}
    for pipe, parts in by_pipe.items():
        took: Counter[int] = Counter()
        for _, part in parts:
            took.update(part.took)
        claimed = sum(part.claimed for _, part in parts)
        points[pipe] = Point(
            rate=round(sum(part.consumed / seconds[runner] for runner, part in parts), 3),
            depth=min(max(part.backlog for _, part in parts), BACKLOG_LIMIT),
            wait=round(sum(part.waited for _, part in parts) / claimed, 4) if claimed else None,
            p95=(p95 := percentile(took, 0.95)) and round(p95, 7),
        )
    return points
