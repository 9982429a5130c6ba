"""An envelope as an MSMQ message: the plain body, with the rest in its Extension."""

import re
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from duto.errors import BrokerError
from duto.model.envelope import BYTES, DEFAULT_PRIORITY, MIB, Envelope, is_sound, pack, unpack

MESSAGE_BYTES = 4 * MIB - 4096
"""For the body and the extension. MSMQ's own headers take the rest of its 4 MiB."""
ERROR_BYTES = 4 * 1024
TRACEBACK_BYTES = 16 * 1024
LABEL_BYTES = 2 * 249

_MAGIC = b"\0duto"
_VERSION = 1
_FRAMING_BYTES = 64
_MESSAGE_ID = re.compile(
    r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\\(-?\d{1,10})", re.A | re.I
)


class Stored(NamedTuple):
    """The properties of a System.Messaging.Message that Duto uses."""

    body: bytes
    extension: bytes = b""
    label: str = ""
    correlation_id: str = ""
    priority: int = DEFAULT_PRIORITY
    id: str = ""
    sent_at: float = 0.0


class Marks(msgspec.Struct, array_like=True):
    """What has happened to a message. Only ever add fields, at the end."""

    attempts: int = 0
    alone: bool = False
    due_at: float = 0.0
    died_at: float = 0.0
    error: str = ""
    traceback: str = ""


_unpack_extension = msgspec.msgpack.Decoder(tuple[msgspec.Raw, Marks]).decode


def to_stored(envelope: Envelope, marks: Marks) -> Stored:
    head = msgspec.Raw(pack(replace(envelope, body=b"")))
    # Another program's message may leave little room to say why it died.
    room = max(0, MESSAGE_BYTES - len(envelope.body) - len(head) - _FRAMING_BYTES)
    error = marks.error.encode(errors="replace")[: min(ERROR_BYTES, room)]
    traceback = marks.traceback.encode(errors="replace")
    traceback = traceback[max(0, len(traceback) - min(TRACEBACK_BYTES, room - len(error))) :]
    marks = replace(
        marks, error=error.decode(errors="ignore"), traceback=traceback.decode(errors="ignore")
    )
    headers = envelope.headers or {}
    label = headers.get("Label", "").encode("utf-16-le")[:LABEL_BYTES]
    return Stored(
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


def from_stored(stored: Stored) -> tuple[Envelope, Marks]:
    if stored.extension.startswith(_MAGIC) and (rest := stored.extension[len(_MAGIC) :]):
        if rest[0] > _VERSION:
            raise BrokerError(
                f"MSMQ message {stored.id} has format {rest[0]}, and this Duto reads up to "
                f"{_VERSION}. Upgrade Duto."
            )
        with suppress(msgspec.DecodeError, UnicodeError):
            head, marks = _unpack_extension(rest[1:])
            envelope = replace(unpack(head), body=stored.body)
            if is_sound(envelope, (marks.due_at, marks.died_at), (marks.attempts,)):
                return envelope, marks
    id = stored.id.replace("\\", "-")
    is_correlated = stored.correlation_id.strip("0-\\")
    properties = {"Label": stored.label, "CorrelationId": is_correlated and stored.correlation_id}
    headers = {name: value for name, value in properties.items() if value} or None
    envelope = Envelope(id, id, stored.body, BYTES, stored.sent_at, stored.priority, None, headers)
    return envelope, Marks()
