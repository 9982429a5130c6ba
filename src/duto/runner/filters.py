"""All the filters of one runner, and which of them its loop attends to."""

import math
from collections import Counter
from collections.abc import Collection
from functools import partial

from duto.model.plan import FilterSpec, RunOptions
from duto.runner.folders import FolderListener
from duto.runner.registration import Fleet
from duto.runner.running_filter import RunningFilter, Surroundings
from duto.runner.scaling import default_budget
from duto.runner.sharing import SharedWorkers, sharing_pipes
from duto.runner.ticks import TickTimer


class Filters:
    def __init__(self, specs: list[FilterSpec], around: Surroundings, options: RunOptions) -> None:
        around = around._replace(on_tick_end=lambda pipe: self.timer.look_again(pipe))
        self.all = {spec.pipe: RunningFilter(spec, around) for spec in specs}
        shared = sharing_pipes(specs)
        self.own = {pipe: filter for pipe, filter in self.all.items() if pipe not in shared}
        """Those with workers of their own, which are measured and scaled."""
        self._around = around
        self._is_drain = options.drain
        for filter in self.own.values():
            spec = filter.spec
            most = 1 if spec.source or spec.seals else spec.most_workers
            filter.resize(max(spec.least_workers, min(options.first_workers, most)))
            filter.wake()
        sharing = {pipe: filter for pipe, filter in self.all.items() if pipe in shared}
        self._shared = SharedWorkers(sharing, options.workers or default_budget())
        self._idle_workers = dict.fromkeys(self.all, 0)
        self._listeners: list[FolderListener] = []
        self._fleet: Fleet | None = None
        self._is_open = False
        self.timer = self._new_timer([])

    @property
    def awake(self) -> Collection[RunningFilter]:
        """The rest have no message and no worker."""
        if not self._shared.awake:
            return self.own.values()
        return [*self.own.values(), *self._shared.awake.values()]

    def workers(self) -> dict[str, int]:
        return self._idle_workers | {f.spec.pipe: len(f.pool.active) for f in self.awake}

    def open(self) -> None:
        self._is_open = True
        self.timer = self._new_timer([pipe for pipe, f in self.all.items() if f.spec.source])
        self.timer.set_paused(self._fleet.controls.paused if self._fleet else set())
        for pipe, filter in self.all.items():
            filter.open()
            # A source that first loads hours from now must not end the run by failing to.
            filter.pool.has_started |= not self._is_drain
            if watch := filter.spec.source and filter.spec.source.watch:
                self.timer.request_scan(pipe)
                if not self._is_drain:
                    scan = partial(self._around.loop.post, partial(self._scan, pipe))
                    self._listeners.append(FolderListener(watch, scan))
        self._shared.check_some()

    def close(self) -> None:
        self._is_open = False
        for filter in self.all.values():
            filter.close()
        while self._listeners:
            self._listeners.pop().close()

    def wake(self, pipe: str) -> None:
        if pipe in self.own:
            self.own[pipe].wake()
        else:
            self._shared.wake(pipe)

    def seconds_to_wake(self, now: float, since: float) -> float:
        soonest = min((at for f in self.awake if (at := f.wake_at) > since), default=math.inf)
        return min(soonest - now, self.timer.seconds_to_wake if self._is_open else math.inf)

    def dispatch(self, now: float) -> None:
        for filter in self.awake:
            filter.dispatch(now)
        if self._is_open:
            self.timer.advance()
            if self._shared.awake:
                self._shared.advance(now)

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
        for pipe in controls.holds.keys() & self.all.keys() - self.own.keys():
            self.wake(pipe)
        name = self._around.plan.name
        if before is None or fleet.read_by is not before.read_by:
            elsewhere = {pipe for pipe, pipeline in fleet.read_by.items() if pipeline != name}
            for filter in self.all.values():
                filter.follow_jobs_into(elsewhere)
        runners = Counter(p for runner in fleet.runners for p in self.own if p in runner.workers)
        for filter in self.awake:
            # A source runs in one runner at a time, which then has all the room.
            filter.share_among(1 if filter.spec.source else runners[filter.spec.pipe])
            filter.follow_hold(controls.holds.get(filter.spec.pipe))
            filter.failures.report_if_due()
        if self._is_open:
            self._shared.check_some()

    def _scan(self, pipe: str) -> None:
        if self._is_open:
            self.timer.request_scan(pipe)

    def _new_timer(self, pipes: list[str]) -> TickTimer:
        around = self._around
        now = around.committers[around.plan.url].broker_time
        return TickTimer(pipes, around.home, now, self.wake, is_drain=self._is_drain)
