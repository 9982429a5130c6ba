"""Binary values on their way to and from the script. See lua/blobs.lua for the other end."""

from collections.abc import Iterable

import msgspec

from duto.envelope import MIB, Envelope

_decode_stored = msgspec.msgpack.Decoder(list[tuple[float, Envelope]]).decode


def to_pieces(values: list[bytes]) -> list[bytes]:
    """Join small values, as each argument costs. Large ones stay apart, as each has a limit."""
    if sum(map(len, values)) <= MIB:
        return [b"".join(values)]
    pieces, first, size = [], 0, 0
    for index, value in enumerate(values):
        if size and size + len(value) > MIB:
            pieces.append(b"".join(values[first:index]))
            first, size = index, 0
        size += len(value)
    return [*pieces, b"".join(values[first:])]


def to_envelopes(pieces: list[bytes], count: int) -> list[Envelope]:
    """Stored messages are MessagePack, so behind an array's header they decode in one call."""
    envelopes = []
    for sent_at, envelope in _decode_stored(b"".join([b"\xdd", count.to_bytes(4), *pieces])):
        envelope.sent_at = sent_at
        envelopes.append(envelope)
    return envelopes


def to_named(pieces: list[bytes], sizes: Iterable[tuple[str, int]]) -> dict[str, bytes]:
    joined, start, values = b"".join(pieces), 0, {}
    for name, size in sizes:
        values[name] = joined[start : start + size]
        start += size
    return values


def stored_form(envelope: Envelope) -> bytes:
    return msgspec.msgpack.encode((envelope.sent_at, envelope))
