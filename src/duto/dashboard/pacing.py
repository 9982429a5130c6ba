"""Answers that all viewers share, renewed no faster than their cost allows."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from duto.errors import BrokerUnavailable

T = TypeVar("T")

SHARE_OF_TIME = 0.015
"""How much of the time one repeated query may keep the broker and a core busy."""
WEIGHT_OF_WAITING = 0.5
"""Only some of a wait is the broker's work. The rest is the network, or a busy machine."""
LEAST_SECONDS = 0.9
MOST_SECONDS = 15.0
MOST_AT_ONCE = 16


def in_thread(job: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike a pool's thread, one that a frozen broker holds does not delay the exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    future = asyncio.wrap_future(outcome)
    # Those who asked may all have stopped waiting, and asyncio would log an unread error.
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


class _Answer:
    def __init__(self, query: Callable[[], Any], most_seconds: float) -> None:
        self.started_at = time.monotonic()
        self.good_until = math.inf
        self.future = in_thread(lambda: self._timed(query, most_seconds))

    def _timed(self, query: Callable[[], Any], most_seconds: float) -> Any:
        cpu_before = time.thread_time()
        try:
            return query()
        except BrokerUnavailable:
            most_seconds = LEAST_SECONDS
            raise
        finally:
            now, cpu = time.monotonic(), time.thread_time() - cpu_before
            cost = cpu + WEIGHT_OF_WAITING * (now - self.started_at - cpu)
            self.good_until = now + min(max(LEAST_SECONDS, cost / SHARE_OF_TIME), most_seconds)


class Answers:
    """Runs a query once at a time, however many ask. Used from the event loop only."""

    def __init__(self, patience: float, most_seconds: float = MOST_SECONDS) -> None:
        self._patience = patience
        self._most_seconds = most_seconds
        self._answers: dict[Hashable, _Answer] = {}
        self._changed_at = -math.inf

    async def get(self, key: Hashable, query: Callable[[], T]) -> T:
        asked_after = self._changed_at
        try:
            async with asyncio.timeout(self._patience):
                while True:
                    answer = self._current(key, query)
                    await asyncio.wait([answer.future])
                    if answer.started_at >= asked_after:
                        result: T = answer.future.result()
                        return result
        except TimeoutError:
            raise BrokerUnavailable(
                f"The broker has not answered for {self._patience:g} seconds."
            ) from None

    def forget(self) -> None:
        """After a change, which those who ask next must see."""
        self._changed_at = time.monotonic()

    def _current(self, key: Hashable, query: Callable[[], Any]) -> _Answer:
        now = time.monotonic()
        self._answers = {
            known: answer
            for known, answer in self._answers.items()
            if not answer.future.done()
            or (now < answer.good_until and answer.started_at >= self._changed_at)
        }
        if key not in self._answers:
            if sum(not answer.future.done() for answer in self._answers.values()) >= MOST_AT_ONCE:
                raise BrokerUnavailable("Too many queries wait for the broker. Try again shortly.")
            self._answers[key] = _Answer(query, self._most_seconds)
        return self._answers[key]
