"""Reading and sweeping a pipe a page at a time, so that runners carry on meanwhile."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from duto.brokers.interface import Store
from duto.model.envelope import Envelope
from duto.model.jobs import is_job
from duto.model.records import DeadLetter

State = Literal["ready", "delayed", "held", "dead", "in_flight", "not_due"]
"""The last two are only read. Those that are `not_due` are delayed too."""
Cursor = Any
"""Where a store's next page starts. It is None before the first page, and after the last."""


class PagedStore(Store):
    @abstractmethod
    def _page(self, pipe: str, state: State, after: Cursor) -> tuple[list[Any], Cursor]:
        """Dead letters, or for another state envelopes. Of the delayed, only those that are due."""

    @abstractmethod
    def _sweep_page(
        self, pipe: str, state: State, ids: set[str] | None, after: Cursor, *, revive: bool
    ) -> tuple[int, Cursor]:
        """Remove or revive those of a page's messages that have these ids, or all. Counts them."""

    @abstractmethod
    def _correct_page(self, pipe: str, corrected: Envelope, after: Cursor) -> tuple[int, Cursor]:
        """Replace and revive the dead letter with this id, if it is on this page."""

    @abstractmethod
    def _discard_groups(self, pipe: str) -> bool:
        """Discard some of the groups that a join's pipe waits for. False if there were none."""

    def peek(self, pipe: str) -> Iterator[Envelope]:
        for state in ("ready", "delayed", "held"):
            yield from self._read(pipe, state)

    def unready(self, pipe: str) -> Iterator[tuple[Envelope, Literal["in_flight", "delayed"]]]:
        yield from ((envelope, "in_flight") for envelope in self._read(pipe, "in_flight"))
        yield from ((envelope, "delayed") for envelope in self._read(pipe, "not_due"))

    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        return self._read(pipe, "dead")

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        # Held ones go first, as removing a key's oldest message would move them.
        removed = sum(self._sweep(pipe, state, ids) for state in ("held", "delayed", "ready"))
        while ids is None and self._discard_groups(pipe):
            pass
        return removed

    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._sweep(pipe, "dead", ids, revive=True)

    def retry_dead_as(self, pipe: str, corrected: Envelope) -> bool:
        after = None
        while True:
            count, after = self._correct_page(pipe, corrected, after)
            if count or after is None:
                return count > 0

    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._sweep(pipe, "dead", ids)

    def _read(self, pipe: str, state: State) -> Iterator[Any]:
        after = None
        while True:
            page, after = self._page(pipe, state, after)
            yield from page
            if after is None:
                return

    def _sweep(
        self, pipe: str, state: State, ids: Sequence[str] | None, *, revive: bool = False
    ) -> int:
        wanted = None if ids is None else set(ids)
        count, after = 0, None
        most = math.inf if wanted is None or any(map(is_job, wanted)) else len(wanted)
        while count < most:
            swept, after = self._sweep_page(pipe, state, wanted, after, revive=revive)
            count += swept
            if after is None:
                break
        return count
