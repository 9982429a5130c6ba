"""One worker process, as its runner holds it: its chunks, and what became of each."""

import math
import signal
from collections.abc import Callable
from contextlib import suppress

from duto import system
from duto.model.plan import FilterSpec
from duto.runner.event_loop import EventLoop
from duto.runner.scheduler import FilterScheduler
from duto.system import clock
from duto.system.channel import start_child
from duto.system.resources import Usage, tree_usage
from duto.worker.hop import timeout_error
from duto.worker.jobs import Cancellations
from duto.worker.loop import CANCEL_SECONDS
from duto.worker.protocol import (
    Assignment,
    Chunk,
    JobProgress,
    Ready,
    Sampled,
    StartFailed,
    Stop,
    Switch,
    ToRunner,
)
from duto.worker.results import SHARED_BYTES, Finished, Progress

CLOSE_SECONDS = 10.0
"""How long a filter's `close` may take."""
TAKE_BACK_MARGIN = 0.02
_WINDOWS_CRASHES = {0xC000_0005: "access violation", 0xC000_00FD: "stack overflow"}


class WorkerProcess:
    def __init__(
        self,
        spec: FilterSpec,
        assignment: Assignment,
        loop: EventLoop,
        scheduler: FilterScheduler,
        on_report: Callable[[Ready | StartFailed | Sampled], None],
        slot: int,
    ) -> None:
        self.slot = slot
        """Which entry of the filter's `env` it has."""
        self.loaded = {spec.name}
        """The filters that it has been asked to load."""
        self.is_leaving = False
        """Another filter waits for it, so it takes no more calls."""
        self.started_at = self.ready_at = clock.now()
        env = dict(spec.env[slot]) if spec.env else {}
        self._child = start_child("duto.worker", spec.name, ToRunner, SHARED_BYTES, env)
        self._channel = self._child.channel
        self._progress = Progress(self._child.memory)
        self._cancellations = Cancellations(self._child.memory)
        self.calls_left = spec.max_calls or math.inf
        self.is_ready = self.is_retiring = False
        self._spec = spec
        self._loop = loop
        self._scheduler = scheduler
        self._on_report = on_report
        self._chunks: dict[int, float] = {}
        """When each was sent, by its number."""
        self._recorded = 0
        """Results of a serial worker's chunk that were read before it ended."""
        self._is_exclusive = self._has_hung_up = self._has_loaded = False
        self._take_back_at = self._stop_by = math.inf
        self._usage = self._unreported = Usage()
        self._channel.socket.setblocking(False)
        loop.watch(self._channel.socket, self._read)
        self._send(assignment)

    @property
    def is_serving(self) -> bool:
        return self.is_ready and not (self.is_retiring or self._has_hung_up)

    @property
    def busy_slots(self) -> int:
        return len(self._chunks)

    @property
    def free_slots(self) -> int:
        if self.is_leaving or (self._is_exclusive and self._chunks):
            return 0
        return int(max(0, min(self._spec.concurrency - len(self._chunks), self.calls_left)))

    def start(self, chunks: list[Chunk], now: float, *, exclusively: bool = False) -> None:
        if self._spec.is_serial:
            self._progress.clear()
            self._recorded = 0
            self._take_back_at = chunks[0].deadline + TAKE_BACK_MARGIN
        else:
            self.calls_left -= len(chunks)
        self._is_exclusive = exclusively
        self._chunks |= {chunk.number: now for chunk in chunks}
        self._send(*chunks)

    def switch(
        self,
        spec: FilterSpec,
        scheduler: FilterScheduler,
        on_report: Callable[[Ready | StartFailed | Sampled], None],
    ) -> None:
        """Have it serve another filter. It must be idle."""
        self._spec, self._scheduler, self._on_report = spec, scheduler, on_report
        self.is_ready = self.is_leaving = False
        self.loaded.add(spec.name)
        self._recorded, self._take_back_at = 0, math.inf
        self.sample_until(0.0)
        self._send(Switch(spec.name))

    def sample_until(self, moment: float) -> None:
        self._progress.sample_until[0] = moment

    def retire(self) -> None:
        """It takes no more calls, and stops once it has finished those that it has."""
        self.is_retiring = True
        if self.is_ready and not self._chunks and self._stop_by == math.inf:
            self._unreported = self.new_usage()
            self._stop_by = clock.now() + CLOSE_SECONDS
            self._send(Stop())

    def has_ended(self, now: float) -> bool:
        """Or should have, by now."""
        return self._child.process.poll() is not None or now > self._stop_by

    def overdue_calls(self, now: float) -> dict[int, float]:
        """When each call that has overrun began, by its chunk."""
        if self._spec.timeout is None:
            return {}
        limit = self._spec.timeout + (CANCEL_SECONDS if self._is_async() else 0)
        starts = {number: self._call_start(number) for number in self._chunks}
        return {number: start for number, start in starts.items() if start and now - start > limit}

    def take_back_unstarted(self, now: float) -> None:
        if now > self._take_back_at:
            self._take_back_at = math.inf
            for number in self._chunks:
                self._record(self._progress.read(number))
                self._scheduler.take_back(number, now)

    def pass_on_cancellations(self) -> None:
        for number in self._chunks:
            for job in self._scheduler.cancelled_in(number):
                self._cancellations.add(job)

    def kill(self, *, overdue: dict[int, float] | None = None) -> None:
        """End it and its children. Only the calls that are `overdue` are charged."""
        self._end()
        for number, start in (overdue or {}).items():
            # The call may have ended between the look and the kill.
            if number in self._chunks and self._call_start(number) == start:
                # An async call that will not be cancelled may be the victim of another.
                is_shared = self._is_async() and len(self._chunks) > 1
                self._blame(number, timeout_error(self._spec), is_shared=is_shared, kind="timeout")
        self._release()

    def reap(self) -> bool:
        """Charge the calls during which it died. False if it had none."""
        self._end()
        error = f"The worker process died during the call ({self.how_it_ended()})"
        had_calls = bool(self._chunks)
        for number in filter(self._call_start, self._chunks):
            self._blame(number, error, is_shared=len(self._chunks) > 1)
        self._release()
        return had_calls

    def how_it_ended(self) -> str:
        code = self._child.process.returncode
        if code >= 0xC000_0000:
            return f"{_WINDOWS_CRASHES.get(code, 'a crash')}, 0x{code:X}"
        if code >= 0:
            return f"exit code {code}"
        with suppress(ValueError):
            return signal.Signals(-code).name
        return f"signal {-code}"

    def new_usage(self) -> Usage:
        """CPU since the last call, and memory now."""
        if not self.is_ready or self._stop_by < math.inf:
            usage, self._unreported = self._unreported, Usage()
            return usage
        before, self._usage = self._usage, tree_usage(self._child.process.pid)
        return Usage(
            max(0.0, self._usage.cpu - before.cpu),
            max(0.0, self._usage.cpu_wait - before.cpu_wait),
            self._usage.memory,
        )

    def _read(self) -> None:
        finished = []
        for message in self._receive():
            if isinstance(message, Finished):
                del self._chunks[message.number]
                self._record(message)
                finished.append(message.number)
                if self._spec.is_serial:
                    self.calls_left -= len(message)
            elif isinstance(message, JobProgress):
                self._scheduler.note_progress(message.by_job)
            elif isinstance(message, Sampled):
                self._on_report(message)
            else:
                if not self._has_loaded:  # Loading is no message's cost.
                    self._usage, self._has_loaded = tree_usage(self._child.process.pid), True
                self.is_ready, self.ready_at = isinstance(message, Ready), clock.now()
                self.is_retiring |= not self.is_ready
                self._on_report(message)
        self._scheduler.close(finished, clock.now())
        if self.is_retiring or (self.calls_left <= 0 and not self._chunks):
            self.retire()

    def _record(self, finished: Finished) -> None:
        for results in finished.read(skip=self._recorded):
            self._scheduler.record(finished.number, results)
        if self._spec.is_serial:
            self._recorded = len(finished)

    def _blame(self, number: int, error: str, *, is_shared: bool, kind: str = "") -> None:
        took = clock.now() - self._call_start(number)
        self._scheduler.fail(number, error, kind, took, is_shared=is_shared)

    def _is_async(self) -> bool:
        return self._spec.is_async or self._progress.is_async

    def _call_start(self, number: int) -> float:
        """Zero between calls."""
        return self._progress.call_start if self._spec.is_serial else self._chunks[number]

    def _end(self) -> None:
        system.kill_tree(self._child.process)
        self._child.process.wait()
        self._read()
        for number in self._chunks if self._spec.is_serial else ():
            self._record(self._progress.read(number))

    def _release(self) -> None:
        self._scheduler.close(list(self._chunks), clock.now())
        self._hang_up()
        self._progress.release()
        self._cancellations.release()
        self._child.release()

    def _send(self, *messages: object) -> None:
        is_flushed = self._channel.send(*messages)
        if not self._has_hung_up:
            self._loop.watch_writes(self._channel.socket, not is_flushed)

    def _receive(self) -> list[ToRunner]:
        """All that has arrived."""
        messages: list[ToRunner] = []
        if self._has_hung_up:
            return messages
        self._loop.watch_writes(self._channel.socket, not self._channel.flush())
        try:
            while (more := self._channel.read()) is not None:
                messages += more
        except EOFError:
            self._hang_up()
            self._stop_by = min(self._stop_by, clock.now() + CLOSE_SECONDS)
        return messages

    def _hang_up(self) -> None:
        if not self._has_hung_up:
            self._has_hung_up = True
            self._loop.unwatch(self._channel.socket)
