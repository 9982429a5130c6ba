"""A message's body as text, to read, search or correct."""

from typing import Literal, NamedTuple

import msgspec

from duto.codecs import decode
from duto.model.batches import BATCH, members_of
from duto.model.envelope import Envelope
from duto.model.text import counted

BINARY_BYTES = 256


class BodyText(NamedTuple):
    text: str
    kind: Literal["text", "json", "other"]
    """Any other only describes the body."""

    def spaced(self, indent: int) -> str:
        return msgspec.json.format(self.text, indent=indent) if self.kind == "json" else self.text


def body_text(envelope: Envelope, format: str | None) -> BodyText:
    value = _value(envelope, format)
    if isinstance(value, bytes):
        rest = "…" if len(value) > BINARY_BYTES else ""
        return BodyText(f"{counted(len(value), 'byte')}: {value[:BINARY_BYTES]!r}{rest}", "other")
    if isinstance(value, str):
        return BodyText(value, "text")
    try:
        return BodyText(msgspec.json.encode(value).decode(), "json")
    except (TypeError, ValueError, RecursionError):  # MessagePack has values that JSON lacks.
        return BodyText(repr(value), "other")


def _value(envelope: Envelope, format: str | None) -> object:
    if envelope.content_type == BATCH and envelope.body:
        return [_value(member, format) for member in members_of(envelope.body)]
    return decode(envelope.body, envelope.content_type, format, envelope.hint)
