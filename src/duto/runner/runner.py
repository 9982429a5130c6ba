"""A run from start to end: one loop that ties brokers, schedulers and workers together."""

import logging
import math
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import msgspec

from duto.brokers.interface import Store
from duto.constraint.samples import BACKLOG_LIMIT, Sample
from duto.control.catalog import RunnerNote
from duto.control.upgrading import Obstacle, upgrade
from duto.loading import import_path
from duto.model.plan import FilterSpec, Plan, RunOptions
from duto.model.records import Depth
from duto.model.text import counted
from duto.model.topology import Topology
from duto.runner.backpressure import BackPressure
from duto.runner.blob_sweeper import BlobSweeper
from duto.runner.committer import Committer
from duto.runner.drain import Drain
from duto.runner.event_loop import EventLoop
from duto.runner.meter import Meter
from duto.runner.preflight import check_brokers, check_options
from duto.runner.recorder import OutcomeRecorder
from duto.runner.registration import Fleet, look_around, register
from duto.runner.scaling import Scaling
from duto.runner.scheduler import FilterScheduler
from duto.system import clock
from duto.worker.protocol import Assignment

log = logging.getLogger("duto")

SUPERVISE_SECONDS = 0.025
IDLE_SECONDS = 0.25
SURVEY_SECONDS = 0.5
DRAIN_SURVEY_SECONDS = 0.05
UPGRADE_RETRY_SECONDS = 0.5
HAND_BACK_SECONDS = 3.0
"""How long the last commit waits for a broker that does not answer, once the grace is over."""


class Result(NamedTuple):
    is_drained: bool
    dead_pipes: list[str]
    """Those of its pipes that hold dead letters."""
    samples: list[Sample]


