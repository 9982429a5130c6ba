"""Stored records, each one message or a bundle of plain ones. See lua/bundles.lua."""

import struct
from collections.abc import Iterable, Sequence

import msgspec

from duto.brokers.stores.ranges import runs
from duto.model.envelope import Envelope

BUNDLE_MESSAGES = 64
BUNDLE_BYTES = 32 * 1024
"""Both are small, as a filter that claims one message at a time rewrites the rest each time."""
ONE_MESSAGE = b"\xc4\x00\x91"
"""What comes between the time and the envelope in a record that is no bundle."""

Receipt = int | str

_decode = msgspec.msgpack.Decoder(list[tuple[float, bytes, list[Envelope]]]).decode


class Receipts(msgspec.Struct):
    """Messages by their tickets, and those in bundles by runs of sequence numbers."""

    tickets: list[str]
    runs: list[tuple[int, int]]

    @classmethod
    def of(cls, receipts: Sequence[Receipt]) -> "Receipts":
        numbers = sorted([receipt for receipt in receipts if isinstance(receipt, int)])
        tickets = [receipt for receipt in receipts if isinstance(receipt, str)]
        return cls(tickets, list(runs(numbers)) if numbers else [])


def bundle(packed: list[bytes]) -> bytes:
    """A record of packed envelopes, but for the time, which the script puts before it."""
    count = len(packed)
    header = struct.pack(f">BB{count}HBH", 0xC4, 2 * count, *map(len, packed), 0xDC, count)
    return b"".join([header, *packed])


def record_of_one(envelope: Envelope) -> bytes:
    return msgspec.msgpack.encode((envelope.sent_at, b"", [envelope]))


def read_records(attachments: list[bytes], count: int) -> list[list[Envelope]]:
    """Records are MessagePack, so behind an array's header they all decode in one call."""
    records = []
    for sent_at, _, envelopes in _decode(b"".join([b"\xdd", count.to_bytes(4), *attachments])):
        for envelope in envelopes:
            envelope.sent_at = sent_at
        records.append(envelopes)
    return records


def receipts_of(ticket: str, count: int) -> Iterable[Receipt]:
    """A lone message goes by its ticket. A bundle's changes when it is cut."""
    if count == 1:
        return (ticket,)
    first = int(ticket[1:-2], 16)
    return range(first, first + count)
