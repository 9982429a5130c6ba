"""One filter's worker processes: starting, replacing, timing out and retiring them."""

import logging

from duto.errors import UsageError, descriptor_shortage
from duto.loading import CodeError
from duto.loading.versions import CodeVersions
from duto.model.plan import FilterSpec
from duto.model.text import duration, one_line, printable
from duto.runner.event_loop import EventLoop
from duto.runner.process import WorkerProcess
from duto.runner.profiles import Profiles
from duto.runner.scheduler import FilterScheduler
from duto.system import clock
from duto.system.resources import Usage
from duto.worker.protocol import Assignment, Ready, Sampled, StartFailed

log = logging.getLogger("duto")

MAX_RESTART_SECONDS = 30.0


class WorkerPool:
    def __init__(
        self,
        spec: FilterSpec,
        assignment: Assignment,
        loop: EventLoop,
        scheduler: FilterScheduler,
        versions: CodeVersions,
    ) -> None:
        self.target = 0
        self.has_started = False
        """Until it has, a worker that fails to start ends the run."""
        self.start_error: str | None = None
        """Why the latest worker failed to start, if it did."""
        self.load_seconds = 0.0
        """What the latest new worker took to start."""
        self.profiles = Profiles()
        self._spec = spec
        self._assignment = assignment
        self._loop = loop
        self._scheduler = scheduler
        self._versions = versions
        self._workers: list[WorkerProcess] = []
        self._size_reached = 0
        self._restart_at = self._restart_pause = 0.0
        self._usage_of_departed: list[Usage] = []

    @property
    def serving(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.is_serving]

    @property
    def idle(self) -> list[WorkerProcess]:
        return [worker for worker in self.serving if not worker.busy_slots]

    @property
    def size(self) -> int:
        """Its live processes, in whatever state."""
        return len(self._workers)

    @property
    def active(self) -> list[WorkerProcess]:
        """Those serving, and those about to."""
        return [worker for worker in self._workers if not worker.is_retiring]

    @property
    def is_steady(self) -> bool:
        return len(self.serving) == len(self._workers) == self.target

    @property
    def is_busy(self) -> bool:
        return any(worker.busy_slots for worker in self._workers)

    @property
    def is_empty(self) -> bool:
        return not self._workers

    @property
    def is_growing(self) -> bool:
        """New workers are still loading. Replacements for dead or spent ones do not count."""
        self._size_reached = min(max(self._size_reached, len(self.serving)), self.target)
        return self._size_reached < self.target and self.start_error is None

    def restarting(self, slots: int) -> int:
        """How many workers are being replaced, given the slots of those that serve."""
        return max(0, min(self._size_reached, self.target) - slots // self._spec.concurrency)

    def resize(self, target: int) -> None:
        self.target = min(target, len(self._spec.env) or target)

    def give(self, worker: WorkerProcess, taker: "WorkerPool") -> None:
        """One that is idle."""
        self._workers.remove(worker)
        taker._workers.append(worker)
        self.target, taker.target = max(0, self.target - 1), taker.target + 1
        taker._size_reached += 1
        taker.load_seconds = self.load_seconds
        worker.switch(taker._spec, taker._scheduler, taker._hear)
        worker.sample_until(taker.profiles.until)

    def supervise(self, now: float) -> None:
        for worker in list(self._workers):
            if worker.has_ended(now):
                self._reap(worker)
            elif overdue := worker.overdue_calls(now):
                self._kill(worker, overdue)
            else:
                worker.take_back_unstarted(now)
                worker.pass_on_cancellations()
                worker.sample_until(self.profiles.until)
        self._shrink()
        if now >= self._restart_at:
            self._grow()

    def kill(self, *, only_busy: bool = False) -> None:
        """What they had not finished goes back, uncharged."""
        self.target = 0
        for worker in list(self._workers):
            if worker.busy_slots or not only_busy:
                self._kill(worker)

    def new_usage(self) -> Usage:
        usages = [worker.new_usage() for worker in self._workers] + self._usage_of_departed
        self._usage_of_departed = []
        return Usage(
            sum(usage.cpu for usage in usages),
            sum(usage.cpu_wait for usage in usages),
            max((usage.memory for usage in usages), default=0),
        )

    def _shrink(self) -> None:
        by_least_use = sorted(self.active, key=lambda worker: (worker.is_ready, worker.busy_slots))
        for worker in by_least_use[: max(0, len(by_least_use) - self.target)]:
            worker.retire()
        for worker in [w for w in self._workers if w.is_retiring and not w.is_ready]:
            self._kill(worker)

    def _grow(self) -> None:
        try:
            # One that is still closing counts, since it may hold a device or much memory.
            for _ in range(self.target - len(self._workers)):
                slot = min(set(range(self.size + 1)) - {worker.slot for worker in self._workers})
                parts = self._spec, self._assignment, self._loop, self._scheduler
                self._workers.append(WorkerProcess(*parts, self._hear, slot))
        except OSError as error:
            remedy = descriptor_shortage(error) or "Use fewer workers."
            self._start_failed(f"No process could be started: {error}. {remedy}")

    def _kill(self, worker: WorkerProcess, overdue: dict[int, float] | None = None) -> None:
        worker.kill(overdue=overdue)
        self._workers.remove(worker)

    def _reap(self, worker: WorkerProcess) -> None:
        had_calls = worker.reap()
        self._workers.remove(worker)
        if worker.is_retiring:
            self._usage_of_departed.append(worker.new_usage())
        elif not worker.is_ready:
            self._start_failed(f"Its process ended while loading ({worker.how_it_ended()}).")
        elif not had_calls:
            ending = worker.how_it_ended()
            log.warning("A worker of %s died (%s). Replacing it.", self._spec.name, ending)

    def _hear(self, report: Ready | StartFailed | Sampled) -> None:
        if isinstance(report, Sampled):
            self.profiles.add(report.stacks)
        else:
            self._started(report)

    def _started(self, report: Ready | StartFailed) -> None:
        if isinstance(report, StartFailed):
            self._start_failed(report.error, is_usage=report.is_usage)
            return
        for file in self._versions.add(report.code):
            log.warning(
                "%s was edited, and a new worker of %s has imported it. This runner no longer "
                "serves one version of the code: restart it, or use `duto run --reload`.",
                *(file, self._spec.name),
            )
        if self.start_error is not None:
            log.info("A worker of %s has started again.", self._spec.name)
        self.start_error, self._restart_at, self._restart_pause = None, 0.0, 0.0
        if new := [worker for worker in self.serving if len(worker.loaded) == 1]:
            self.load_seconds = new[-1].ready_at - new[-1].started_at
        self.has_started |= all(worker.is_ready for worker in self._workers)
        self._size_reached = max(self._size_reached, len(self.serving))

    def _start_failed(self, error: str, *, is_usage: bool = False) -> None:
        text = f"Filter {self._spec.name!r} failed to start.\n{error}"
        if not self.has_started:
            raise UsageError(error) if is_usage else CodeError(text)
        self.start_error = one_line(error.rstrip().rpartition("\n")[2])
        if not self.serving:
            self._scheduler.put_back_waiting()
        if (now := clock.now()) >= self._restart_at:  # Workers that fail together count once.
            self._restart_pause = min(2 * self._restart_pause or 0.1, MAX_RESTART_SECONDS)
            self._restart_at = now + self._restart_pause
            log.error("%s\nTrying again in %s.", printable(text), duration(self._restart_pause))
