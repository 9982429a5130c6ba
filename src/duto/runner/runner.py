"""A run from start to end: one loop that ties brokers and filters together."""

import logging
import math
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from duto.constraint.samples import BACKLOG_LIMIT, Sample
from duto.control.catalog import RunnerNote
from duto.control.upgrading import Obstacle, upgrade
from duto.loading import import_path
from duto.loading.versions import CodeVersions
from duto.model.envelope import new_id
from duto.model.plan import Plan, RunOptions
from duto.model.records import Depth, Lease
from duto.model.reports import RunReport
from duto.model.text import counted
from duto.model.topology import Topology
from duto.runner.blob_sweeper import BlobSweeper
from duto.runner.broker_thread import BrokerThread
from duto.runner.committer import Committer
from duto.runner.drain import Drain
from duto.runner.event_loop import EventLoop
from duto.runner.filters import Filters
from duto.runner.pool import WorkerPool
from duto.runner.preflight import check_brokers, check_options
from duto.runner.registration import Fleet, is_current, read_fleet, register, remove_expired_jobs
from duto.runner.reporting import RunRecord
from duto.runner.running_filter import Surroundings
from duto.runner.scaling import Scaling
from duto.system import clock, resources

log = logging.getLogger("duto")

SUPERVISE_SECONDS = 0.025
IDLE_SECONDS = 0.25
COUNT_SECONDS = 0.5
FLEET_SECONDS = 0.5
EXPIRY_SECONDS = 5.0
DRAIN_COUNT_SECONDS = 0.05
UPGRADE_RETRY_SECONDS = 0.5
HEARTBEAT_SECONDS = 0.75
NAMES_LOGGED = 40
HAND_BACK_SECONDS = 3.0
"""How long the last commit waits for a broker that does not answer, once the grace is over."""


class Result(NamedTuple):
    is_drained: bool
    dead_pipes: list[str]
    """Those of its pipes that hold dead letters."""
    samples: list[Sample]
    report: RunReport


