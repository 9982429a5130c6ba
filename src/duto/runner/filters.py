"""All the filters of one runner, and which of them its loop attends to."""

import math
from collections import Counter
from collections.abc import Collection
from functools import partial
from itertools import cycle, islice

from duto.model.plan import FilterSpec, RunOptions
from duto.runner.folders import FolderListener
from duto.runner.registration import Fleet
from duto.runner.running_filter import RunningFilter, Surroundings
from duto.runner.sharing import SharedWorkers, grant_on_demand, sharing_pipes
from duto.runner.ticks import TickTimer

CHECKED_AT_ONCE = 25
"""Of the sleeping sources, for ticks that no schedule or operator has announced."""


class Filters:
    def __init__(
        self, specs: list[FilterSpec], around: Surroundings, options: RunOptions, budget: int
    ) -> None:
        around = around._replace(on_tick_end=lambda pipe: self.timer.look_again(pipe))
        self.all = {spec.pipe: RunningFilter(spec, around) for spec in specs}
        shared = sharing_pipes(specs, budget)
        sleepers = [spec.pipe for spec in specs if spec.source and spec.pipe in shared]
        self.measured = {p: f for p, f in self.all.items() if not (f.spec.source and p in shared)}
        """All but the sources that share workers. Those sleep between their ticks."""
        self._awake = dict(self.measured)
        self._sleepers = sleepers
        self._rotation = cycle(sleepers)
        self._shared_workers = SharedWorkers(budget) if shared else None
        self._on_demand: list[RunningFilter] = []
        self._around = around
        self._is_drain = options.drain
        self._idle_workers = dict.fromkeys(self.all, 0)
        self._listeners: list[FolderListener] = []
        self._fleet: Fleet | None = None
        self._is_open = False
        self.timer = self._new_timer([])
        for pipe, filter in self.all.items():
            spec = filter.spec
            if pipe in shared or not spec.least_workers:
                filter.wait_for_demand(is_shared=pipe in shared)
                self._on_demand += [] if pipe in shared else [filter]
            most = 1 if spec.source or spec.seals else spec.most_workers
            filter.resize(max(spec.least_workers, min(options.first_workers, most)))
        # One is loaded at once, so that a file that no worker can import is found at the start.
        for pipe in [spec.pipe for spec in specs if spec.pipe in shared and spec.least_workers][:1]:
            self._awake[pipe] = self.all[pipe]
            self.all[pipe].pool.resize(1)
        for filter in self.awake:
            filter.wake()

    @property
    def awake(self) -> Collection[RunningFilter]:
        return list(self._awake.values())

    def workers(self) -> dict[str, int]:
        return self._idle_workers | {f.spec.pipe: len(f.pool.active) for f in self.awake}

    def open(self) -> None:
        self._is_open = True
        self.timer = self._new_timer([pipe for pipe, f in self.all.items() if f.spec.source])
        self.timer.set_paused(self._fleet.controls.paused if self._fleet else set())
        for pipe, filter in self.all.items():
            filter.open()
            # A filter that first loads hours from now must not end the run by failing to.
            filter.pool.has_started |= not self._is_drain
            if watch := filter.spec.source and filter.spec.source.watch:
                self.timer.request_scan(pipe)
                if not self._is_drain:
                    scan = partial(self._around.loop.post, partial(self._scan, pipe))
                    self._listeners.append(FolderListener(watch, scan))
        self._check_sleepers()

    def close(self) -> None:
        self._is_open = False
        for filter in self.all.values():
            filter.close()
        while self._listeners:
            self._listeners.pop().close()

    def wake(self, pipe: str) -> None:
        if filter := self.all.get(pipe):
            self._awake[pipe] = filter
            filter.wake()

    def seconds_to_wake(self, now: float, since: float) -> float:
        soonest = min((at for f in self.awake if (at := f.wake_at) > since), default=math.inf)
        return min(soonest - now, self.timer.seconds_to_wake if self._is_open else math.inf)

    def dispatch(self, now: float) -> None:
        for filter in self.awake:
            filter.dispatch(now)
        if self._is_open:
            self.timer.advance()
            for filter in self._on_demand:
                grant_on_demand(filter, now)
            if self._shared_workers:
                self._shared_workers.advance([f for f in self.awake if f.is_shared], now)
            for filter in self.awake if self._sleepers else ():
                if filter.spec.pipe not in self.measured and filter.can_sleep:
                    self._awake.pop(filter.spec.pipe).sleep()

    def follow(self, fleet: Fleet) -> None:
        """It touches a sleeping source only if something about that has changed."""
        before, self._fleet, controls = self._fleet, fleet, fleet.controls
        paused_before = before.controls.paused if before else set()
        for pipe in (controls.paused ^ paused_before) & self.all.keys():
            self.all[pipe].set_paused(pipe in controls.paused)
            self.wake(pipe)
        self.timer.set_paused(controls.paused)
        for pipe, _ in controls.prompts.items() - (
            before.controls.prompts.items() if before else ()
        ):
            self.wake(pipe)
        for pipe in {*controls.holds, *controls.profiles} - self._awake.keys():
            self.wake(pipe)
        name = self._around.plan.name
        if before is None or fleet.read_by is not before.read_by:
            elsewhere = {pipe for pipe, pipeline in fleet.read_by.items() if pipeline != name}
            for filter in self.all.values():
                filter.follow_jobs_into(elsewhere)
        runners = Counter(
            p for runner in fleet.runners for p in self.measured if p in runner.workers
        )
        for filter in self.awake:
            # A source runs in one runner at a time, which then has all the room.
            filter.share_among(1 if filter.spec.source else runners[filter.spec.pipe])
            filter.follow_hold(controls.holds.get(filter.spec.pipe))
            filter.follow_profiles(controls.profiles.get(filter.spec.pipe, {}))
            filter.failures.report_if_due()
        if self._is_open:
            self._check_sleepers()

    def _check_sleepers(self) -> None:
        for pipe in islice(self._rotation, min(CHECKED_AT_ONCE, len(self._sleepers))):
            self.wake(pipe)

    def _scan(self, pipe: str) -> None:
        if self._is_open:
            self.timer.request_scan(pipe)

    def _new_timer(self, pipes: list[str]) -> TickTimer:
        around = self._around
        now = around.committers[around.plan.url].broker_time
        return TickTimer(pipes, around.home, now, self.wake, is_drain=self._is_drain)
