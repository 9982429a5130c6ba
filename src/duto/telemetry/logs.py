"""Log lines on standard error, tagged with the filter and trace that they came from."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any
from weakref import WeakSet

import msgspec

from duto.model.records import Delivery
from duto.model.text import printable, storable

FORMATS = ("text", "json")
MAX_LINE_CHARACTERS = 100_000

current_delivery: ContextVar[Delivery | None] = ContextVar("duto_delivery", default=None)
"""What the present call was given, unless that is a batch."""

_STANDARD = {*vars(logging.LogRecord("", 0, "", 0, "", (), None)), "message", "asctime"}
_TAGS = ("duto_filter", "duto_trace")
_repeats: WeakSet[logging.LogRecord] = WeakSet()


class _Tagger:
    """A record factory on top of another."""

    def __init__(self, make_plain: Callable[..., logging.LogRecord], name: str | None) -> None:
        self.make_plain = make_plain
        self._filter_name = name

    def __call__(self, *arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = self.make_plain(*arguments, **keywords)
        delivery = current_delivery.get()
        vars(record).update(
            duto_filter=self._filter_name, duto_trace=delivery and delivery.envelope.trace
        )
        return record


def tag_records(filter_name: str | None = None) -> None:
    """Give every record of this process `duto_filter` and `duto_trace`, for any handler to use.

    It is called again once users' code has loaded, since that may have replaced the factory.
    """
    factory = logging.getLogRecordFactory()
    make_plain = factory.make_plain if isinstance(factory, _Tagger) else factory
    logging.setLogRecordFactory(_Tagger(make_plain, filter_name))


tag_records()


def mark_repeat(record: logging.LogRecord) -> None:
    """Duto's text format then leaves out its traceback, which the reader has seen."""
    _repeats.add(record)


def show(logger: logging.Logger, log_format: str) -> logging.Handler | None:
    """Print what a logger is given, unless the user has set up logging of their own."""
    if logger.hasHandlers():
        return None
    handler = _Handler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logger.addHandler(handler)
    if logger.level == logging.NOTSET or logger is logging.root:
        logger.setLevel(logging.INFO)
    return handler


def shield(logger: logging.Logger) -> None:
    """Keep a logger of Duto's working, and harmless, whatever set-up users' code has given it."""
    logger.disabled = False  # By default, `dictConfig` disables every logger that it does not name.

    def make_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        try:
            record = type(logger).makeRecord(logger, *arguments, **keywords)
        except Exception:
            record = logging.LogRecord(*arguments[:8])
        for tag in _TAGS:
            vars(record).setdefault(tag, None)
        return record

    def handle(record: logging.LogRecord) -> None:
        try:
            type(logger).handle(logger, record)
        except Exception as error:
            write_line(f"{_Text().format(record)} (a log handler raised {type(error).__name__})")

    vars(logger).update(makeRecord=make_record, handle=handle)


def write_line(line: str) -> None:
    """To standard error, even if users' code has closed or broken `sys.stderr`."""
    try:
        # Looked up each time, because a progress bar takes standard error over.
        sys.stderr.write(line + "\n")
    except Exception:
        with suppress(OSError):
            os.write(2, line.encode(errors="backslashreplace") + b"\n")
    else:
        with suppress(Exception):
            sys.stderr.flush()


def _tags(record: logging.LogRecord) -> dict[str, str]:
    tags = {name: getattr(record, f"duto_{name}", None) for name in ("filter", "trace")}
    return {name: value for name, value in tags.items() if value}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            write_line(self.format(record))
        except Exception:
            self.handleError(record)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%H:%M:%S")]
        if record.levelno != logging.INFO:
            words.append(record.levelname)
        # Duto's own lines name their filter and message.
        if record.name != "duto" and (tags := _tags(record)):
            words.append(f"[{' '.join(tags.values())}]")
        text = record.getMessage() if record in _repeats else super().format(record)
        return printable(" ".join([*words, text]))


class _Json(logging.Formatter):
    def __init__(self) -> None:
        import json  # Only here, to keep the start quick.

        super().__init__()
        # ASCII, since on Windows a redirected standard error is not UTF-8.
        self._encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "logger": record.name,
            "message": storable(super().format(record), MAX_LINE_CHARACTERS),
        }
        line = msgspec.to_builtins(fields | _tags(record))
        for key, value in vars(record).items():
            if key not in _STANDARD and key not in _TAGS:
                is_taken = key in fields or key in ("filter", "trace")
                line[f"extra_{key}" if is_taken else str(key)] = self._plain(value)
        return self._encode(line)

    def _plain(self, value: object) -> object:
        """A value that JSON cannot hold must not cost the line."""
        with suppress(Exception):
            plain = msgspec.to_builtins(value, enc_hook=str, str_keys=True)
            if len(self._encode(plain)) <= MAX_LINE_CHARACTERS:
                return plain
        with suppress(Exception):
            return storable(str(value), MAX_LINE_CHARACTERS)
        return f"<{type(value).__name__}>"