class Runner:
    def __init__(self, plan: Plan, options: RunOptions) -> None:
        check_options(plan, options)
        check_brokers(plan)
        self._plan = plan
        self._options = options
        self._specs = [
            spec
            for spec in Topology(plan.filters).in_flow_order()
            if spec.declared_name in options.only or not options.only
        ]
        self._loop = EventLoop()
        self._own_pipes = [pipe for s in self._specs for pipe in (s.pipe, *s.written_pipes)]
        self._sweeper = BlobSweeper(plan, set(self._own_pipes), self._loop.post)
        self._versions = CodeVersions()
        self._shapes = {s.pipe: plan.bodies.shapes.get(s.pipe, "") for s in self._specs}
        self._own_urls = dict.fromkeys([plan.url, *(plan.url_of(s.pipe) for s in self._specs)])
        """A store that it only feeds or watches is another pipeline's to upgrade, and a runner's
        lease there would stand in the way of that."""
        self._threads: dict[str, BrokerThread] = {}
        self._committers: dict[str, Committer] = {}
        self._fleet: Fleet | None = None
        self._stop_requests = 0
        self._has_leases = self._is_open = self._is_drained = False
        self._is_reading_fleet = self._is_counting = False
        self._turned_at = self._supervised_at = self._counted_at = clock.now()
        self._beat_at = -math.inf
        self._expiry_due: dict[str, float] = dict.fromkeys(self._own_urls, 0.0)

    def request_stop(self) -> None:
        """Safe in any thread or signal handler. The second request does not wait for calls."""
        self._stop_requests += 1
        self._loop.wake()

    def run(self, on_start: Callable[[], object] = lambda: None) -> Result:
        on_start = cache(on_start)  # Only once.
        is_orderly = False
        with ExitStack() as undo:
            undo.callback(self._close)
            self._assemble()
            undo.callback(self._kill_workers)
            undo.callback(lambda: self._wind_down(is_orderly))
            if self._start(on_wait=on_start):
                on_start()
                self._serve()
            is_orderly = True
        dead = list({s.declared_pipe: None for s in self._specs if self._depth(s.pipe).dead})
        return Result(self._is_drained, dead, list(self._scaling.samples), self._run.final_report())

    def _assemble(self) -> None:
        plan, options = self._plan, self._options
        pipes = plan.pipes if options.drain else self._own_pipes
        for url in dict.fromkeys([plan.url, *map(plan.url_of, pipes)]):
            self._threads[url] = BrokerThread(url, self._loop)
            lease = Lease(new_id(), options.lease, is_runner=url in self._own_urls)
            self._committers[url] = Committer(self._threads[url], lease)
        around = Surroundings(
            *(plan, options.log_format, self._loop, self._threads[plan.url], self._committers),
            *({}, self._sweeper, self._versions, import_path()),
        )
        budget = options.workers or resources.worker_budget()
        self._filters = Filters(self._specs, around, options, budget)
        self._scaling = Scaling(plan, self._filters.measured, budget)
        names = [spec.name for spec in self._specs if not spec.seals]
        self._run = RunRecord(self._scaling.id, plan.name, names)

    @property
    def _pools(self) -> list[WorkerPool]:
        return [filter.pool for filter in self._filters.awake]

    def _start(self, on_wait: Callable[[], object]) -> bool:
        """Claim nothing until every broker answers and every filter has loaded."""
        pools, threads = self._pools, self._threads
        are_current: list[bool] = []
        for url in self._own_urls:
            threads[url].call(is_current, are_current.append)
        if not self._until(lambda: len(are_current) == len(self._own_urls)):
            return False
        if all(are_current):  # So that others see this runner while it loads.
            self._has_leases = True
            self._update_notes()
        if not self._until(lambda: all(pool.has_started for pool in pools if pool.target)):
            return False
        # Only now, so that a runner whose code is broken never locks the older ones out.
        if not all(self._upgrade(threads[url], on_wait) for url in self._own_urls):
            return False
        self._has_leases = True
        self._update_notes()
        if not self._until(lambda: all(each.has_lease for each in self._committers.values())):
            return False
        registered: list[None] = []
        for url, thread in threads.items():
            now = self._committers[url].broker_time()
            thread.call(partial(register, self._plan, self._specs, url, now), registered.append)
        self._read_fleet()
        if not self._until(lambda: len(registered) == len(threads) and not self._is_reading_fleet):
            return False
        self._is_open = True
        is_stored = self._plan.traits[self._plan.url].is_store
        self._committers[self._plan.url].rounds.report_to(self._run, is_stored=is_stored)
        self._remove_expired_jobs(clock.now())
        self._filters.open()
        self._loop.wake()
        self._announce()
        self._scaling.begin()
        return True

    def _upgrade(self, thread: BrokerThread, on_wait: Callable[[], object]) -> bool:
        """Wait for older runners to go, and upgrade the store. False if stopped first."""
        has_said_why = False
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
        names = [spec.name for spec in self._specs if not spec.seals]
        shown = ", ".join(names[:NAMES_LOGGED])
        if len(names) > NAMES_LOGGED:
            shown += f" and {len(names) - NAMES_LOGGED:,} more"
        log.info("Running %s on %s.", shown, self._threads[self._plan.url].name)
        least = sum(pool.target for pool in self._pools)
        if shared := sum(filter.is_shared for filter in self._filters.measured.values()):
            log.info("%s share the budget's workers.", counted(shared, "filter"))
        elif self._options.workers is not None and least > self._options.workers:
            log.info("The filters need %s, which is over the budget.", counted(least, "worker"))

    def _serve(self) -> None:
        has_snapshots = len(self._threads) == 1 and self._plan.traits[self._plan.url].is_store
        drain = Drain(self._plan, set(self._filters.all), has_snapshots=has_snapshots)
        fleet_read_at = self._counted_at = clock.now()
        is_drain, had_no_tick = self._options.drain, False
        while not (self._stop_requests or self._is_drained):
            now = self._turn()
            may_be_over = is_drain and all(filter.is_quiet for filter in self._filters.awake)
            if not self._is_counting:
                if now - self._counted_at > (DRAIN_COUNT_SECONDS if may_be_over else COUNT_SECONDS):
                    had_no_tick = self._filters.timer.is_settled
                    self._count_pipes(now)
            elif not any(committer.is_counting for committer in self._committers.values()):
                self._is_counting = False
                self._sample(now)
                if is_drain:
                    self._is_drained = self._is_over(drain, had_no_tick, now)
            if now - fleet_read_at > FLEET_SECONDS:
                fleet_read_at = now
                self._update_notes()
                self._read_fleet()
                self._sweeper.sweep_if_due(now)
                self._remove_expired_jobs(now)
        self._sample(clock.now(), last=True)
        if self._is_drained:
            self._sweeper.sweep()

    def _is_over(self, drain: Drain, had_no_tick: bool, now: float) -> bool:
        assert self._fleet is not None
        depths = {pipe: self._depth(pipe) for pipe in self._plan.pipes}
        served, filters = self._fleet.served, self._filters
        for pipe, filter in filters.all.items():
            if filter.spec.source and depths[pipe].work:
                filters.wake(pipe)
            elif filter.spec.seals and had_no_tick and drain.has_all(pipe, depths, served):
                filter.flush()
        is_over = drain.is_over(depths, served, self._fleet.controls.paused, now)
        return is_over and had_no_tick and all(filter.is_idle for filter in filters.awake)

    def _turn(self) -> float:
        """Wait for something to happen, and deal with it."""
        filters = self._filters.awake
        is_quiet = all(filter.is_quiet and filter.pool.is_steady for filter in filters)
        longest = IDLE_SECONDS if is_quiet and not self._options.drain else SUPERVISE_SECONDS
        soonest = self._filters.seconds_to_wake(clock.now(), self._turned_at)
        handlers = self._loop.wait(max(0.0, min(longest, soonest)))
        now = clock.now()
        for filter in filters if self._is_open else ():
            filter.pass_time(now - self._turned_at)
        self._turned_at = now
        for handle in handlers:
            handle()
        if now - self._supervised_at >= SUPERVISE_SECONDS:
            self._supervised_at = now
            for filter in filters:
                filter.pool.supervise(now)
            self._beat(now)
        self._filters.dispatch(now := clock.now())
        for committer in self._committers.values() if self._has_leases else ():
            committer.advance(now)
        return now

    def _beat(self, now: float) -> None:
        if self._options.heartbeat and now - self._beat_at >= HEARTBEAT_SECONDS:
            self._beat_at = now
            with suppress(OSError):  # Whoever reads it will see that it has stopped.
                Path(self._options.heartbeat).touch()

    def _until(self, is_done: Callable[[], bool], *, stops: int = 1, by: float = math.inf) -> bool:
        """Turn until it is so. False if enough stops were requested, or time ran out, first."""
        while not is_done():
            if self._stop_requests >= stops or self._turn() > by:
                return False
        return True

    def _count_pipes(self, now: float) -> None:
        self._is_counting, self._counted_at = True, now
        limits: dict[str, dict[str, int]] = {url: {} for url in self._committers}
        for pipe in self._plan.pipes if self._options.drain else self._filters.measured:
            least = BACKLOG_LIMIT if pipe in self._filters.measured else 1
            limits[self._plan.url_of(pipe)][pipe] = max(least, self._plan.pipes[pipe].capacity or 0)
        for url, committer in self._committers.items():
            committer.count(limits[url])

    def _depth(self, pipe: str) -> Depth:
        return self._committers[self._plan.url_of(pipe)].depth(pipe)

    def _sample(self, now: float, *, last: bool = False) -> None:
        home = self._committers[self._plan.url]
        if entry := self._scaling.step(now, home.broker_time(), last=last):
            home.rounds.add_entry(entry)

    def _update_notes(self) -> None:
        pools = [(filter.spec.pipe, filter.pool) for filter in self._filters.awake]
        note = RunnerNote(
            self._scaling.id,
            self._plan.name,
            socket.gethostname(),
            os.getpid(),
            workers=self._filters.workers(),
            start_errors={pipe: pool.start_error for pipe, pool in pools if pool.start_error},
            is_loading=not self._is_open and any(p.target and not p.has_started for _, p in pools),
            shapes=self._shapes,
            edited_files=self._versions.edited,
        )
        for url in self._own_urls:
            self._committers[url].rounds.set_note(msgspec.json.encode(note))

    def _read_fleet(self) -> None:
        def follow(fleet: Fleet) -> None:
            self._is_reading_fleet, self._fleet = False, fleet
            if not self._stop_requests and not self._is_drained and self._has_leases:
                self._filters.follow(fleet)
                self._scaling.obey(fleet.controls.scaled)

        if not self._is_reading_fleet:
            self._is_reading_fleet = True
            self._threads[self._plan.url].call(partial(read_fleet, self._fleet), follow)

    def _remove_expired_jobs(self, now: float) -> None:
        def plan_next(url: str, has_more: bool) -> None:
            self._expiry_due[url] = clock.now() + (0 if has_more else EXPIRY_SECONDS)

        for url in [url for url, due in self._expiry_due.items() if due <= now]:
            self._expiry_due[url] = math.inf
            self._threads[url].call(remove_expired_jobs, partial(plan_next, url))

    def _wind_down(self, is_orderly: bool) -> None:
        pools, self._is_open = self._pools, False
        self._filters.close()
        by = clock.now() + (self._options.grace if is_orderly else 0)
        if is_orderly and not all(filter.is_quiet for filter in self._filters.awake):
            log.info(
                "Stopping: running calls have %g s to finish. Signal again to hand them back now.",
                self._options.grace,
            )
        self._until(lambda: not any(pool.is_busy for pool in pools), stops=2, by=by)
        for pool in pools:
            pool.kill(only_busy=is_orderly)
        if self._has_leases and not self._hand_back(by):
            silent = [url for url, each in self._committers.items() if not each.is_finished]
            names = ", ".join(self._threads[url].name for url in silent)
            log.warning("%s did not answer. Held messages return when the lease ends.", names)
        self._until(lambda: all(pool.is_empty for pool in pools), stops=2)
        for filter in self._filters.awake:
            filter.failures.report()

    def _hand_back(self, grace_ends: float) -> bool:
        committers = self._committers.values()
        began = clock.now()
        while not all(committer.is_finished for committer in committers):
            now = self._turn()
            patience = max(began + HAND_BACK_SECONDS, grace_ends if self._stop_requests < 2 else 0)
            has_results = any(committer.has_uncommitted for committer in committers)
            if now > (patience if has_results else began + HAND_BACK_SECONDS):
                return False
            if not has_results:
                for committer in committers:
                    committer.finish()
        return True

    def _kill_workers(self) -> None:
        for pool in self._pools:
            pool.kill()

    def _close(self) -> None:
        for thread in self._threads.values():
            thread.close()
        self._sweeper.close()
        self._loop.close()
