"""Stored records, each one message or a bundle. See lua/bundles.lua."""

from collections.abc import Iterator

import msgspec

from duto.model.bundle import Bundle
from duto.model.envelope import Envelope, unpack

_Record = tuple[float, bytes, msgspec.Raw]
_RECORD_START = 0x93
_ARRAY_HEADER_BYTES = 3

_decode_record = msgspec.msgpack.Decoder(_Record).decode
_decode_records = msgspec.msgpack.Decoder(list[_Record]).decode
_decode_single = msgspec.msgpack.Decoder(tuple[Envelope]).decode


def record_of_one(envelope: Envelope) -> bytes:
    return msgspec.msgpack.encode((envelope.sent_at, b"", [envelope]))


def read_records(attachments: list[bytes]) -> Iterator[Envelope | Bundle]:
    """Empties the list as it goes, so that a large join's parts are not held twice."""
    attachments.reverse()
    while attachments:
        data = attachments.pop()
        records = [_decode_record(data)] if data[0] == _RECORD_START else _decode_records(data)
        for sent_at, sizes, envelopes in records:
            if len(sizes) > 2:
                yield _bundle(sent_at, sizes, bytes(memoryview(envelopes)[_ARRAY_HEADER_BYTES:]))
            else:
                [envelope] = _decode_single(envelopes)
                envelope.sent_at = sent_at
                yield envelope


def first_receipt(ticket: str) -> int:
    return int(ticket[1:-2], 16)


def _bundle(sent_at: float, sizes: bytes, packed: bytes) -> Bundle:
    """With no pipe, keys or receipts, which are kept beside the record."""
    first = unpack(packed[: int.from_bytes(sizes[:2])])
    groups = [(member.join, member.group) for member in first.groups] if first.groups else None
    return Bundle("", sizes, packed, first.priority, None, groups, sent_at)