class Runner:
    def __init__(self, plan: Plan, options: RunOptions) -> None:
        check_options(plan, options)
        check_brokers(plan)
        self._plan = plan
        self._options = options
        self._specs = [
            spec
            for spec in Topology(plan.filters).in_flow_order()
            if spec.name in options.only or not options.only
        ]
        self._sweeper = BlobSweeper(plan, {pipe for s in self._specs for pipe in (s.pipe, *s.to)})
        self._loop = EventLoop()
        self._committers: dict[str, Committer] = {}
        self._schedulers: dict[str, FilterScheduler] = {}
        self._back_pressure = BackPressure(plan, self._schedulers)
        self._fleet = Fleet(set(), {}, [])
        self._stop_requests = 0
        self._is_drained = False
        self._has_leases = False
        self._is_looking_around = False
        self._is_surveying = False
        self._turned_at = self._supervised_at = self._surveyed_at = clock.now()

    def request_stop(self) -> None:
        """Safe in any thread or signal handler. The second request does not wait for calls."""
        self._stop_requests += 1
        self._loop.wake()

    def run(self, on_start: Callable[[], None] = lambda: None) -> Result:
        on_start = cache(on_start)  # Only once.
        try:
            self._assemble()
            if self._start(on_wait=on_start):
                on_start()
                self._serve()
        finally:
            try:
                self._wind_down()
            finally:
                self._close()
        dead = [pipe for pipe in self._schedulers if self._depth(pipe).dead]
        return Result(self._is_drained, dead, list(self._scaling.samples))

    def _committer(self, url: str) -> Committer:
        if url not in self._committers:
            # A store that it only feeds or watches is another pipeline's to upgrade, and a runner's
            # lease there would stand in the way of that.
            is_own = url in (self._plan.url, *(self._plan.url_of(s.pipe) for s in self._specs))
            self._committers[url] = Committer(url, self._options.lease, self._loop, is_own)
        return self._committers[url]

    def _assemble(self) -> None:
        self._home = self._committer(self._plan.url)
        for pipe in self._plan.pipes:
            if self._is_concerned_with(pipe):
                self._committer(self._plan.url_of(pipe))
        for spec in self._specs:
            self._schedulers[spec.pipe] = self._scheduler(spec)
        self._scaling = Scaling(self._plan, self._schedulers, self._home, self._options.workers)

    def _is_concerned_with(self, pipe: str) -> bool:
        return self._options.drain or any(pipe in (spec.pipe, *spec.to) for spec in self._specs)

    def _scheduler(self, spec: FilterSpec) -> FilterScheduler:
        plan = self._plan
        meter = Meter(spec)
        recorder = OutcomeRecorder(plan, spec, self._committers, meter, self._sweeper)
        recorder.destination.capacities |= self._back_pressure.guards[spec.pipe]
        recorder.destination.fed.update(spec.to)
        assignment = Assignment(plan, spec.name, import_path(), self._options.log_format)
        scheduler = FilterScheduler(
            spec, assignment, self._loop, recorder, meter, self._back_pressure
        )
        recorder.source.readers[spec.pipe] = scheduler
        return scheduler

    def _start(self, on_wait: Callable[[], None]) -> bool:
        """Claim nothing until every broker answers and every filter has loaded."""
        committers, schedulers = self._committers, self._schedulers.values()
        answered: list[object] = []
        self._home.thread.call(look_around, answered.append)
        if not self._until(lambda: all(s.pool.has_started for s in schedulers) and bool(answered)):
            return False
        # Only now, so that a runner whose code is broken never locks the older ones out.
        if not all(self._upgrade(c, on_wait) for c in committers.values() if c.lease.is_runner):
            return False
        self._has_leases = True
        self._update_notes()
        if not self._until(lambda: all(committer.now for committer in committers.values())):
            return False
        registered: list[None] = []
        for url, committer in committers.items():
            committer.thread.call(
                partial(register, self._plan, self._specs, url), registered.append
            )
        self._look_around()
        if not self._until(
            lambda: len(registered) == len(committers) and not self._is_looking_around
        ):
            return False
        for scheduler in schedulers:
            scheduler.is_open = True
        self._loop.wake()
        self._announce()
        self._scaling.begin()
        return True

    def _upgrade(self, committer: Committer, on_wait: Callable[[], None]) -> bool:
        """Wait for older runners to go, and upgrade the store. False if stopped first."""
        thread, has_said_why = committer.thread, False
        answers: list[Obstacle | None] = []
        while not self._stop_requests:
            thread.call(partial(upgrade, name=thread.name), answers.append)
            if not self._until(lambda: bool(answers)):
                break
            if (obstacle := answers.pop()) is None:
                return True
            if not has_said_why:
                has_said_why = True
                why = obstacle.describe(thread.name)
                log.warning("%s This runner waits, and takes over once they have stopped.", why)
                on_wait()  # Whoever stops them may be waiting for `app.start()` to return.
            self._until(lambda: False, by=clock.now() + UPGRADE_RETRY_SECONDS)
        return False

    def _announce(self) -> None:
        names = ", ".join(spec.name for spec in self._specs)
        log.info("Running %s on %s.", names, self._home.thread.name)
        least = sum(scheduler.pool.target for scheduler in self._schedulers.values())
        if self._options.workers is not None and least > self._options.workers:
            log.info("The filters need %s, which is over the budget.", counted(least, "worker"))

    def _serve(self) -> None:
        has_snapshots = len(self._committers) == 1 and isinstance(self._home.thread.broker, Store)
        drain = Drain(self._plan, set(self._schedulers), has_snapshots=has_snapshots)
        sampled_at = self._surveyed_at = clock.now()
        while not (self._stop_requests or self._is_drained):
            now = self._turn()
            is_idle = not any(s.held or s.recorder.forwarding for s in self._schedulers.values())
            may_be_over = self._options.drain and is_idle
            if not self._is_surveying:
                if now - self._surveyed_at > (
                    DRAIN_SURVEY_SECONDS if may_be_over else SURVEY_SECONDS
                ):
                    self._begin_survey(now)
            elif not any(committer.survey for committer in self._committers.values()):
                self._is_surveying = False
                self._scaling.step(now)
                if self._options.drain:
                    depths = {pipe: self._depth(pipe) for pipe in self._plan.pipes}
                    around = self._fleet
                    is_over = drain.is_over(depths, around.served, around.paused, now)
                    self._is_drained = is_over and is_idle
            if now - sampled_at > SURVEY_SECONDS:
                sampled_at = now
                self._update_notes()
                self._look_around()
                self._sweeper.sweep_if_due(now)
        self._scaling.step(clock.now(), last=True)
        if self._is_drained:
            self._sweeper.sweep()

    def _begin_survey(self, now: float) -> None:
        self._is_surveying, self._surveyed_at = True, now
        for pipe in self._plan.pipes if self._options.drain else self._schedulers:
            options = self._plan.pipes[pipe]
            limit = max(BACKLOG_LIMIT if pipe in self._schedulers else 1, options.capacity or 0)
            self._committers[self._plan.url_of(pipe)].survey[pipe] = limit
        for committer in self._committers.values():
            committer.advance(now)

    def _depth(self, pipe: str) -> Depth:
        return self._committers[self._plan.url_of(pipe)].depths.get(pipe, Depth())

    def _update_notes(self) -> None:
        workers = {pipe: len(scheduler.pool.active) for pipe, scheduler in self._schedulers.items()}
        note = RunnerNote(
            self._scaling.id, self._plan.name, socket.gethostname(), os.getpid(), workers
        )
        for committer in self._committers.values():
            committer.note = msgspec.json.encode(note) if committer.lease.is_runner else None

    def _look_around(self) -> None:
        def follow(fleet: Fleet) -> None:
            self._is_looking_around, self._fleet = False, fleet
            self._back_pressure.runners = Counter(p for r in fleet.runners for p in r.workers)
            if not self._stop_requests and not self._is_drained and self._has_leases:
                self._scaling.obey(fleet.scaled, fleet.paused)

        if not self._is_looking_around:
            self._is_looking_around = True
            self._home.thread.call(look_around, follow)

    def _turn(self) -> float:
        """Wait for something to happen, and deal with it."""
        schedulers = self._schedulers.values()
        is_settled = all(
            not s.held and len(s.pool.serving) == len(s.pool.workers) == s.pool.target
            for s in schedulers
        )
        now = clock.now()
        soonest = min(
            (s.wake_at for s in schedulers if s.wake_at > self._turned_at), default=math.inf
        )
        longest = IDLE_SECONDS if is_settled and not self._options.drain else SUPERVISE_SECONDS
        handlers = self._loop.wait(max(0.0, min(longest, soonest - now)))
        now = clock.now()
        for scheduler in schedulers:
            scheduler.pass_time(now - self._turned_at if scheduler.is_open else 0.0)
        self._turned_at = now
        for handle in handlers:
            handle()
        if now - self._supervised_at >= SUPERVISE_SECONDS:
            self._supervised_at = now
            for scheduler in schedulers:
                scheduler.pool.supervise(now)
        now = clock.now()
        for scheduler in schedulers:
            scheduler.dispatch(now)
        if self._has_leases:
            for committer in self._committers.values():
                committer.advance(now)
        return now

    def _until(self, is_done: Callable[[], bool], *, stops: int = 1, by: float = math.inf) -> bool:
        """Turn until it is so. False if enough stops were requested, or time ran out, first."""
        while not is_done():
            if self._stop_requests >= stops or self._turn() > by:
                return False
        return True

    def _wind_down(self) -> None:
        schedulers, committers = self._schedulers.values(), self._committers.values()
        for scheduler in schedulers:
            scheduler.is_open, scheduler.pool.target = False, 0
        is_orderly = sys.exception() is None
        by = clock.now() + (self._options.grace if is_orderly else 0)
        if is_orderly and any(scheduler.held for scheduler in schedulers):
            log.info(
                "Stopping: running calls have %g s to finish. Signal again to hand them back now.",
                self._options.grace,
            )
        self._until(
            lambda: not any(w.tasks for s in schedulers for w in s.pool.workers), stops=2, by=by
        )
        for scheduler in schedulers:
            scheduler.pool.dismiss(only_busy=is_orderly)
        if self._has_leases and not self._hand_back(by):
            names = ", ".join(
                committer.thread.name for committer in committers if not committer.is_closed
            )
            log.warning("%s did not answer. Held messages return when the lease ends.", names)
        self._until(lambda: not any(scheduler.pool.workers for scheduler in schedulers), stops=2)

    def _hand_back(self, grace_ends: float) -> bool:
        committers = self._committers.values()
        began = clock.now()
        while not all(committer.is_closed for committer in committers):
            now = self._turn()
            patience = max(began + HAND_BACK_SECONDS, grace_ends if self._stop_requests < 2 else 0)
            has_results = any(
                committer.has_unsent or committer.is_committing for committer in committers
            )
            if now > (patience if has_results else began + HAND_BACK_SECONDS):
                return False
            if not has_results:
                for committer in committers:
                    committer.close()
        return True

    def _close(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.pool.dismiss()
        for committer in self._committers.values():
            committer.thread.close()
        self._loop.close()
        self._sweeper.close()
