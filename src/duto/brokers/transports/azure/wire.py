"""The text of an Azure message: Duto's envelope, or a bare body that any program can read."""

import math
import re
from base64 import b64decode, b64encode

import msgspec
from azure.storage.queue import QueueMessage
from msgspec.structs import replace

from duto.brokers.transports.transport import Addition, Stored, refuse_newer_format
from duto.errors import UsageError
from duto.model.envelope import BYTES, TEXT, Envelope, is_sound, pack

FORMAT = 1
MAX_HIDDEN_SECONDS = 7 * 24 * 3600
MAX_ENVELOPE_BYTES = 47 * 1024
"""Base64 fits 48 KiB into a message. The last one is kept for attempts and an error."""
_MAX_STORED_BYTES = 48 * 1024 - 96
"""For an envelope, an error and a traceback. The rest is for the numbers and the framing."""
_MARK = re.compile(r"duto[0-9]{1,4}:")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_unpack = msgspec.msgpack.Decoder(Stored).decode


class Unfit(UsageError):
    """A message that its queue cannot carry."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Azure Queue Storage cannot carry this message: {reason}.")


def fits(envelope: Envelope) -> bool:
    return len(pack(envelope)) <= MAX_ENVELOPE_BYTES


def with_error_to_fit(envelope: Envelope) -> Envelope:
    """The copy of a dead letter may have little room to say why that died."""
    if envelope.error and (excess := len(pack(envelope)) - MAX_ENVELOPE_BYTES) > 0:
        return replace(envelope, error=envelope.error.encode()[:-excess].decode(errors="ignore"))
    return envelope


def hidden_for(delay: float) -> int:
    return min(math.ceil(delay), MAX_HIDDEN_SECONDS)


def due(delay: float, now: float) -> float:
    return now + delay if delay > MAX_HIDDEN_SECONDS else 0.0


def wrap(stored: Stored) -> str:
    if stored.error:
        stored = stored.shortened(_MAX_STORED_BYTES - len(pack(stored.envelope)))
    return _seal(stored)


def write(message: Addition, bodies: str) -> str:
    envelope = with_error_to_fit(message.stored.envelope)
    if bodies == "envelope":
        if not fits(envelope):
            raise Unfit("its body, key and headers take over 47 KiB. Send fewer headers")
        return wrap(Stored(envelope, due_at=due(message.delay, envelope.sent_at)))
    if envelope.blob:
        raise Unfit("other programs cannot follow a blob. Use ?bodies=envelope, or send less")
    if envelope.ttl or message.delay > MAX_HIDDEN_SECONDS:
        raise Unfit("a bare body has no ttl, and no delay over 7 days. Use ?bodies=envelope")
    if bodies == "base64":
        return b64encode(envelope.body).decode()
    if _content_type(envelope.body) != TEXT or _NOT_XML.search(envelope.body.decode()):
        raise Unfit("it is binary, or has control characters. Use ?bodies=base64")
    return envelope.body.decode()


def read(message: QueueMessage, bodies: str, *, may_be_wrapped: bool) -> tuple[Stored, bool]:
    """What a message holds, and whether it is bare. One that is damaged has an `error`."""
    text, error = message.content or "", ""
    body = text.encode()
    try:
        if may_be_wrapped and _MARK.match(text):
            return _sound(_unpack(_unseal(text))), False
        if bodies == "base64":
            body = b64decode("".join(text.split()), validate=True)
    except (ValueError, msgspec.DecodeError):
        error = f"The message is not valid for ?bodies={bodies}. Its text is kept as the body"
    sent_at = message.inserted_on.timestamp() if message.inserted_on else 0.0
    envelope = Envelope(message.id, message.id, body, _content_type(body), sent_at)
    return Stored(envelope, error=error), True


def _sound(stored: Stored) -> Stored:
    counts = stored.attempts, stored.strikes, stored.deliveries + 1
    if not is_sound(stored.envelope, (stored.due_at, stored.died_at), counts):
        raise ValueError("out of range")
    return stored


def write_record(name: str, value: bytes) -> str:
    return _seal((name, value))


def read_record(text: str) -> tuple[str, bytes]:
    return msgspec.msgpack.decode(_unseal(text), type=tuple[str, bytes])


def _seal(value: object) -> str:
    return f"duto{FORMAT}:{b64encode(pack(value)).decode()}"


def _unseal(text: str) -> bytes:
    mark, _, data = text.partition(":")
    refuse_newer_format("An Azure queue", int(mark.removeprefix("duto")), FORMAT)
    return b64decode(data, validate=True)


def _content_type(body: bytes) -> str:
    try:
        body.decode()
    except UnicodeDecodeError:
        return BYTES
    return TEXT
