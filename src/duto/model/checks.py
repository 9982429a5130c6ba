"""Refusing bad option values in words that name the option and what it takes."""

import math
import re
from datetime import timedelta
from typing import overload

from duto.errors import MAX_SECONDS, UsageError

MAX_PIPE_NAME = 80
_PIPE_NAME = re.compile(rf"[a-zA-Z0-9][a-zA-Z0-9_.-]{{0,{MAX_PIPE_NAME - 1}}}")

Seconds = float | timedelta


@overload
def in_seconds(span: Seconds) -> float: ...
@overload
def in_seconds(span: Seconds | None) -> float | None: ...
def in_seconds(span: Seconds | None) -> float | None:
    """What is no timedelta is left for `check_number`."""
    return span.total_seconds() if isinstance(span, timedelta) else span


def check_pipe_name(name: object) -> str:
    if not isinstance(name, str) or not _PIPE_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r:.100} is not a pipe name. Use 1 to 80 of a-z A-Z 0-9 _ . -, "
            "starting with a letter or digit."
        )
    return name


def check_whole(option: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        span = f"{least} or more" if most == math.inf else f"from {least} to {most:,}"
        raise UsageError(f"{option} must be a whole number, {span}, not {value!r:.100}.")


def check_number(option: str, value: object, *, zero: bool, unit: str = "seconds") -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 <= value <= MAX_SECONDS
        or not (value or zero)
    ):
        raise UsageError(
            f"{option} must be a number of {unit}, {'from' if zero else 'above'} 0 and up to "
            f"{MAX_SECONDS:,}, not {value!r:.100}."
        )
