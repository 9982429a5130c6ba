"""Message bodies as lines of output."""

import math
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from duto.codecs import FORMATS, XML, decode, has_notes, is_xml
from duto.model.batches import BATCH, members_of
from duto.model.envelope import BYTES, JSON, MSGPACK, TEXT, Envelope


class Shown(NamedTuple):
    data: bytes
    kind: str
    """`TEXT`, `JSON` on one line, or `BYTES` for a body that is binary or damaged."""

    @property
    def as_json(self) -> Any:
        if self.kind == JSON:
            return msgspec.Raw(self.data)
        return self.data.decode() if self.kind == TEXT else self.data


def as_its_library_wrote_it(envelope: Envelope) -> Envelope:
    """Without Duto's notes, which may hold what the library hides, such as a secret."""
    if envelope.content_type not in (JSON, MSGPACK) or not has_notes(envelope.hint):
        return envelope
    library: Any = msgspec.json if envelope.content_type == JSON else msgspec.msgpack
    plain = decode(envelope.body, envelope.content_type, None, envelope.hint)
    return msgspec.structs.replace(envelope, body=library.encode(plain), hint=None)


def shown(envelope: Envelope, format: str | None) -> Shown:
    body, kind = as_its_library_wrote_it(envelope).body, envelope.content_type
    if kind == BATCH:
        members = members_of(body) if body else []
        return Shown(msgspec.json.encode([shown(m, format).as_json for m in members]), JSON)
    if is_xml(body, kind, format):
        return _shown_value(decode(body, XML))
    if format is not None and kind not in (TEXT, JSON):
        kind = FORMATS[format]
    try:
        if kind == MSGPACK:
            return Shown(msgspec.json.encode(msgspec.msgpack.decode(body)), JSON)
        if kind != BYTES:
            body.decode()
            if kind == JSON:
                return Shown(msgspec.json.format(body, indent=-1), JSON)
            return Shown(body, TEXT)
    except (ValueError, TypeError, RecursionError, msgspec.MsgspecError):
        pass
    return Shown(body, BYTES)


def _shown_value(value: object) -> Shown:
    if isinstance(value, bytes):
        return Shown(value, BYTES)
    # JSON would show NaN and the infinities as null.
    if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
        return Shown(str(value).encode(), TEXT)
    return Shown(msgspec.json.encode(value), JSON)


def json_line(envelope: Envelope, format: str | None, **more: object) -> bytes:
    body = shown(envelope, format)
    return msgspec.json.encode(
        {
            "id": envelope.id,
            "trace": envelope.trace,
            "body": body.as_json,
            "content_type": body.kind,
            "key": envelope.key,
            "priority": envelope.priority,
            "headers": envelope.headers or {},
            "sent_at": datetime.fromtimestamp(envelope.sent_at, UTC),
            **({"error": envelope.error} if envelope.error else {}),
            **more,
        }
    )
