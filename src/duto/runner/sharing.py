"""Letting many sources share a few workers, and cost the runner nothing between their ticks."""

from collections.abc import Iterable, Mapping
from itertools import cycle, islice

from duto.model.plan import FilterSpec
from duto.runner.running_filter import RunningFilter

MOST_UNSHARED = 4
GROW_SECONDS = 0.25
"""A worker is added when sources have waited this long, and none has come free."""
IDLE_SECONDS = 30.0
CHECKED_AT_ONCE = 25
"""Of the sleeping sources, for ticks that no schedule or operator has announced."""


def sharing_pipes(specs: Iterable[FilterSpec]) -> set[str]:
    pipes = {
        spec.pipe
        for spec in specs
        if spec.source and spec.least_workers < spec.most_workers and spec.max_calls is None
    }
    return pipes if len(pipes) > MOST_UNSHARED else set()


class SharedWorkers:
    """A worker stays with the source that last used it, until another needs it."""

    def __init__(self, filters: Mapping[str, RunningFilter], budget: int) -> None:
        self.awake: dict[str, RunningFilter] = {}
        self._filters = filters
        self._budget = budget
        self._rotation = cycle(filters)
        self._used_at: dict[str, float] = {}
        self._granted_at = 0.0
        for pipe in islice(filters, 1):  # So that a file that cannot load is found at the start.
            self.wake(pipe)
            filters[pipe].resize(1)

    def wake(self, pipe: str) -> None:
        if filter := self._filters.get(pipe):
            self.awake[pipe] = filter
            filter.wake()

    def check_some(self) -> None:
        for pipe in islice(self._rotation, min(CHECKED_AT_ONCE, len(self._filters))):
            self.wake(pipe)

    def advance(self, now: float) -> None:
        holders = {pipe: f for pipe, f in self.awake.items() if f.target_workers}
        for pipe, filter in holders.items():
            if not filter.is_idle or not filter.pool.is_steady:
                self._used_at[pipe] = now
        free = [pipe for pipe, f in holders.items() if f.is_idle and f.pool.is_steady]
        free.sort(key=lambda pipe: self._used_at.get(pipe, 0.0))
        if not (waiting := [f for f in self.awake.values() if f.needs_worker]):
            self._granted_at = now
        for filter in waiting[: len(free)]:
            filter.pool.take_from(holders[free.pop()].pool)
            self._granted_at = now
        is_starting = any(filter.pool.is_growing for filter in holders.values())
        if is_starting:
            self._granted_at = now
        elif waiting and (not holders or now - self._granted_at > GROW_SECONDS):
            if len(holders) < self._budget:
                waiting[0].resize(1)
        elif free and len(holders) > 1 and now - self._used_at.get(free[0], 0.0) > IDLE_SECONDS:
            holders[free[0]].resize(0)
        for pipe in [pipe for pipe, filter in self.awake.items() if filter.can_sleep]:
            self.awake.pop(pipe).sleep()
