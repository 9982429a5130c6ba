"""An envelope as an AMQP message: the plain body, with the rest in properties and headers."""

import math
import time
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

import msgspec
from pika.spec import PERSISTENT_DELIVERY_MODE, BasicProperties

from duto.model.envelope import (
    BYTES,
    DEFAULT_PRIORITY,
    END_OF_TIME,
    JSON,
    MAX_HEADER_BYTES,
    MAX_HINT_BYTES,
    MAX_KEY_BYTES,
    MAX_PRIORITY,
    MSGPACK,
    TEXT,
    Envelope,
    new_id,
)
from duto.model.records import DeadLetter, Death, Delivery

SHORT_STRING_BYTES = 255
# All the properties of a message must fit one frame, of 128 KiB.
ERROR_BYTES = 4 * 1024
TRACEBACK_BYTES = 16 * 1024
CROWDED_BYTES = 100 * 1024
PLAIN_HEADERS = 100

_RESERVED_PREFIXES = ("duto-", "x-death", "x-first-death-", "x-last-death-", "x-delivery-count")
_ROUTING_HEADERS = ("CC", "BCC")
_CONTENT_TYPES = {
    "": BYTES,
    BYTES: BYTES,
    TEXT: TEXT,
    JSON: JSON,
    "text/json": JSON,
    MSGPACK: MSGPACK,
    "application/x-msgpack": MSGPACK,
    "application/vnd.msgpack": MSGPACK,
}


class Received(NamedTuple):
    tag: int
    properties: BasicProperties
    body: bytes
    redelivered: bool

    @property
    def id(self) -> str | None:
        headers = self.properties.headers or {}
        return _name(headers.get("duto-id")) or _name(self.properties.message_id)

    @property
    def returns(self) -> int:
        """How often a quorum queue has had it back. Some drop a message at a limit."""
        return _number((self.properties.headers or {}).get("x-delivery-count"))


def new_properties(envelope: Envelope, marks: dict[str, Any] | None = None) -> BasicProperties:
    headers: dict[str, Any] = {"duto-sent-at": _microseconds(envelope.sent_at), **(marks or {})}
    id_fits = len(envelope.id.encode()) <= SHORT_STRING_BYTES
    if not id_fits:
        headers["duto-id"] = envelope.id
    if envelope.trace != envelope.id:
        headers["duto-trace"] = envelope.trace
    if envelope.key is not None:
        headers["duto-key"] = envelope.key
    if envelope.priority != DEFAULT_PRIORITY:
        headers["duto-priority"] = envelope.priority
    if envelope.ttl is not None:
        headers["duto-ttl"] = max(1, _microseconds(envelope.ttl))
    if envelope.blob is not None:
        headers["duto-blob"] = envelope.blob
    if envelope.hint is not None:
        headers["duto-hint"] = envelope.hint
    if own := envelope.headers:
        if len(own) <= PLAIN_HEADERS and all(map(_is_plain, own)):
            headers.update(own)
        else:
            headers["duto-headers"] = msgspec.msgpack.encode(own)
    return BasicProperties(
        content_type=envelope.content_type,
        headers=headers,
        delivery_mode=PERSISTENT_DELIVERY_MODE,
        message_id=envelope.id if id_fits else None,
        timestamp=int(envelope.sent_at),
    )


def retry_properties(delivery: Delivery) -> BasicProperties:
    marks = {
        "duto-attempts": delivery.attempts,
        "duto-strikes": delivery.strikes,
        "duto-alone": int(delivery.alone),
    }
    return new_properties(delivery.envelope, {name: n for name, n in marks.items() if n})


def renewed_properties(message: Received) -> BasicProperties:
    """Its own, less its count of deliveries and what would misroute or refuse a copy."""
    properties = copy(message.properties)
    stale = ("x-delivery-count", *_ROUTING_HEADERS)
    properties.headers = {k: v for k, v in (properties.headers or {}).items() if k not in stale}
    properties.user_id = None
    return properties


def dead_properties(death: Death, now: float) -> BasicProperties:
    envelope = death.delivery.envelope
    crowded = len(msgspec.msgpack.encode(envelope.headers)) > CROWDED_BYTES
    traceback = b"" if crowded else death.traceback.encode()[-TRACEBACK_BYTES:]
    marks = {
        "duto-attempts": death.delivery.attempts,
        "duto-error": death.error.encode()[:ERROR_BYTES].decode(errors="ignore"),
        "duto-traceback": traceback.decode(errors="ignore"),
        "duto-died-at": _microseconds(now),
    }
    return new_properties(envelope, marks)


