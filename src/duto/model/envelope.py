"""A message as brokers, runners and workers pass it on, and its limits."""

import math
import os
import re
from hashlib import blake2b

import msgspec

from duto.system import clock

MIB = 1024 * 1024
MAX_BODY_BYTES = 100 * MIB
MAX_BLOB_BYTES = 2048 * MIB
MAX_KEY_BYTES = 1000
MAX_HEADER_BYTES = 64 * 1024
MAX_HINT_BYTES = 500
MAX_ERROR_CHARACTERS = 2000
MAX_NESTING = 200
DEFAULT_PRIORITY = 3
MAX_PRIORITY = 7
END_OF_TIME = 2**33
"""In seconds since 1970. No real time of a message is this late."""

TEXT = "text/plain"
BYTES = "application/octet-stream"
JSON = "application/json"
MSGPACK = "application/msgpack"

_FORMAT_1_ID = re.compile("[0-9a-f]{29}")
_DERIVED_ID = re.compile(r"(.+)-[0-9a-f]{16}", re.DOTALL)
_new_digest = blake2b(digest_size=8).copy  # Twice as fast as making one.


class Membership(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A message's place in the group that a join waits for, or in a job."""

    join: str
    """The pipe that the join reads. For a job, the pipe of its replies, or empty."""
    group: str
    path: bytes
    """Sorts the group's parts depth-first."""


class Envelope(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Stores keep this as MessagePack, by position: only ever add fields, at the end."""

    id: str
    trace: str
    body: bytes
    content_type: str
    sent_at: float = 0.0
    """Seconds since 1970, set by the broker from its own clock."""
    priority: int = DEFAULT_PRIORITY
    key: str | None = None
    headers: dict[str, str] | None = None
    ttl: float | None = None
    dedupe: str | None = None
    groups: list[Membership] | None = None
    original: str | None = None
    """Set on the message that calls a join: the id of the message that was split."""
    blob: str | None = None
    """The name of the blob that holds the body, which is then empty."""
    hint: str | None = None
    """What the sender knew and the bytes do not say: `sep=;` for a table's row, or class names."""
    cost: float | None = None
    """What it counts against a rate, if that is not 1."""
    error: str | None = None
    """Set on the copy of a dead letter: why that died."""


class Outgoing(msgspec.Struct, array_like=True, omit_defaults=True, gc=False, tag=0):
    """A message on its way into a pipe."""

    pipe: str
    envelope: Envelope
    delay: float = 0.0
    keep: float | None = None
    """Set on the message that opens a job: the seconds for which its outcome is kept."""
    debounce: float = 0.0
    """Seconds. A message with these has a key, and no delay, dedupe key or group."""


pack = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder(Envelope).decode
_unpack_list = msgspec.msgpack.Decoder(list[Envelope]).decode


def as_array(count: int, packed: bytes) -> bytes:
    """Values that were packed one by one lack only a header to be a MessagePack array."""
    return b"\xdd" + count.to_bytes(4) + packed


def unpack_all(count: int, packed: bytes) -> list[Envelope]:
    return _unpack_list(as_array(count, packed))


def is_sound(envelope: Envelope, times: tuple[float, ...], counts: tuple[int, ...]) -> bool:
    """Whether what any program may have put on a queue can go on into runners and stores."""
    names = envelope.id, envelope.trace, envelope.content_type, envelope.dedupe or ""
    key = (envelope.key or "").encode()
    return (
        all("\0" not in name and len(name.encode()) <= 2 * MAX_KEY_BYTES for name in names)
        and b"\0" not in key
        and len(key) <= MAX_KEY_BYTES
        and len((envelope.hint or "").encode()) <= MAX_HINT_BYTES
        and 0 <= envelope.priority <= MAX_PRIORITY
        and (envelope.ttl is None or 0 < envelope.ttl < math.inf)
        and (envelope.cost is None or 0 < envelope.cost < math.inf)
        and len(envelope.error or "") <= MAX_ERROR_CHARACTERS
        and (envelope.groups, envelope.original) == (None, None)
        and all(0 <= at < END_OF_TIME for at in (envelope.sent_at, *times))
        and all(0 <= count < 2**30 for count in counts)
    )


def new_id() -> str:
    """An id for a message that enters the pipeline: the millisecond, then 72 random bits."""
    return f"{int(clock.wall() * 1000):011x}{os.urandom(9).hex()}"


def fingerprint(envelope: Envelope) -> str:
    """Tells apart the bodies that other programs put on a plain queue under one id.

    A hop's output has none, since a repeat of the hop may give its id another body. Nor has a
    message that was sent in format 1, whose receipts are named by the id alone.
    """
    id = envelope.id
    if _FORMAT_1_ID.fullmatch(id) or (id != envelope.trace and trace_of(id) == envelope.trace):
        return ""
    return blake2b(envelope.body, digest_size=8).hexdigest()


def qualified_id(id: str, fingerprint: str) -> str:
    return f"{id} {fingerprint}" if fingerprint else id


def trace_of(id: str) -> str:
    return derived[1] if (derived := _DERIVED_ID.fullmatch(id)) else id


def derived_id(parent: str, trace: str, position: int, pipe: str) -> str:
    """An output's id. A repeated hop gives the same one, and it names its trace."""
    digest = _new_digest()
    digest.update(f"{parent} {position} {pipe}".encode())
    return f"{trace}-{digest.hexdigest()}"
