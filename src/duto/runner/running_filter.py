"""One filter in a runner: its scheduler, workers and recorder, put together."""

import logging
from collections.abc import Mapping

from duto.constraint.samples import FilterSample
from duto.loading import import_path
from duto.model.plan import FilterSpec, Plan
from duto.runner.backpressure import BackPressure
from duto.runner.blob_sweeper import BlobSweeper
from duto.runner.committer import Committer
from duto.runner.event_loop import EventLoop
from duto.runner.failure_log import FailureLog
from duto.runner.history import HistoryWriter
from duto.runner.meter import Meter
from duto.runner.pool import WorkerPool
from duto.runner.recorder import OutcomeRecorder
from duto.runner.scheduler import FilterScheduler
from duto.system import clock
from duto.worker.protocol import Assignment

log = logging.getLogger("duto")


class RunningFilter:
    def __init__(
        self,
        plan: Plan,
        spec: FilterSpec,
        log_format: str,
        committers: Mapping[str, Committer],
        schedulers: dict[str, FilterScheduler],
        loop: EventLoop,
        sweeper: BlobSweeper,
    ) -> None:
        self.spec = spec
        self._is_paused = False
        self._source = committers[plan.url_of(spec.pipe)]
        rounds = {url: committer.rounds for url, committer in committers.items()}
        self._destination = rounds[plan.output_url(spec)]
        self._meter = Meter(spec)
        self._back_pressure = BackPressure(
            plan, spec, self._destination, committers[plan.output_url(spec)].is_down, schedulers
        )
        history = HistoryWriter(
            spec,
            rounds[plan.url].add_history,
            committers[plan.url].broker_time,
            reads_store=plan.reads_store(spec),
        )
        recorder = OutcomeRecorder(
            plan,
            spec,
            rounds,
            history=history if plan.traits[plan.url].is_store else None,
            failures=FailureLog(spec.name, clock.now),
            meter=self._meter,
            back_pressure=self._back_pressure,
            sweeper=sweeper,
        )
        self._scheduler = FilterScheduler(spec, recorder, self._back_pressure, self._meter)
        schedulers[spec.pipe] = self._scheduler
        self._source.add_reader(spec.pipe, self._scheduler)
        assignment = Assignment(plan, spec.name, import_path(), log_format)
        self.pool = WorkerPool(spec, assignment, loop, self._scheduler)

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.held or self._destination.forwarding(self.spec.pipe))

    @property
    def target_workers(self) -> int:
        return self.pool.target

    @property
    def wake_at(self) -> float:
        return self._scheduler.wake_at

    def open(self) -> None:
        self._scheduler.set_open(True)

    def close(self) -> None:
        """Claim no more, and stop each worker once its calls have ended."""
        self._scheduler.set_open(False)
        self.pool.resize(0)

    def pass_time(self, seconds: float) -> None:
        self._meter.pass_time(seconds, self._scheduler.slots)

    def dispatch(self, now: float) -> None:
        self._scheduler.dispatch(self.pool.serving, now)

    def resize(self, workers: int) -> None:
        self.pool.resize(workers)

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
        sample.longest_call = self._scheduler.longest_call(now)
        sample.workers, sample.is_starting = self.pool.target, self.pool.is_growing
        return sample
