"""An envelope as an AMQP message: the plain body, with the rest in properties and headers."""

import math
import time
from contextlib import suppress
from copy import copy
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
from pika.spec import PERSISTENT_DELIVERY_MODE, BasicProperties

from duto.brokers.transports.transport import ERROR_BYTES, TRACEBACK_BYTES, Stored
from duto.model.envelope import (
    BYTES,
    DEFAULT_PRIORITY,
    END_OF_TIME,
    JSON,
    MAX_ERROR_CHARACTERS,
    MAX_HEADER_BYTES,
    MAX_HINT_BYTES,
    MAX_KEY_BYTES,
    MAX_PRIORITY,
    MSGPACK,
    Envelope,
    new_id,
    pack,
)

SHORT_STRING_BYTES = 255
CROWDED_BYTES = 100 * 1024
"""Headers that leave no room for a traceback, as all properties must fit a frame of 128 KiB."""
PLAIN_HEADERS = 100
SAFE_RETURNS = 10
"""Half the delivery limit that RabbitMQ 4 gives a quorum queue that another program made."""

_RESERVED_PREFIXES = ("duto-", "x-death", "x-first-death-", "x-last-death-", "x-delivery-count")
_ROUTING_HEADERS = ("CC", "BCC")
_CONTENT_TYPES = {
    "": BYTES,
    "text/json": JSON,
    "application/x-msgpack": MSGPACK,
    "application/vnd.msgpack": MSGPACK,
}


class Received(NamedTuple):
    tag: int
    consumer: str
    properties: BasicProperties
    headers: dict[Any, Any]
    body: bytes
    redelivered: bool

    @property
    def id(self) -> str | None:
        return _name(self.headers.get("duto-id")) or _name(self.properties.message_id)

    @property
    def returns(self) -> int:
        """How often a quorum queue has had it back. Some drop a message at a limit."""
        return _number(self.headers.get("x-delivery-count"))

    @property
    def is_worn(self) -> bool:
        return self.returns >= SAFE_RETURNS

    @property
    def strikes(self) -> int:
        marked = _number(self.headers.get("duto-strikes"))
        return marked and min(marked + self.returns, 2**31)

    def fingerprint(self, pipe: str) -> bytes:
        """Knows a message again although it may have no id."""
        return blake2b(f"{pipe} {self.id} ".encode() + self.body).digest()

    def renewed(self, least_strikes: int) -> BasicProperties:
        """Its properties, less its count of returns and what would misroute or refuse a copy."""
        properties, stale = copy(self.properties), ("x-delivery-count", *_ROUTING_HEADERS)
        properties.headers = {name: v for name, v in self.headers.items() if name not in stale}
        if strikes := max(self.strikes, least_strikes):
            properties.headers["duto-strikes"] = strikes
        properties.user_id = None
        return properties


def properties_of(stored: Stored) -> BasicProperties:
    envelope = stored.envelope
    if stored.died_at:
        is_crowded = len(pack((envelope.headers, envelope.error))) > CROWDED_BYTES
        stored = stored.shortened(ERROR_BYTES + (0 if is_crowded else TRACEBACK_BYTES))
    id_fits = len(envelope.id.encode()) <= SHORT_STRING_BYTES
    marks = {
        "duto-sent-at": _microseconds(envelope.sent_at),
        "duto-id": None if id_fits else envelope.id,
        "duto-trace": None if envelope.trace == envelope.id else envelope.trace,
        "duto-key": envelope.key,
        "duto-priority": None if envelope.priority == DEFAULT_PRIORITY else envelope.priority,
        "duto-ttl": envelope.ttl and max(1, _microseconds(envelope.ttl)),
        "duto-blob": envelope.blob,
        "duto-hint": envelope.hint,
        "duto-cost": envelope.cost and repr(envelope.cost),
        "duto-cause": envelope.error,
        "duto-attempts": stored.attempts or None,
        "duto-strikes": stored.strikes or None,
        "duto-alone": 1 if stored.alone else None,
        "duto-error": stored.error or None,
        "duto-traceback": stored.traceback or None,
        "duto-died-at": _microseconds(stored.died_at) if stored.died_at else None,
    }
    headers: dict[str, Any] = {name: value for name, value in marks.items() if value is not None}
    if own := envelope.headers:
        are_plain = len(own) <= PLAIN_HEADERS and all(map(_is_plain, own))
        headers.update(own if are_plain else {"duto-headers": pack(own)})
    return BasicProperties(
        content_type=envelope.content_type,
        headers=headers,
        delivery_mode=PERSISTENT_DELIVERY_MODE,
        message_id=envelope.id if id_fits else None,
        timestamp=int(envelope.sent_at),
    )


