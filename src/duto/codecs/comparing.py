"""Finding where a value that was read back differs from the one that was sent."""

from collections import deque
from collections.abc import Iterable
from datetime import datetime, time
from decimal import Decimal
from typing import Any, NamedTuple

from duto.codecs.custom import Codecs
from duto.codecs.models import is_model, state_of
from duto.codecs.scalars import is_numpy_number

MISSING: Any = object()
SEQUENCES = (list, tuple, set, frozenset, deque)


class Difference(NamedTuple):
    path: str
    sent: Any
    read: Any


def step(key: object) -> str:
    """One part of a path, for an item of a list or dict."""
    return f"[{key!r:.40}]"


def difference(
    sent: Any, read: Any, codecs: Codecs, path: str = "", *, is_loose: bool = False
) -> Difference | None:
    """`is_loose` lets a dict stand for a model, and one kind of sequence for another."""
    try:
        verdict = sent is read or sent == read
        if verdict is True or (is_numpy_number(type(verdict)) and verdict):
            return None
    except Exception:
        pass  # As an array does.
    if codec := codecs.of(type(sent)):
        return None if isinstance(read, codec.cls) else Difference(path, sent, read)
    pairs = _pairs(sent, read, is_loose=is_loose)
    if pairs is None:
        return None if _is_same_scalar(sent, read) else Difference(path, sent, read)
    for name, *pair in pairs:
        if found := difference(pair[0], pair[1], codecs, path + name, is_loose=is_loose):
            return found
    return None


def _pairs(sent: Any, read: Any, *, is_loose: bool) -> Iterable[tuple[str, Any, Any]] | None:
    """What is to be compared within two containers, if they are alike."""
    if is_model(type(sent)):
        if _origin(type(sent)) is not _origin(type(read)):
            return None
        ours, theirs = state_of(sent), state_of(read)
        return ((f".{n}", ours.get(n, MISSING), theirs.get(n, MISSING)) for n in ours | theirs)
    if isinstance(sent, dict):
        if isinstance(read, dict) and sent.keys() == read.keys():
            return ((step(key), value, read[key]) for key, value in sent.items())
        return () if is_loose and is_model(type(read)) else None
    is_alike = type(sent) is type(read) or (is_loose and isinstance(read, SEQUENCES))
    if not (isinstance(sent, SEQUENCES) and is_alike and len(sent) == len(read)):
        return None
    if isinstance(read, set | frozenset) or isinstance(sent, set | frozenset):
        return () if is_loose and all(item in read for item in sent) else None
    return ((step(n), *pair) for n, pair in enumerate(zip(sent, read, strict=True)))


def _origin(cls: type) -> type:
    """`Box` for pydantic's `Box[int]`."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def _is_same_scalar(sent: Any, read: Any) -> bool:
    """For those that `==` holds unequal even to themselves."""
    if isinstance(sent, datetime | time) and isinstance(read, datetime | time):
        return sent.isoformat() == read.isoformat()  # In the hour that daylight saving repeats.
    if isinstance(sent, float | complex | Decimal) and isinstance(read, float | complex | Decimal):
        return str(sent) == str(read)  # NaN.
    return False
