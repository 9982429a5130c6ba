"""One filter's worker processes: starting, replacing, timing out and retiring them."""

import logging
import math
from typing import Protocol

from duto.errors import UsageError, descriptor_shortage
from duto.loading import CodeError
from duto.model.plan import FilterSpec
from duto.model.policy import Failure, Verdict
from duto.model.text import printable
from duto.runner.event_loop import EventLoop
from duto.runner.process import Task, WorkerProcess
from duto.system import clock
from duto.system.resources import Usage
from duto.worker.hop import timeout_error
from duto.worker.loop import CANCEL_SECONDS
from duto.worker.protocol import (
    Assignment,
    Finished,
    Outcome,
    Ready,
    unpack_outcomes,
)

log = logging.getLogger("duto")

TAKE_BACK_MARGIN = 0.02
MAX_FAILED_STARTS = 5


class Dispatcher(Protocol):
    def record(self, task: Task, outcomes: list[Outcome], size: int) -> None: ...
    def take_back(self, task: Task, keep: int) -> None: ...
    def close(self, task: Task) -> None: ...


class WorkerPool:
    def __init__(
        self, spec: FilterSpec, assignment: Assignment, loop: EventLoop, dispatcher: Dispatcher
    ) -> None:
        self.target = spec.least_workers
        self.workers: list[WorkerProcess] = []
        self.has_started = False
        self._size_reached = 0
        self._spec = spec
        self._assignment = assignment
        self._loop = loop
        self._dispatcher = dispatcher
        self._failed_starts = 0
        self._hire_at = 0.0
        self._usage_of_departed: list[Usage] = []

    @property
    def serving(self) -> list[WorkerProcess]:
        return [w for w in self.workers if w.is_ready and not (w.is_retiring or w.has_hung_up)]

    @property
    def active(self) -> list[WorkerProcess]:
        """Those serving, and those about to."""
        return [worker for worker in self.workers if not worker.is_retiring]

    @property
    def is_growing(self) -> bool:
        """New workers are still loading. Replacements for dead or spent ones do not count."""
        self._size_reached = min(max(self._size_reached, len(self.serving)), self.target)
        return self._size_reached < self.target and not self._failed_starts

    def supervise(self, now: float) -> None:
        for worker in list(self.workers):
            if worker.has_ended or now > worker.stop_by:
                self._remove(worker)
            elif overdue := self._overdue(worker, now):
                self._remove(worker, timed_out=overdue)
            elif self._spec.is_serial:
                self._take_back_unstarted(worker, now)
        self._resize(now)

    def dismiss(self, *, only_busy: bool = False) -> None:
        """Kill workers, and give back what they had not finished, uncharged."""
        self.target = 0
        for worker in list(self.workers):
            if worker.tasks or not only_busy:
                self._remove(worker, is_blameless=True)

    def new_usage(self) -> Usage:
        usages = [worker.new_usage() for worker in self.workers if worker.is_ready]
        usages, self._usage_of_departed = usages + self._usage_of_departed, []
        return Usage(
            sum(usage.cpu for usage in usages),
            sum(usage.cpu_wait for usage in usages),
            max((usage.memory for usage in usages), default=0),
        )

    def _resize(self, now: float) -> None:
        active = self.active
        by_least_use = sorted(active, key=lambda worker: (worker.is_ready, len(worker.tasks)))
        for worker in by_least_use[: max(0, len(active) - self.target)]:
            worker.is_retiring = True
        for worker in list(self.workers):
            if worker.is_retiring and not worker.is_ready:
                self._remove(worker, is_blameless=True)
            else:
                self._stop_if_spent(worker)
        if now >= self._hire_at:
            self._hire(self.target - len(self.active))

    def _hire(self, count: int) -> None:
        calls = self._spec.max_calls or math.inf
        try:
            for _ in range(count):
                worker = WorkerProcess(self._assignment, self._loop, self._listen, calls)
                self.workers.append(worker)
        except OSError as error:
            remedy = descriptor_shortage(error) or "Use fewer workers."
            self._start_failed(f"No process could be started: {error}. {remedy}")

    def _stop_if_spent(self, worker: WorkerProcess) -> None:
        if not worker.tasks and worker.stop_by == math.inf:
            worker.is_retiring |= worker.calls_left <= 0
            if worker.is_retiring:
                self._usage_of_departed.append(worker.new_usage())
                worker.stop()

    def _listen(self, worker: WorkerProcess) -> None:
        for message in worker.read():
            if isinstance(message, Finished):
                task = worker.tasks.pop(message.number)
                self._record(task, message.count, message.packed)
                if self._spec.is_serial:
                    worker.calls_left -= message.count
                self._dispatcher.close(task)
                self._stop_if_spent(worker)
            elif isinstance(message, Ready):
                worker.new_usage()  # Loading is no cost of a message.
                worker.is_ready, self._failed_starts = True, 0
                self.has_started |= all(worker.is_ready for worker in self.workers)
                self._size_reached = max(self._size_reached, len(self.serving))
            else:
                worker.is_retiring = True
                self._start_failed(message.error, is_usage=message.is_usage)

    def _record(self, task: Task, count: int, packed: bytes) -> None:
        if count > task.recorded:
            outcomes = unpack_outcomes(count, packed)[task.recorded :]
            self._dispatcher.record(task, outcomes, len(packed))

    def _take_back_unstarted(self, worker: WorkerProcess, now: float) -> None:
        for task in worker.tasks.values():
            if not task.is_taken_back and now > task.deadline + TAKE_BACK_MARGIN:
                task.is_taken_back = True
                count, packed = worker.progress.read()
                self._record(task, count, packed)
                self._dispatcher.take_back(task, keep=count + 1)

    def _overdue(self, worker: WorkerProcess, now: float) -> dict[int, float]:
        """When each call that has overrun began, by its chunk."""
        if self._spec.timeout is None:
            return {}
        limit = self._spec.timeout + (CANCEL_SECONDS if self._is_async(worker) else 0)
        starts = {number: self._call_start(worker, e) for number, e in worker.tasks.items()}
        return {number: start for number, start in starts.items() if start and now - start > limit}

    def _is_async(self, worker: WorkerProcess) -> bool:
        return self._spec.is_async or worker.progress.is_async

    def _call_start(self, worker: WorkerProcess, task: Task) -> float:
        return worker.progress.call_started_at[0] if self._spec.is_serial else task.sent_at

    def _remove(
        self,
        worker: WorkerProcess,
        *,
        timed_out: dict[int, float] | None = None,
        is_blameless: bool = False,
    ) -> None:
        worker.kill()
        self._listen(worker)
        self.workers.remove(worker)
        death = f"The worker process died during the call ({worker.how_it_ended()})"
        for number, task in worker.tasks.items():
            if self._spec.is_serial:
                self._record(task, *worker.progress.read())
            start = self._call_start(worker, task)
            if timed_out is not None:
                # The call may have ended between the look and the kill.
                if timed_out.get(number) == start:
                    # An async call that will not be cancelled may be the victim of another.
                    suspects = len(worker.tasks) if self._is_async(worker) else 1
                    self._blame(task, timeout_error(self._spec), start, suspects, "timeout")
            elif start and not is_blameless:
                self._blame(task, death, start, suspects=len(worker.tasks))
            self._dispatcher.close(task)
        worker.release()
        if is_blameless or worker.is_retiring or worker.tasks:
            return
        if worker.is_ready:
            log.warning(
                "A worker of %s died (%s). Replacing it.", self._spec.name, worker.how_it_ended()
            )
        else:
            self._start_failed(f"Its process ended while loading ({worker.how_it_ended()}).")

    def _blame(self, task: Task, error: str, start: float, suspects: int, kind: str = "") -> None:
        running = 1 if self._spec.is_serial else len(task.deliveries)
        verdict = Verdict.RETRY if suspects == running == 1 else Verdict.RUN_ALONE
        outcome = Outcome([], clock.now() - start, Failure(verdict, error, kind=kind))
        self._dispatcher.record(task, [outcome] * running, 0)

    def _start_failed(self, error: str, *, is_usage: bool = False) -> None:
        self._failed_starts += 1
        text = f"Filter {self._spec.name!r} failed to start.\n{error}"
        if not self.has_started or (self._failed_starts >= MAX_FAILED_STARTS and not self.serving):
            raise UsageError(error) if is_usage else CodeError(text)
        log.error("%s\nTrying again shortly.", printable(text))
        self._hire_at = clock.now() + min(0.1 * 2 ** min(self._failed_starts, 10), 60)
