"""What passes between a runner and the calls of jobs: cancellations one way, progress the other."""

import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import msgspec

from duto.model.jobs import job_of
from duto.model.records import Delivery
from duto.system import clock

REPORT_SECONDS = 0.2
CANCEL_POLL_SECONDS = 0.1
_SLOTS = 16_384
CANCELLATION_BYTES = 8 * (1 + _SLOTS)

Figures = tuple[float, float | None]


class Cancellations:
    """The latest, as a ring in shared memory, which a worker can read in the middle of a call."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._words = memoryview(memory)[-CANCELLATION_BYTES:].cast("Q")
        """How many were ever added, and then the digests of their jobs."""
        self._seen: tuple[int, set[int]] = 0, set()

    def add(self, job: str) -> None:
        if job not in self:
            self._words[1 + self._words[0] % _SLOTS] = digest = _digest(job)
            self._words[0] += 1
            if self._words[0] % _SLOTS:  # Spares the writer from reading the ring again.
                self._seen[1].add(digest)
                self._seen = self._words[0], self._seen[1]

    def __contains__(self, job: str) -> bool:
        if (count := self._words[0]) != self._seen[0]:
            self._seen = count, set(self._words[1 : 1 + min(count, _SLOTS)])
        return bool(count) and _digest(job) in self._seen[1]

    def release(self) -> None:
        self._words.release()


def _digest(job: str) -> int:
    return int.from_bytes(blake2b(job.encode(), digest_size=8).digest())


class JobLink:
    """A worker's end. It is inert until it is connected, as in a test."""

    def __init__(self) -> None:
        self._cancellations: Cancellations | tuple[()] = ()
        self._send: Callable[[dict[str, str]], object] | None = None
        self._unsent: dict[str, Figures] = {}
        self._lock = threading.Lock()
        self._is_reporting = False
        self._tasks: dict[Any, Sequence[Delivery]] = {}
        self._poll: Any = None

    def connect(self, memory: mmap.mmap, send: Callable[[dict[str, str]], object]) -> None:
        self._cancellations, self._send = Cancellations(memory), send

    def is_cancelled(self, job: str | None) -> bool:
        return job is not None and job in self._cancellations

    def are_cancelled(self, deliveries: Iterable[Delivery]) -> bool:
        return all(self.is_cancelled(job_of(delivery.envelope)) for delivery in deliveries)

    def report(self, jobs: set[str], figures: Figures) -> None:
        """The first goes at once, in case the call then holds the GIL. A thread sends the rest."""
        if not jobs or self._send is None:
            return
        with self._lock:
            self._unsent |= dict.fromkeys(jobs, figures)
            was_reporting, self._is_reporting = self._is_reporting, True
        if not was_reporting:
            self.flush()
            threading.Thread(target=self._report_until_quiet, daemon=True).start()

    def flush(self) -> None:
        if self._is_reporting and self._send:
            with self._lock:
                if unsent := self._unsent:
                    self._unsent = {}
                    self._send({job: msgspec.json.encode(f).decode() for job, f in unsent.items()})

    def _report_until_quiet(self) -> None:
        while True:
            clock.sleep(REPORT_SECONDS)
            with self._lock:
                if not self._unsent:
                    self._is_reporting = False
                    return
            self.flush()

    @contextmanager
    def cancelling(self, task: Any, deliveries: Sequence[Delivery]) -> Iterator[None]:
        """Cancel an asyncio task if the jobs of these messages are cancelled meanwhile."""
        self._tasks[task] = deliveries
        self._poll = self._poll or self._poll_later(task)
        try:
            yield
        finally:
            self._tasks.pop(task, None)

    def _poll_later(self, task: Any) -> Any:
        return task.get_loop().call_later(CANCEL_POLL_SECONDS, self._cancel_tasks)

    def _cancel_tasks(self) -> None:
        for task in [task for task, given in self._tasks.items() if self.are_cancelled(given)]:
            del self._tasks[task]
            task.cancel()
        self._poll = self._poll_later(next(iter(self._tasks))) if self._tasks else None
