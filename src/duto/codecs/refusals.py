"""Why a value is not sent: the field, the cause and the remedy."""

from collections.abc import Iterator, Mapping, MappingView
from typing import Any

from duto.codecs.comparing import MISSING, Difference
from duto.codecs.custom import Codec
from duto.model.envelope import MAX_NESTING


class Unfit(Exception):
    """A value cannot be written at all."""

    def __init__(self, path: str, problem: str) -> None:
        subject = f"`{path.removeprefix('.')}`" if path else "it"
        super().__init__(f"{subject} {problem}")


class Lossy(Unfit):
    """A value can be written, but would not be read back equal."""


def cannot_travel(path: str, value: object) -> Unfit:
    name = type(value).__name__
    if isinstance(value, Mapping):
        remedy = "Make it a dict"
    elif isinstance(value, Iterator | MappingView | range):
        remedy = "Make it a list"
    else:
        remedy = f"Convert it, or declare app.codec({name}, encode=..., decode=...)"
    return Unfit(path, f"is of type {name}, which cannot travel. {remedy}")


def not_finite(path: str, value: float) -> Unfit:
    remedy = 'Send None instead, or give the pipe format="msgpack"'
    return Unfit(path, f"is {value}, and JSON has no {value}. {remedy}")


def too_deep() -> Unfit:
    return Unfit("", f"contains itself, or is nested more than {MAX_NESTING} deep. Flatten it")


def changed(found: Difference, remedy: str) -> Lossy:
    """Names types and not values, which may be secret."""
    sent, read = (
        "missing" if each is MISSING else type(each).__name__ for each in (found.sent, found.read)
    )
    change = "with another value" if sent == read else f"as {read}, not as {sent}"
    return Lossy(found.path, f"would arrive {change}. {remedy}")


def encode_with(codec: Codec, value: Any, path: str) -> Any:
    try:
        return codec.encode(value)
    except Exception as error:
        raise Unfit(path, f"cannot be encoded ({type(error).__name__}: {error})") from error
