"""Granting workers to the filters that have none while idle, and to those that share them."""

from collections.abc import Collection, Iterable

from duto.model.plan import FilterSpec
from duto.runner.process import WorkerProcess
from duto.runner.running_filter import RunningFilter

MOST_UNSHARED_SOURCES = 4
GROW_SECONDS = 0.25
"""A worker is added when a filter has waited this long, and none has come free."""
TURN_SECONDS = 0.2
"""For how long a filter keeps a shared worker that others wait for. No call is cut short."""
IDLE_SECONDS = 8.0
IDLE_PER_LOAD_SECOND = 10
"""A worker that was slow to load is kept for longer."""


def sharing_pipes(specs: Iterable[FilterSpec], budget: int) -> set[str]:
    automatic = [
        spec
        for spec in specs
        if spec.least_workers <= 1
        and spec.least_workers < spec.most_workers
        and not (spec.env or spec.max_calls)
    ]
    sources = {spec.pipe for spec in automatic if spec.source}
    shared = sources if len(sources) > MOST_UNSHARED_SOURCES else set()
    others = {spec.pipe for spec in automatic} - shared
    return shared | others if len(others) > budget else shared


def grant_on_demand(filter: RunningFilter, now: float) -> None:
    """For one with `workers=(0, n)`, whose workers are its own."""
    if filter.is_in_use(now):
        filter.pool.resize(filter.target_workers)
    elif _has_idled(filter, now):
        filter.release_workers()


def _has_idled(filter: RunningFilter, now: float) -> bool:
    patience = IDLE_SECONDS + IDLE_PER_LOAD_SECOND * filter.pool.load_seconds
    return now - filter.used_at > patience


class SharedWorkers:
    """A worker stays with the filter that last used it, until another needs it.

    Each filter that has work gets one before any gets a second.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._waiting_since: dict[RunningFilter, float] = {}
        """The filters that have work and no worker, in their order of arrival."""
        self._granted_at = 0.0

    def advance(self, filters: Collection[RunningFilter], now: float) -> None:
        holders = [filter for filter in filters if not filter.pool.is_empty or filter.pool.target]
        in_use = {filter for filter in filters if filter.is_in_use(now)}
        waiting = {f: since for f, since in self._waiting_since.items() if f in in_use}
        waiting |= {f: waiting.get(f, now) for f in filters if f in in_use}
        self._waiting_since = waiting = {f: at for f, at in waiting.items() if not f.pool.target}
        free = [
            (filter, worker)
            for filter in holders
            for worker in filter.pool.idle
            if worker.is_leaving or filter not in in_use
        ]
        wishing = [f for f in holders if f in in_use and 0 < f.pool.target < f.target_workers]
        for filter in [*waiting, *wishing][: len(free)]:
            self._move(free, filter, now)
        room = self._budget - sum(max(f.pool.target, f.pool.size) for f in holders)
        if any(filter.pool.is_growing for filter in holders) or not waiting:
            self._granted_at = now
        if room > 0 and waiting and (not holders or now - self._granted_at > GROW_SECONDS):
            next(iter(waiting)).pool.resize(1)
        elif room > 0 and wishing and not waiting:
            wishing[0].pool.resize(min(wishing[0].pool.target + 1, wishing[0].target_workers))
        for filter in holders:
            filter.pool.resize(min(filter.pool.target, filter.target_workers))
            for worker in filter.pool.serving:
                has_had_turn = now - worker.ready_at > TURN_SECONDS
                worker.is_leaving = bool(waiting) and room <= 0 and has_had_turn
        if len(holders) > 1 and (idle := [f for f in holders if f.pool.target]):
            oldest = min(idle, key=lambda filter: filter.used_at)
            if len(idle) > 1 and _has_idled(oldest, now):
                oldest.release_workers()

    def _move(
        self, free: list[tuple[RunningFilter, WorkerProcess]], taker: RunningFilter, now: float
    ) -> None:
        """One that has the filter loaded already, if any has."""
        name = taker.spec.name
        giver, worker = max(free, key=lambda pair: (name in pair[1].loaded, -pair[0].used_at))
        free.remove((giver, worker))
        if giver is not taker:
            giver.give_worker(worker, taker)
        self._waiting_since.pop(taker, None)
        self._granted_at = now
