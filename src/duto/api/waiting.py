"""One thread and one connection that wait for all of a process's jobs on a store."""

import math
import os
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from typing import NamedTuple

from duto.control.outcomes import OutcomeReader, Outcomes
from duto.errors import JobTimeout
from duto.model.jobs import JobRecord
from duto.system import clock
from duto.system.wakeup import Wakeup

LINGER_SECONDS = 30.0
"""How long the thread and its connection stay with nothing to wait for."""


class _Wait(NamedTuple):
    id: str
    timeout: float
    deadline: float


_Waits = dict[Future[JobRecord | None], _Wait]


class Waiter:
    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._waits: _Waits = {}
        self._added_at = 0.0
        self._is_closing = False
        self._thread: tuple[threading.Thread, Wakeup] | None = None

    def add(self, id: str, timeout: float) -> Future[JobRecord | None]:
        """For when the job no longer runs. Cancel the future to stop waiting."""
        future: Future[JobRecord | None] = Future()
        with self._lock:
            self._added_at, self._is_closing = clock.now(), False
            self._waits[future] = _Wait(id, timeout, self._added_at + timeout)
            if self._thread is None:
                wakeup = Wakeup()
                thread = threading.Thread(
                    target=self._serve, args=(wakeup,), name="duto-jobs", daemon=True
                )
                thread.start()
                self._thread = thread, wakeup
            self._thread[1].set()
        return future

    def close(self) -> None:
        """Drop the connection now or, if others are waiting, when they have finished."""
        with self._lock:
            self._is_closing, running = True, self._thread
            is_in_use = not all(future.done() for future in self._waits)
            if running:
                running[1].set()
        if running and not is_in_use:
            running[0].join(1)

    def _serve(self, wakeup: Wakeup) -> None:
        try:
            with closing(OutcomeReader(self._url)) as reader:
                while (waits := self._open_waits(wakeup)) is not None:
                    if waits:
                        outcomes = reader.read(list({wait.id: 0 for wait in waits.values()}))
                        self._settle(
                            waits, outcomes, -math.inf if reader.is_behind else clock.now()
                        )
                    deadlines = [wait.deadline for f, wait in waits.items() if not f.done()]
                    reader.wait(self._added_at, min(deadlines, default=math.inf), wakeup.reader)
        except Exception as error:
            with self._lock:
                waits, self._waits = self._waits, {}
                if self._thread and self._thread[1] is wakeup:
                    self._thread = None
            for future in waits:
                with suppress(InvalidStateError):
                    future.set_exception(error)
        finally:
            wakeup.close()

    def _open_waits(self, wakeup: Wakeup) -> _Waits | None:
        """`None` when the thread is to end."""
        with self._lock:
            wakeup.clear()
            self._waits = {f: wait for f, wait in self._waits.items() if not f.done()}
            is_stale = self._is_closing or clock.now() - self._added_at > LINGER_SECONDS
            if self._waits or not is_stale:
                return dict(self._waits)
            self._thread = None
            return None

    def _settle(self, waits: _Waits, outcomes: Outcomes, now: float) -> None:
        for future, wait in waits.items():
            if wait.id in outcomes:
                with suppress(InvalidStateError):
                    future.set_result(outcomes[wait.id])
            elif now >= wait.deadline:
                with suppress(InvalidStateError):
                    future.set_exception(timed_out(wait.id, wait.timeout))


def timed_out(id: str, timeout: float) -> JobTimeout:
    return JobTimeout(
        f"Job {id} gave no result in {timeout:g} s, and was not cancelled. Wait again, or see "
        "whether a runner is at work with `duto status`."
    )


_waiters: dict[tuple[int, str], Waiter] = {}


def waiter_for(url: str) -> Waiter:
    """By process too, since a fork has none of its parent's threads."""
    key = os.getpid(), url
    return _waiters.get(key) or _waiters.setdefault(key, Waiter(url))
