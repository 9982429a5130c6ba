"""One worker process, as its runner holds it."""

import math
import selectors
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from duto import system
from duto.model.records import Delivery, Lease
from duto.runner.event_loop import EventLoop
from duto.system import clock
from duto.system.channel import start_child
from duto.system.resources import Usage, tree_usage
from duto.worker.protocol import SHARED_BYTES, Assignment, Progress, Stop, ToRunner

CLOSE_SECONDS = 10.0
"""How long a filter's `close` may take."""
_WINDOWS_CRASHES = {0xC000_0005: "access violation", 0xC000_00FD: "stack overflow"}


@dataclass(slots=True)
class Task:
    """A chunk that a worker has."""

    deliveries: list[Delivery]
    lease: Lease
    sent_at: float
    deadline: float
    is_alone: bool
    recorded: int = 0
    """How many outcomes were read from the progress before the chunk's end."""
    recorded_seconds: float = 0.0
    is_taken_back: bool = False


class WorkerProcess:
    def __init__(
        self,
        assignment: Assignment,
        loop: EventLoop,
        on_event: Callable[["WorkerProcess"], None],
        calls_left: float,
    ) -> None:
        self._child = start_child("duto.worker", assignment.filter, ToRunner, SHARED_BYTES)
        self.progress = Progress(self._child.memory)
        self.tasks: dict[int, Task] = {}
        self.calls_left = calls_left
        self.is_ready = False
        self.is_retiring = False
        self.stop_by = math.inf
        self.has_hung_up = False
        self._usage = Usage()
        self._selector = loop.selector
        self._child.channel.socket.setblocking(False)
        # Only the selector keeps the handler: as a cycle, a dead worker would keep its messages.
        self._selector.register(
            self._child.channel.socket, selectors.EVENT_READ, lambda: on_event(self)
        )
        self.send(assignment)

    @property
    def has_ended(self) -> bool:
        return self._child.process.poll() is not None

    def send(self, *messages: object) -> None:
        self._watch(is_flushed=self._child.channel.send(*messages))

    def read(self) -> list[ToRunner]:
        """All that has arrived."""
        messages: list[ToRunner] = []
        if self.has_hung_up:
            return messages
        self._watch(is_flushed=self._child.channel.flush())
        try:
            while (more := self._child.channel.read()) is not None:
                messages += more
        except EOFError:
            self._hang_up()
            self.stop_by = min(self.stop_by, clock.now() + CLOSE_SECONDS)
        return messages

    def stop(self) -> None:
        if self.stop_by == math.inf:
            self.stop_by = clock.now() + CLOSE_SECONDS
            self.send(Stop())

    def kill(self) -> None:
        """End it and its children. What it had said can still be read."""
        system.kill_tree(self._child.process)
        self._child.process.wait()

    def release(self) -> None:
        self._hang_up()
        self.progress.release()
        self._child.release()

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
        before, self._usage = self._usage, tree_usage(self._child.process.pid)
        return Usage(
            max(0.0, self._usage.cpu - before.cpu),
            max(0.0, self._usage.cpu_wait - before.cpu_wait),
            self._usage.memory,
        )

    def _watch(self, *, is_flushed: bool) -> None:
        events = selectors.EVENT_READ | (0 if is_flushed else selectors.EVENT_WRITE)
        if not self.has_hung_up:
            key = self._selector.get_key(self._child.channel.socket)
            self._selector.modify(key.fileobj, events, key.data)

    def _hang_up(self) -> None:
        if not self.has_hung_up:
            self.has_hung_up = True
            self._selector.unregister(self._child.channel.socket)