def read(message: Received) -> Stored:
    """Any program may have published it, so nothing in it is trusted to have the right type."""
    header, id = message.headers.get, message.id or new_id()
    key, priority, cause = header("duto-key"), header("duto-priority"), header("duto-cause")
    if not isinstance(priority, int) or not 0 <= priority <= MAX_PRIORITY:
        priority = DEFAULT_PRIORITY
    sent_at = _number(header("duto-sent-at")) / 1e6 or message.properties.timestamp
    envelope = Envelope(
        id,
        _name(header("duto-trace")) or id,
        message.body,
        _content_type(message.properties.content_type),
        # Some programs write milliseconds, which as seconds are thousands of years away.
        sent_at=float(sent_at) if sent_at and sent_at < END_OF_TIME else time.time(),
        priority=int(priority),
        key=key if key == "" else _name(key),
        headers=_own_headers(message.headers) or None,
        ttl=_number(header("duto-ttl")) / 1e6 or None,
        blob=_name(header("duto-blob")),
        hint=_name(header("duto-hint"), MAX_HINT_BYTES),
        cost=_cost(header("duto-cost")),
        error=cause[:MAX_ERROR_CHARACTERS] if isinstance(cause, str) else None,
    )
    return Stored(
        envelope,
        attempts=min(_number(header("duto-attempts")), 2**31),
        strikes=message.strikes,
        alone=bool(_number(header("duto-alone"))),
        error=str(header("duto-error", "")),
        traceback=str(header("duto-traceback", "")),
        died_at=min(_number(header("duto-died-at")) / 1e6, END_OF_TIME),
    )


def _is_plain(name: str) -> bool:
    """Whether a header of this name can travel as an AMQP header, and mean nothing there."""
    return (
        not name.startswith(_RESERVED_PREFIXES)
        and name not in _ROUTING_HEADERS
        and len(name.encode()) <= SHORT_STRING_BYTES
    )


def _own_headers(headers: dict[Any, Any]) -> dict[str, str]:
    found = {name: v for name, v in headers.items() if isinstance(name, str) and _is_plain(name)}
    if isinstance(packed := headers.get("duto-headers"), bytes):
        with suppress(msgspec.DecodeError, UnicodeError):
            found = msgspec.msgpack.decode(packed, type=dict[str, str])
    own, room = {}, MAX_HEADER_BYTES
    for name, value in found.items():
        with suppress(TypeError, ValueError, RecursionError):
            plain = value.decode() if isinstance(value, bytes) else msgspec.to_builtins(value)
            text = plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()
            if (size := len(name.encode()) + len(text.encode())) <= room:
                own[name] = text
                room -= size
    return own


def _content_type(stated: str | bytes | None) -> str:
    if not isinstance(stated, str) or "\0" in stated:
        return BYTES
    kind, *options = stated.lower().replace(" ", "").replace('"', "").split(";")
    charsets = {o.removeprefix("charset=") for o in options if o.startswith("charset=")}
    if not charsets <= {"utf-8", "utf8", "us-ascii", "ascii"}:
        return stated
    return JSON if kind.endswith("+json") else _CONTENT_TYPES.get(kind, kind)


def _name(value: object, most_bytes: int = MAX_KEY_BYTES) -> str | None:
    fits = isinstance(value, str) and "\0" not in value and len(value.encode()) <= most_bytes
    return str(value) if fits and value else None


def _number(value: object) -> int:
    return int(value) if isinstance(value, int) and value > 0 else 0


def _cost(value: object) -> float | None:
    """It travels as text, since pika writes no floats."""
    with suppress(ValueError):
        if isinstance(value, str) and 0 < float(value) < math.inf:
            return float(value)
    return None


def _microseconds(seconds: float) -> int:
    return math.floor(min(seconds * 1e6, 2**62))
