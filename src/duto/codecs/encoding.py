"""Values to bytes. A value that would not come back as it went is refused."""

import math
from typing import Any, NamedTuple

import msgspec

from duto.envelope import (
    BYTES,
    JSON,
    MAX_BLOB_BYTES,
    MAX_BODY_BYTES,
    MAX_NESTING,
    MIB,
    MSGPACK,
    TEXT,
)
from duto.errors import UsageError

XML = "application/x-dotnet+xml"
"""Not application/xml: another program's document of that type is not a .NET value."""
FORMATS = {"msgpack": MSGPACK, "xml": XML}


class Raw(NamedTuple):
    """A body that is already encoded."""

    body: bytes
    content_type: str
    hint: str | None = None


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="python", by_alias=True)
    if type(value).__module__.startswith("pydantic"):
        return str(value)  # URLs and the like.
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"{type(value).__name__} is not a type that can travel")


_to_json = msgspec.json.Encoder(enc_hook=_plain).encode
_to_msgpack = msgspec.msgpack.Encoder(enc_hook=_plain).encode


class Encoder:
    """Writes the bodies of one pipe."""

    def __init__(self, format: str | None = None, max_bytes: int = MAX_BODY_BYTES) -> None:
        self._format = format
        self._max_bytes = max_bytes

    def __call__(self, value: object) -> tuple[bytes, str]:
        """The bytes, and their content type."""
        try:
            if type(value) is str and self._format is None:
                encoded = value.encode(), TEXT
            else:
                encoded = self._encode(value)
        except RecursionError:
            raise _too_deep() from None
        except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
            raise UsageError(
                f"This {type(value).__name__} cannot be sent: {error}. Send text, bytes, numbers, "
                "lists, dicts, or dataclass, msgspec, attrs or pydantic objects made of them."
            ) from None
        if len(encoded[0]) > self._max_bytes:
            raise _too_large(len(encoded[0]), self._max_bytes)
        return encoded

    def _encode(self, value: object) -> tuple[bytes, str]:
        if isinstance(value, Raw):
            if self._format is None or value.content_type == BYTES:
                return value.body, value.content_type
            is_text = value.content_type == TEXT
            value = value.body.decode() if is_text else msgspec.json.decode(value.body)
        if self._format == "xml":
            from duto.codecs.xml_writing import write

            return write(value), XML
        if self._format is not None:
            return _to_msgpack(value), MSGPACK
        if isinstance(value, str):
            return value.encode(), TEXT
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value), BYTES
        body = _to_json(value)
        # JSON writes NaN as null. Looking closer only when either fault is possible keeps it cheap.
        if b"null" in body or body.count(b"[") + body.count(b"{") > MAX_NESTING:
            _inspect([msgspec.to_builtins(value, enc_hook=_plain, builtin_types=[bytes])])
        return body, JSON


def _inspect(level: list[Any]) -> None:
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                below += value.values()
            elif isinstance(value, list | tuple):
                below += value
            elif isinstance(value, float) and not math.isfinite(value):
                raise UsageError(
                    f'JSON has no {value}. Send None instead, or give the pipe format="msgpack".'
                )
        if not below:
            return
        level = below
    raise _too_deep()


def _too_large(size: int, limit: int) -> UsageError:
    shown = f"{limit / MIB:g} MiB" if limit >= MIB else f"{limit / 1024:g} KiB"
    remedy = "Split it" if limit == MAX_BLOB_BYTES else 'Give the pipeline blobs="FOLDER or URL"'
    return UsageError(f"A body of {size:,} bytes is over the limit of {shown}. {remedy}.")


def _too_deep() -> UsageError:
    return UsageError(
        f"A body contains itself, or is nested more than {MAX_NESTING} deep. Flatten it."
    )
