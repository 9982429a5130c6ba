"""A job, as a program outside the pipeline holds it."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from duto.api.receiving import body_reader
from duto.control import jobs
from duto.control.jobs import Jobs, JobStatus
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.model.checks import Seconds, check_number, in_seconds
from duto.model.envelope import Envelope
from duto.model.jobs import JobRecord
from duto.system import clock

SILENCE_SECONDS = 1.0
"""How long past its timeout a wait lasts when the broker does not answer."""
INTERRUPT_SECONDS = 0.25
"""On Windows, Ctrl-C cannot interrupt a wait on a lock."""


class Job:
    """A message, with all that comes of it. Made by `Pipe.submit` and `Pipeline.job`."""

    def __init__(self, id: str, store: Jobs) -> None:
        self.id = id
        self._store = store

    def __repr__(self) -> str:
        return f"<duto.Job {self.id}>"

    def status(self) -> JobStatus:
        """Its state and progress, without waiting."""
        return jobs.status_of(self._store.require(self.id))

    def cancel(self) -> bool:
        """Remove its messages, and discard what its running calls give. False if it had ended."""
        self._store.require(self.id)
        return bool(self._store.cancel([self.id]))

    def result(self, timeout: Seconds | None = None) -> Any:
        """Wait for its end, and give the one reply, or `None` if there is none.

        Raises `JobFailed` if it has a dead letter or was cancelled, or else `JobTimeout`.
        """
        return jobs.only_one(self.id, self.results(timeout))

    def results(self, timeout: Seconds | None = None) -> list[Any]:
        """As `result`, with every reply, depth-first."""
        record = None
        _checked(timeout)
        with self._unless_elsewhere():
            record = self._wait(timeout)
        if record is None and self._store.may_be_elsewhere and self._store.read(self.id):
            record = self._wait(timeout)
        return self._bodies(jobs.replies_of(self.id, record))

    async def aresult(self, timeout: Seconds | None = None) -> Any:
        """As `result`, without blocking the event loop."""
        return jobs.only_one(self.id, await self.aresults(timeout))

    async def aresults(self, timeout: Seconds | None = None) -> list[Any]:
        """As `results`, without blocking the event loop."""
        import asyncio  # Slow to import, and most programs never need it.

        record = None
        _checked(timeout)
        with self._unless_elsewhere():
            record = await self._await(timeout)
        if record is None and self._store.may_be_elsewhere:
            is_known = await asyncio.to_thread(self._store.read, self.id)
            record = await self._await(timeout) if is_known else None
        return await asyncio.to_thread(self._bodies, jobs.replies_of(self.id, record))

    def _unless_elsewhere(self) -> suppress:
        """While a job is still in the outbox, its store need not even exist."""
        return suppress(*[UsageError] * self._store.may_be_elsewhere)

    async def _await(self, timeout: Seconds | None) -> JobRecord | None:
        import asyncio

        from duto.api.waiting import timed_out, waiter_for

        seconds = _checked(timeout)
        limit = asyncio.timeout(None if timeout is None else seconds + SILENCE_SECONDS)
        try:
            async with limit:
                return await asyncio.wrap_future(waiter_for(self._store.url).add(self.id, seconds))
        except TimeoutError:
            raise timed_out(self.id, seconds) from None

    def _wait(self, timeout: Seconds | None) -> JobRecord | None:
        from duto.api.waiting import timed_out, waiter_for

        seconds = _checked(timeout)
        deadline = clock.now() + seconds + SILENCE_SECONDS
        future = waiter_for(self._store.url).add(self.id, seconds)
        try:
            while not future.done():
                if clock.now() > deadline:
                    raise timed_out(self.id, seconds)
                with suppress(TimeoutError):
                    future.exception(INTERRUPT_SECONDS)
            return future.result()
        finally:
            future.cancel()

    def _bodies(self, replies: list[Envelope]) -> list[Any]:
        if not (replies and (groups := replies[0].groups)):
            return []
        return list(map(reply_reader(self._store.locator, groups[0].join), replies))


def reply_reader(locator: Locator, pipe: str) -> Callable[[Envelope], Any]:
    return body_reader(locator, locator.locate(pipe))


def _checked(timeout: Seconds | None) -> float:
    if timeout is None:
        return math.inf
    check_number("timeout", seconds := in_seconds(timeout), zero=True)
    return seconds
