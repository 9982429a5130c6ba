"""A run from start to end: one loop that ties brokers and filters together."""

import logging
import math
import os
import socket
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import msgspec

from duto.constraint.samples import BACKLOG_LIMIT, Sample
from duto.control.catalog import RunnerNote
from duto.control.upgrading import Obstacle, upgrade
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
from duto.runner.pool import WorkerPool
from duto.runner.preflight import check_brokers, check_options
from duto.runner.registration import Fleet, is_current, read_fleet, register, remove_expired_jobs
from duto.runner.reporting import RunRecord
from duto.runner.running_filter import RunningFilter
from duto.runner.scaling import Scaling
from duto.runner.scheduler import FilterScheduler
from duto.system import clock

log = logging.getLogger("duto")

SUPERVISE_SECONDS = 0.025
IDLE_SECONDS = 0.25
COUNT_SECONDS = 0.5
FLEET_SECONDS = 0.5
EXPIRY_SECONDS = 5.0
DRAIN_COUNT_SECONDS = 0.05
UPGRADE_RETRY_SECONDS = 0.5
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
            if spec.name in options.only or not options.only
        ]
        self._sweeper = BlobSweeper(plan, {pipe for s in self._specs for pipe in (s.pipe, *s.to)})
        self._own_urls = dict.fromkeys([plan.url, *(plan.url_of(s.pipe) for s in self._specs)])
        """A store that it only feeds or watches is another pipeline's to upgrade, and a runner's
        lease there would stand in the way of that."""
        self._loop = EventLoop()
        self._threads: dict[str, BrokerThread] = {}
        self._committers: dict[str, Committer] = {}
        self._filters: dict[str, RunningFilter] = {}
        self._pools: dict[str, WorkerPool] = {}
        self._fleet = Fleet(set(), {}, [], {})
        self._stop_requests = 0
        self._has_leases = self._is_open = self._is_drained = False
        self._is_reading_fleet = self._is_counting = False
        self._turned_at = self._supervised_at = self._counted_at = clock.now()
        self._expiry_due: dict[str, float] = dict.fromkeys(self._own_urls, 0.0)

    def request_stop(self) -> None:
        """Safe in any thread or signal handler. The second request does not wait for calls."""
        self._stop_requests += 1
        self._loop.wake()

    def run(self, on_start: Callable[[], object] = lambda: None) -> Result:
        on_start = cache(on_start)  # Only once.
        is_orderly = False
        try:
            self._assemble()
            if self._start(on_wait=on_start):
                on_start()
                self._serve()
            is_orderly = True
        finally:
            try:
                self._wind_down(is_orderly)
            finally:
                self._close()
        dead = [pipe for pipe in self._filters if self._depth(pipe).dead]
        return Result(self._is_drained, dead, list(self._scaling.samples), self._run.final_report())

    def _assemble(self) -> None:
        plan, options = self._plan, self._options
        own_pipes = [pipe for spec in self._specs for pipe in (spec.pipe, *spec.to)]
        pipes = plan.pipes if options.drain else own_pipes
        for url in dict.fromkeys([plan.url, *map(plan.url_of, pipes)]):
            self._threads[url] = BrokerThread(url, self._loop)
            lease = Lease(new_id(), options.lease, is_runner=url in self._own_urls)
            self._committers[url] = Committer(self._threads[url], lease)
        schedulers: dict[str, FilterScheduler] = {}
        shared = self._committers, schedulers, self._loop, self._sweeper
        for spec in self._specs:
            filter = RunningFilter(plan, spec, options.log_format, *shared)
            self._filters[spec.pipe], self._pools[spec.pipe] = filter, filter.pool
            filter.resize(min(max(options.first_workers, spec.least_workers), spec.most_workers))
        self._scaling = Scaling(plan, self._filters, options.workers)
        self._run = RunRecord(self._scaling.id, plan.name, [spec.name for spec in self._specs])

    def _start(self, on_wait: Callable[[], object]) -> bool:
        """Claim nothing until every broker answers and every filter has loaded."""
        pools, threads = self._pools.values(), self._threads
        are_current: list[bool] = []
        for url in self._own_urls:
            threads[url].call(is_current, are_current.append)
        if not self._until(lambda: len(are_current) == len(self._own_urls)):
            return False
        if all(are_current):  # So that others see this runner while it loads.
            self._has_leases = True
            self._update_notes()
        if not self._until(lambda: all(pool.has_started for pool in pools)):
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
            thread.call(partial(register, self._plan, self._specs, url), registered.append)
        self._read_fleet()
        if not self._until(lambda: len(registered) == len(threads) and not self._is_reading_fleet):
            return False
        self._is_open = True
        is_stored = self._plan.traits[self._plan.url].is_store
        self._committers[self._plan.url].rounds.report_to(self._run, is_stored=is_stored)
        self._remove_expired_jobs(clock.now())
        for filter in self._filters.values():
            filter.open()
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
        names = ", ".join(spec.name for spec in self._specs)
        log.info("Running %s on %s.", names, self._threads[self._plan.url].name)
        least = sum(pool.target for pool in self._pools.values())
        if self._options.workers is not None and least > self._options.workers:
            log.info("The filters need %s, which is over the budget.", counted(least, "worker"))

    def _serve(self) -> None:
        has_snapshots = len(self._threads) == 1 and self._plan.traits[self._plan.url].is_store
        drain = Drain(self._plan, set(self._filters), has_snapshots=has_snapshots)
        fleet_read_at = self._counted_at = clock.now()
        while not (self._stop_requests or self._is_drained):
            now = self._turn()
            may_be_over = self._options.drain and all(f.is_idle for f in self._filters.values())
            if not self._is_counting:
                if now - self._counted_at > (DRAIN_COUNT_SECONDS if may_be_over else COUNT_SECONDS):
                    self._count_pipes(now)
            elif not any(committer.is_counting for committer in self._committers.values()):
                self._is_counting = False
                self._sample(now)
                if self._options.drain:
                    depths = {pipe: self._depth(pipe) for pipe in self._plan.pipes}
                    is_over = drain.is_over(depths, self._fleet.served, self._fleet.paused, now)
                    self._is_drained = is_over and may_be_over
            if now - fleet_read_at > FLEET_SECONDS:
                fleet_read_at = now
                self._update_notes()
                self._read_fleet()
                self._sweeper.sweep_if_due(now)
                self._remove_expired_jobs(now)
        self._sample(clock.now(), last=True)
        if self._is_drained:
            self._sweeper.sweep()

    def _turn(self) -> float:
        """Wait for something to happen, and deal with it."""
        filters, pools = self._filters.values(), self._pools.values()
        is_quiet = all(f.is_idle for f in filters) and all(pool.is_steady for pool in pools)
        longest = IDLE_SECONDS if is_quiet and not self._options.drain else SUPERVISE_SECONDS
        soonest = min((f.wake_at for f in filters if f.wake_at > self._turned_at), default=math.inf)
        handlers = self._loop.wait(max(0.0, min(longest, soonest - clock.now())))
        now = clock.now()
        for filter in filters if self._is_open else ():
            filter.pass_time(now - self._turned_at)
        self._turned_at = now
        for handle in handlers:
            handle()
        if now - self._supervised_at >= SUPERVISE_SECONDS:
            self._supervised_at = now
            for pool in pools:
                pool.supervise(now)
        now = clock.now()
        for filter in filters:
            filter.dispatch(now)
        for committer in self._committers.values() if self._has_leases else ():
            committer.advance(now)
        return now

    def _until(self, is_done: Callable[[], bool], *, stops: int = 1, by: float = math.inf) -> bool:
        """Turn until it is so. False if enough stops were requested, or time ran out, first."""
        while not is_done():
            if self._stop_requests >= stops or self._turn() > by:
                return False
        return True

    def _count_pipes(self, now: float) -> None:
        self._is_counting, self._counted_at = True, now
        limits: dict[str, dict[str, int]] = {url: {} for url in self._committers}
        for pipe in self._plan.pipes if self._options.drain else self._filters:
            least = BACKLOG_LIMIT if pipe in self._filters else 1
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
        pools = self._pools.items()
        note = RunnerNote(
            self._scaling.id,
            self._plan.name,
            socket.gethostname(),
            os.getpid(),
            workers={pipe: len(pool.active) for pipe, pool in pools},
            start_errors={pipe: pool.start_error for pipe, pool in pools if pool.start_error},
            is_loading=not all(pool.has_started for _, pool in pools),
        )
        for url in self._own_urls:
            self._committers[url].rounds.set_note(msgspec.json.encode(note))

    def _read_fleet(self) -> None:
        def follow(fleet: Fleet) -> None:
            self._is_reading_fleet, self._fleet = False, fleet
            elsewhere = {pipe for pipe, name in fleet.read_by.items() if name != self._plan.name}
            for pipe, filter in self._filters.items():
                filter.follow_jobs_into(elsewhere)
                filter.share_among(sum(pipe in runner.workers for runner in fleet.runners))
            if not self._stop_requests and not self._is_drained and self._has_leases:
                self._scaling.obey(fleet.scaled, fleet.paused)

        if not self._is_reading_fleet:
            self._is_reading_fleet = True
            self._threads[self._plan.url].call(read_fleet, follow)

    def _remove_expired_jobs(self, now: float) -> None:
        def plan_next(url: str, has_more: bool) -> None:
            self._expiry_due[url] = clock.now() + (0 if has_more else EXPIRY_SECONDS)

        for url in [url for url, due in self._expiry_due.items() if due <= now]:
            self._expiry_due[url] = math.inf
            self._threads[url].call(remove_expired_jobs, partial(plan_next, url))

    def _wind_down(self, is_orderly: bool) -> None:
        pools = self._pools.values()
        self._is_open = False
        for filter in self._filters.values():
            filter.close()
        by = clock.now() + (self._options.grace if is_orderly else 0)
        if is_orderly and not all(filter.is_idle for filter in self._filters.values()):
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

    def _close(self) -> None:
        for pool in self._pools.values():
            pool.kill()
        for thread in self._threads.values():
            thread.close()
        self._loop.close()
        self._sweeper.close()
