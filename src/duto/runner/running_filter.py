"""One filter in a runner: its scheduler, workers and recorder, put together."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from duto.constraint.samples import Commits, FilterSample
from duto.control.holds import Change, change_hold
from duto.loading.versions import CodeVersions
from duto.model.holds import Hold
from duto.model.plan import FilterSpec, Plan
from duto.runner.backpressure import BackPressure
from duto.runner.blob_sweeper import BlobSweeper
from duto.runner.broker_thread import BrokerThread
from duto.runner.collecting import SealingRecorder, SealingScheduler
from duto.runner.committer import Committer
from duto.runner.event_loop import EventLoop
from duto.runner.failure_log import FailureLog
from duto.runner.history import HistoryWriter
from duto.runner.holds import HoldKeeper
from duto.runner.meter import Meter
from duto.runner.pool import WorkerPool
from duto.runner.process import WorkerProcess
from duto.runner.recorder import OutcomeRecorder
from duto.runner.scheduler import FilterScheduler
from duto.runner.sources import SourceRecorder, SourceScheduler
from duto.runner.unfit import UnfitBodies
from duto.system import clock
from duto.worker.protocol import Assignment

log = logging.getLogger("duto")


class Surroundings(NamedTuple):
    """What all the filters of a runner share."""

    plan: Plan
    log_format: str
    loop: EventLoop
    home: BrokerThread
    committers: Mapping[str, Committer]
    schedulers: dict[str, FilterScheduler]
    sweeper: BlobSweeper
    versions: CodeVersions
    import_path: list[str]
    on_tick_end: Callable[[str], None] = lambda pipe: None


class RunningFilter:
    def __init__(self, spec: FilterSpec, around: Surroundings) -> None:
        plan, committers = around.plan, around.committers
        self.spec = spec
        self.failures = FailureLog(spec.declared_name, clock.now)
        self.used_at = clock.now()
        self.is_shared = False
        self._wanted_workers = 1
        self._around = around
        self._is_paused = False
        self._has_store = plan.traits[plan.url].is_store
        self._source = committers[plan.url_of(spec.pipe)]
        destination = committers[plan.output_url(spec)]
        self._destination = destination.rounds
        self._meter = Meter(spec)
        self._commits = Commits()
        self._back_pressure = BackPressure(
            plan, spec, destination.rounds, destination.is_down, around.schedulers
        )
        self._holds = HoldKeeper(
            spec,
            committers[plan.url].broker_time,
            self._share_hold,
            lambda: self._source.depth(spec.pipe).ready > 0,
        )
        self._scheduler = around.schedulers[spec.pipe] = self._new_scheduler(self._new_recorder())
        assignment = Assignment(plan, spec.name, around.import_path, around.log_format)
        self.pool = WorkerPool(spec, assignment, around.loop, self._scheduler, around.versions)

    def _new_recorder(self) -> OutcomeRecorder:
        spec, around, plan = self.spec, self._around, self._around.plan
        home = around.committers[plan.url]
        history = HistoryWriter(
            spec, home.rounds.add_history, home.broker_time, reads_store=plan.reads_store(spec)
        )
        unfit = UnfitBodies(spec.pipe, plan.bodies.shapes.get(spec.pipe, ""), around.home)
        kind = SourceRecorder if spec.source else SealingRecorder if spec.seals else OutcomeRecorder
        recorder = kind(
            plan,
            spec,
            {url: committer.rounds for url, committer in around.committers.items()},
            history=history if self._has_store else None,
            failures=self.failures,
            meter=self._meter,
            back_pressure=self._back_pressure,
            sweeper=around.sweeper,
            unfit=unfit if self._has_store else None,
        )
        if isinstance(recorder, SourceRecorder):
            recorder.store_time = home.broker_time
            recorder.on_tick_end = partial(around.on_tick_end, spec.pipe)
        return recorder

    def _new_scheduler(self, recorder: OutcomeRecorder) -> FilterScheduler:
        spec = self.spec
        kind = (
            SourceScheduler if spec.source else SealingScheduler if spec.seals else FilterScheduler
        )
        scheduler = kind(spec, recorder, self._back_pressure, self._meter, self._holds)
        if isinstance(scheduler, SealingScheduler):
            scheduler.capacity = self._around.plan.pipes[spec.pipe].capacity
        return scheduler

    def _share_hold(self, change: Change, then: Callable[[Hold | None, bool], None]) -> None:
        if self._has_store:
            job = partial(change_hold, pipe=self.spec.pipe, change=change)
            self._around.home.call(job, lambda result: then(*result))
        else:  # Each runner then holds by itself.
            then(self._holds.hold, False)

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.held or self._destination.forwarding(self.spec.pipe))

    @property
    def is_quiet(self) -> bool:
        """Idle, or only waiting for a batch to fill."""
        return self._scheduler.is_quiet and not self._destination.forwarding(self.spec.pipe)

    @property
    def can_sleep(self) -> bool:
        return (
            (self._scheduler.expects_none or self._is_paused)
            and self.is_idle
            and self.pool.is_empty
            and not (self.pool.target or self._holds.hold or self.pool.profiles.are_open)
            and not self._source.has_uncommitted_for(self.spec.pipe)
        )

    @property
    def target_workers(self) -> int:
        """One whose workers come on demand has this many while it has work, if it can."""
        return self._wanted_workers if self._scheduler.is_on_demand else self.pool.target

    @property
    def wake_at(self) -> float:
        if self._holds.hold is None:
            return self._scheduler.wake_at
        return min(self._scheduler.wake_at, clock.now() + self._holds.seconds_to_wake)

    def wake(self) -> None:
        """Have the next round claim for it."""
        self._source.add_reader(self.spec, self._scheduler)
        self._scheduler.expect_more()

    def sleep(self) -> None:
        self.failures.report()
        self._source.remove_reader(self.spec.pipe)

    def flush(self) -> None:
        self._scheduler.flush()

    def follow_hold(self, hold: Hold | None) -> None:
        if self._has_store and (hold or self._holds.hold):
            self._holds.follow(hold)

    def open(self) -> None:
        self._scheduler.set_open(True)

    def close(self) -> None:
        """Claim no more, and stop each worker once its calls have ended."""
        self._scheduler.set_open(False)
        self.pool.resize(0)

    def pass_time(self, seconds: float) -> None:
        slots = self._scheduler.slots
        self._meter.pass_time(seconds, slots, self.pool.restarting(slots.busy + slots.idle))

    def dispatch(self, now: float) -> None:
        self._scheduler.dispatch(self.pool.serving, now)

    def resize(self, workers: int) -> None:
        if self._scheduler.is_on_demand:
            self._wanted_workers = max(1, workers)
        else:
            self.pool.resize(workers)

    def wait_for_demand(self, *, is_shared: bool) -> None:
        self._scheduler.is_on_demand, self.is_shared = True, is_shared

    def is_in_use(self, now: float) -> bool:
        if is_in_use := not self._scheduler.is_quiet:
            self.used_at = now
        return is_in_use

    def release_workers(self) -> None:
        self._wanted_workers = 1
        self.pool.resize(0)

    def give_worker(self, worker: WorkerProcess, taker: "RunningFilter") -> None:
        self.pool.give(worker, taker.pool)
        if not self.pool.target and not self._scheduler.is_quiet:
            self._scheduler.put_back_waiting(keep_halves=True)  # Another runner may be idle.

    def follow_profiles(self, requests: Mapping[str, float]) -> None:
        if requests or self.pool.profiles.are_open:
            home = self._around.committers[self._around.plan.url]
            home.rounds.add_writes(self.pool.profiles.follow(requests, clock.now()))

    def share_among(self, runners: int) -> None:
        self._back_pressure.share_among(runners)

    def follow_jobs_into(self, pipes: set[str]) -> None:
        self._scheduler.follow_jobs_into(pipes)

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._scheduler.set_paused(is_paused)
            log.info("%s is %s.", self.spec.name, "paused" if is_paused else "resumed")

    def sample(self, now: float) -> FilterSample:
        sample = self._meter.take(self._source.depth(self.spec.pipe), self.pool.new_usage())
        sample.backlog += self._scheduler.waiting
        if self._holds.is_active:
            sample.error = self._holds.error
        sample.load_seconds, sample.runners = self.pool.load_seconds, self._back_pressure.runners
        if not sample.is_idle:
            sample.commits = self._source.commits.since(self._commits)
        self._commits = self._source.commits
        sample.longest_call = self._scheduler.longest_call(now)
        sample.is_shared = self.is_shared
        sample.workers, sample.is_starting = self.pool.target, self.pool.is_growing
        return sample
