"""An envelope as an MSMQ message: the plain body, with the rest in its Extension."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from duto.brokers.transports.transport import Stored, refuse_newer_format
from duto.model.envelope import BYTES, DEFAULT_PRIORITY, MIB, Envelope, is_sound, pack

MESSAGE_BYTES = 4 * MIB - 4096
"""For the body and the extension. MSMQ's own headers take the rest of its 4 MiB."""
LABEL_BYTES = 2 * 249

_MAGIC = b"\0duto"
_VERSION = 1
_FRAMING_BYTES = 64
_MESSAGE_ID = re.compile(
    r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\\(-?\d{1,10})", re.A | re.I
)


class Properties(NamedTuple):
    """Those of a System.Messaging.Message that Duto uses."""

    body: bytes
    extension: bytes = b""
    label: str = ""
    correlation_id: str = ""
    priority: int = DEFAULT_PRIORITY
    id: str = ""
    sent_at: float = 0.0


Choice = Callable[[Properties], bool] | None


class Marks(msgspec.Struct, array_like=True):
    """The fields of `Stored` that MSMQ keeps, by position. Only ever add fields, at the end."""

    attempts: int = 0
    alone: bool = False
    due_at: float = 0.0
    died_at: float = 0.0
    error: str = ""
    traceback: str = ""


_unpack_extension = msgspec.msgpack.Decoder(tuple[Envelope, Marks]).decode


def write(stored: Stored) -> Properties:
    envelope = stored.envelope
    head = msgspec.Raw(pack(replace(envelope, body=b"")))
    # Another program's message may leave little room to say why it died.
    stored = stored.shortened(MESSAGE_BYTES - len(envelope.body) - len(head) - _FRAMING_BYTES)
    marks = msgspec.convert(stored, Marks, from_attributes=True)
    headers = envelope.headers or {}
    label = headers.get("Label", "").encode("utf-16-le")[:LABEL_BYTES]
    return Properties(
        envelope.body,
        _MAGIC + bytes([_VERSION]) + pack((head, marks)),
        label.decode("utf-16-le", errors="ignore"),
        _as_message_id(headers.get("CorrelationId", "")),
        envelope.priority,
    )


def _as_message_id(text: str) -> str:
    """Its number has four bytes, which .NET reads as signed and MSMQ's other clients do not."""
    match = _MESSAGE_ID.fullmatch(text)
    if match is None or not -(2**31) <= (number := int(match[2])) < 2**32:
        return ""
    return f"{match[1]}\\{number - 2**32 if number >= 2**31 else number}"


def read(message: Properties) -> Stored:
    if message.extension.startswith(_MAGIC) and (rest := message.extension[len(_MAGIC) :]):
        refuse_newer_format(f"MSMQ message {message.id}", rest[0], _VERSION)
        with suppress(msgspec.DecodeError, UnicodeError):
            head, marks = _unpack_extension(rest[1:])
            if is_sound(head, (marks.due_at, marks.died_at), (marks.attempts,)):
                return Stored(replace(head, body=message.body), **asdict(marks))
    id = message.id.replace("\\", "-")
    correlation_id = message.correlation_id.strip("0-\\") and message.correlation_id
    properties = {"Label": message.label, "CorrelationId": correlation_id}
    envelope = Envelope(id, id, message.body, BYTES, message.sent_at, message.priority)
    envelope.headers = {name: value for name, value in properties.items() if value} or None
    return Stored(envelope)
