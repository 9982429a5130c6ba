"""Queries that may read a whole pipe. Viewers share them, and see their progress."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Generator, Hashable
from contextlib import asynccontextmanager, closing
from typing import Any, TypeVar

from duto.dashboard.pacing import LEAST_SECONDS, in_thread

T = TypeVar("T")
Steps = Generator[T, None, None]
"""Each is all that has been found so far."""

WAIT_SECONDS = 0.5
"""A request then gets what has been found so far."""
REST_FACTOR = 10
"""A search is repeated after this many times what it took."""
HURRIED_REST_FACTOR = 2
ABANDONED_SECONDS = 10.0
MOST_KEPT = 8


class _Search:
    def __init__(self, steps: Callable[[], Steps[Any]], earlier: "_Search | None") -> None:
        self.latest: Any = None
        self.earlier = earlier
        """The last that ended. It is shown meanwhile."""
        self.asked_at = time.monotonic()
        self.ended_at, self.took = math.inf, 0.0
        self.is_stopped = False
        self.future = in_thread(lambda: self._run(steps))

    def _run(self, steps: Callable[[], Steps[Any]]) -> None:
        started_at = time.monotonic()
        try:
            with closing(steps()) as results:
                for self.latest in results:
                    self.is_stopped |= time.monotonic() > self.asked_at + ABANDONED_SECONDS
                    if self.is_stopped:
                        return
        finally:
            self.ended_at, self.earlier = time.monotonic(), None
        self.took = self.ended_at - started_at


class Searches:
    """Used from the event loop only."""

    def __init__(self) -> None:
        self._searches: dict[Hashable, _Search] = {}
        self._changes_alone = 0

    async def get(
        self,
        key: Hashable,
        steps: Callable[[], Steps[T]],
        *,
        least_rest: float = 0.0,
        hurry: bool = False,
    ) -> tuple[T | None, bool]:
        """The latest result, and whether it is the last. With `hurry`, it is known to be old."""
        if self._changes_alone:
            return None, False
        now, search = time.monotonic(), self._searches.pop(key, None)
        if search is None or search.is_stopped or now > search.asked_at + ABANDONED_SECONDS:
            search = _Search(steps, None)
        elif search.future.done():
            rest = search.took * (HURRIED_REST_FACTOR if hurry else REST_FACTOR)
            if now > search.ended_at + max(LEAST_SECONDS, least_rest, rest):
                search = _Search(steps, search)
        search.asked_at, self._searches[key] = now, search
        for oldest in list(self._searches)[:-MOST_KEPT]:
            self._searches.pop(oldest).is_stopped = True
        await asyncio.wait([search.future], timeout=WAIT_SECONDS)
        shown = search if search.future.done() else search.earlier or search
        if shown.future.done():
            shown.future.result()
        return shown.latest, shown.future.done() and not shown.is_stopped

    def latest(self, key: Hashable) -> Any:
        """With no new search. `None` if there is none that anyone is watching."""
        search = self._searches.get(key)
        if search is None or time.monotonic() > search.asked_at + ABANDONED_SECONDS:
            return None
        return (search.earlier or search).latest

    @asynccontextmanager
    async def set_aside(self, patience: float) -> AsyncIterator[None]:
        """For a change, which those who ask next must see.

        With any `patience`, no search runs meanwhile: a plain queue hides what is being read.
        """
        self._changes_alone += bool(patience)
        try:
            if patience and (stopping := self._stop_all()):
                await asyncio.wait(stopping, timeout=patience)
            yield
        finally:
            self._changes_alone -= bool(patience)
            self._stop_all()

    def _stop_all(self) -> list[asyncio.Future[None]]:
        searches, self._searches = self._searches.values(), {}
        for search in searches:
            search.is_stopped = True
        return [search.future for search in searches]
