"""Single values that msgspec does not know, as those that it does."""

import sys
from collections import deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

PLAIN = frozenset({str, int, float, bool, type(None)})
NATIVE = (bytes, bytearray, memoryview, datetime, date, time, timedelta, UUID, Decimal)
"""msgspec writes these as text, and reads them back when it is told which to expect."""

_TEXT_MODULES = ("ipaddress", "fractions", "zoneinfo")


def is_text_form(cls: type) -> bool:
    """It is made from its own `str`."""
    return issubclass(cls, PurePath | complex) or cls.__module__ in _TEXT_MODULES


def is_secret(cls: type) -> bool:
    return hasattr(cls, "get_secret_value")


def is_numpy_number(cls: type) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(cls, numpy.integer | numpy.floating | numpy.bool_)


def simplify(value: Any) -> Any:
    """Raises `TypeError` for a type that is not known here."""
    cls = type(value)
    # Not `str(value)`, which a subclass may answer with itself, or with something else.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, bytes):
        return bytes(memoryview(value))
    if is_numpy_number(cls) and type(number := value.item()) is not cls:
        return number
    if is_text_form(cls) or cls.__module__.startswith("pydantic"):
        return str(value)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, datetime):
        if value == (moment := datetime.combine(value.date(), value.timetz())):
            return moment
    elif isinstance(value, date):
        return date(value.year, value.month, value.day)
    raise TypeError(f"{cls.__name__} is not a type that can travel")


def base_of(cls: type) -> type | None:
    """The type that a class is built from, as `cls(value)`, if it is known here."""
    if is_text_form(cls):
        return str
    if is_numpy_number(cls):
        return type(cls(0).item())
    return next((base for base in (str, int, float, bytes) if issubclass(cls, base)), None)
