"""The messages and the three filters, which every contender calls."""

import os
import time
from pathlib import Path

LAST = "last".ljust(100, "x")
_LAST_AT_THIRD = LAST.upper()[::-1]
_has_started = False


def inputs(count):
    return [f"message {number} ".ljust(100, "x") for number in range(count - 1)] + [LAST]


def expected(text):
    return text.upper()[::-1].replace("X", "y")


def first(text):
    global _has_started
    if not _has_started:
        _has_started = True
        _mark("started")
    return text.upper()


def second(text):
    return text[::-1]


def third(text):
    if text == _LAST_AT_THIRD:
        _mark("ending")
    return text.replace("X", "y")


# Each filter, with the pipe it reads and the pipe it writes.
HOPS = [(first, "one", "two"), (second, "two", "three"), (third, "three", "done")]


def marks(name):
    """The times at which workers left this mark."""
    return [float(path.name.removeprefix(name)) for path in _folder().glob(f"{name}*")]


def _mark(name):
    (_folder() / f"{name}{time.monotonic()}").touch()


def _folder():
    return Path(os.environ["BENCH_FOLDER"])
