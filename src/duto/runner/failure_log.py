"""Logging a filter's first failures at once, then one now and then, so a flood stays readable."""

import logging
from collections.abc import Callable

from duto.model.records import Delivery
from duto.model.text import one_line, printable

log = logging.getLogger("duto")

LOGGED_AT_ONCE = 10
LOG_SECONDS = 5.0


class FailureLog:
    def __init__(self, filter_name: str, now: Callable[[], float]) -> None:
        self._filter_name = filter_name
        self._now = now
        self._has_shown_traceback = False
        self._allowance = float(LOGGED_AT_ONCE)
        self._updated_at = now()
        self._unlogged = 0

    def add(self, level: int, delivery: Delivery, what: str, error: str, traceback: str) -> None:
        before, self._updated_at = self._updated_at, self._now()
        earned = (self._updated_at - before) / LOG_SECONDS
        self._allowance = min(self._allowance + earned, LOGGED_AT_ONCE)
        if self._allowance < 1:
            self._unlogged += 1
            return
        self._allowance -= 1
        text = f"{self._filter_name}: {one_line(delivery.envelope.id)} {what}: {one_line(error)}"
        if self._unlogged:
            text += f" ({self._unlogged:,} more since the last line)"
        if traceback and not self._has_shown_traceback:
            self._has_shown_traceback = True
            text += "\n" + printable(traceback)
        self._unlogged = 0
        log.log(level, "%s", text)
