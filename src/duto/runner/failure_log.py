"""Logging a filter's first failures at once, and counting a flood, so that it stays readable."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Hashable

from duto.model.records import Delivery
from duto.model.text import counted, one_line, printable
from duto.telemetry import tracebacks
from duto.telemetry.logs import mark_repeat

log = logging.getLogger("duto")

LOGGED_AT_ONCE = 10
NEW_KINDS_AT_ONCE = 50
LOG_SECONDS = 5.0
COUNT_SECONDS = 3.0
MOST_KINDS = 1000

_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\w*\d\w*""")


class _Allowance:
    def __init__(self, most: int) -> None:
        self._most = most
        self._left = float(most)
        self._updated_at: float | None = None

    def take(self, now: float) -> bool:
        if self._updated_at is not None:
            self._left = min(self._left + (now - self._updated_at) / LOG_SECONDS, self._most)
        self._updated_at = now
        is_allowed = self._left >= 1
        self._left -= is_allowed
        return is_allowed


class _Kinds:
    """The latest that were logged."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, None] = {}

    def __contains__(self, kind: Hashable) -> bool:
        return kind in self._seen

    def add(self, kind: Hashable) -> None:
        self._seen[kind] = None
        if len(self._seen) > MOST_KINDS:
            del self._seen[next(iter(self._seen))]


class _Level:
    """Each has its own limits, so that retries cannot hide dead letters."""

    def __init__(self) -> None:
        self.unlogged = 0
        self.unlogged_since = 0.0
        self._lines = _Allowance(LOGGED_AT_ONCE)
        self._new_kinds = _Allowance(NEW_KINDS_AT_ONCE)
        self._kinds = _Kinds()

    def admits(self, kind: Hashable, now: float) -> bool:
        if self._lines.take(now) or (kind not in self._kinds and self._new_kinds.take(now)):
            self._kinds.add(kind)
            return True
        if not self.unlogged:
            self.unlogged_since = now
        self.unlogged += 1
        return False


class FailureLog:
    def __init__(self, filter_name: str, now: Callable[[], float]) -> None:
        self._filter_name = filter_name
        self._now = now
        self._levels: dict[int, _Level] = defaultdict(_Level)
        self._shown = _Kinds()
        # Trackers group by the template when there is no traceback, so each filter has its own.
        self._prefix = filter_name.replace("%", "%%")

    def add(self, level: int, delivery: Delivery, what: str, error: str, traceback: str) -> None:
        """`logging.ERROR` is for a dead letter."""
        chain = tracebacks.parse(traceback)
        kind = hash(tuple((p.type, p.frames) for p in chain) or _PARTICULARS.sub("", error[:200]))
        state = self._levels[level]
        if not state.admits(kind, self._now()):
            return
        more = f" ({state.unlogged:,} more since the last line)" if state.unlogged else ""
        state.unlogged = 0
        arguments = one_line(delivery.envelope.id), what, one_line(error), more
        record = self._record(level, "%s %s: %s%s", arguments)
        record.duto_trace = delivery.envelope.trace
        if stand_in := tracebacks.rebuild(chain):
            record.exc_info = type(stand_in), stand_in, stand_in.__traceback__
        record.exc_text = printable(traceback) or None  # Formatters print this as it is.
        if kind in self._shown:
            mark_repeat(record)
        self._shown.add(kind)
        _emit(record)

    def report_if_due(self) -> None:
        for level, state in self._levels.items():
            if self._now() - state.unlogged_since >= COUNT_SECONDS:
                self._report(level, state)

    def report(self) -> None:
        """Give the count of whatever has not been logged."""
        for level, state in self._levels.items():
            self._report(level, state)

    def _report(self, level: int, state: _Level) -> None:
        if state.unlogged:
            noun = "more dead letter" if level >= logging.ERROR else "more failed attempt"
            count, state.unlogged = counted(state.unlogged, noun), 0
            _emit(self._record(level, "%s, not logged one by one.", (count,)))

    def _record(self, level: int, template: str, arguments: tuple[str, ...]) -> logging.LogRecord:
        template = f"{self._prefix}: {template}"
        record = log.makeRecord(log.name, level, __file__, 0, template, arguments, None)
        record.duto_filter = self._filter_name
        return record


def _emit(record: logging.LogRecord) -> None:
    if log.isEnabledFor(record.levelno):
        log.handle(record)