def to_delivery(message: Received) -> Delivery:
    """Any program may have published it, so nothing in it is trusted to have the right type."""
    properties = message.properties
    headers = properties.headers or {}
    id = message.id or new_id()
    key, priority = headers.get("duto-key"), headers.get("duto-priority")
    if not isinstance(priority, int) or not 0 <= priority <= MAX_PRIORITY:
        priority = DEFAULT_PRIORITY
    envelope = Envelope(
        id,
        _name(headers.get("duto-trace")) or id,
        message.body,
        _content_type(properties.content_type),
        sent_at=_sent_at(_number(headers.get("duto-sent-at")) / 1e6 or properties.timestamp),
        priority=int(priority),
        key=key if key == "" else _name(key),
        headers=_own_headers(headers) or None,
        ttl=_number(headers.get("duto-ttl")) / 1e6 or None,
        blob=_name(headers.get("duto-blob")),
        hint=_name(headers.get("duto-hint"), MAX_HINT_BYTES),
    )
    return Delivery(message.tag, envelope, *marks_of(message))


def marks_of(message: Received) -> tuple[int, int, bool]:
    """Its `attempts`, `strikes` and `alone`."""
    header = (message.properties.headers or {}).get
    attempts, strikes = _number(header("duto-attempts")), _number(header("duto-strikes"))
    return min(attempts, 2**31), min(strikes, 2**31), bool(_number(header("duto-alone")))


def to_dead_letter(message: Received) -> DeadLetter:
    header = (message.properties.headers or {}).get
    delivery = to_delivery(message)
    return DeadLetter(
        delivery.envelope,
        delivery.attempts,
        str(header("duto-error", "")),
        str(header("duto-traceback", "")),
        _number(header("duto-died-at")) / 1e6,
    )


def _is_plain(name: str) -> bool:
    """Whether a header of this name can travel as an AMQP header, and mean nothing there."""
    return (
        len(name.encode()) <= SHORT_STRING_BYTES
        and name not in _ROUTING_HEADERS
        and not name.startswith(_RESERVED_PREFIXES)
    )


def _own_headers(headers: dict[Any, Any]) -> dict[str, str]:
    found = {name: v for name, v in headers.items() if isinstance(name, str) and _is_plain(name)}
    if isinstance(packed := headers.get("duto-headers"), bytes):
        with suppress(msgspec.DecodeError, UnicodeError):
            found = msgspec.msgpack.decode(packed, type=dict[str, str])
    own, room = {}, MAX_HEADER_BYTES
    for name, value in found.items():
        if (text := _as_text(value)) is not None:
            size = len(name.encode()) + len(text.encode())
            if size <= room:
                own[name] = text
                room -= size
    return own


def _as_text(value: object) -> str | None:
    if isinstance(value, str):
        return value
    try:
        if isinstance(value, bytes):
            return value.decode()
        plain = msgspec.to_builtins(value)
        return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()
    except (TypeError, ValueError, RecursionError):
        return None


def _content_type(stated: str | bytes | None) -> str:
    if not isinstance(stated, str) or "\0" in stated:
        return BYTES
    kind, *options = stated.lower().replace(" ", "").replace('"', "").split(";")
    charsets = {o.removeprefix("charset=") for o in options if o.startswith("charset=")}
    if not charsets <= {"utf-8", "utf8", "us-ascii", "ascii"}:
        return stated
    return JSON if kind.endswith("+json") else _CONTENT_TYPES.get(kind, kind)


def _sent_at(stated: float | None) -> float:
    # Some programs write milliseconds, which as seconds are thousands of years away.
    return float(stated) if stated and stated < END_OF_TIME else time.time()


def _name(value: object, most_bytes: int = MAX_KEY_BYTES) -> str | None:
    fits = isinstance(value, str) and "\0" not in value and len(value.encode()) <= most_bytes
    return str(value) if fits and value else None


def _number(value: object) -> int:
    return int(value) if isinstance(value, int) and value > 0 else 0


def _microseconds(seconds: float) -> int:
    return math.floor(min(seconds * 1e6, 2**62))
