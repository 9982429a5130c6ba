"""What comes back from the server's routines."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, field, msgpack

from duto.model.bundle import Bundle
from duto.model.envelope import Envelope, Outgoing, as_array, unpack
from duto.model.records import Claimed, DeadLetter, Delivery, Depth, Reply, deliveries

_Row = Envelope | dict[bytes, bytes]
"""A bundle comes as a map from its sizes to its envelopes."""
_unpack_rows = msgpack.Decoder(list[_Row]).decode


class Marks(Struct, gc=False):
    attempts: int
    strikes: int
    alone: bool
    revived: bool
    death: dict[str, Any] | None = None
    keys: list[str | None] | None = None
    parts_sent_at: list[float] | None = None


class Facts(Struct):
    """What the server knows of messages beside their envelopes, which it cannot read or alter."""

    pipes: list[str] = []
    seqs: list[int] = []
    sent_at: list[float] = []
    marks: dict[int, Marks] = {}

    def items(self, payload: bytes) -> Iterator[Delivery | Bundle]:
        count = len(self.seqs) + sum(len(m.parts_sent_at or ()) for m in self.marks.values())
        rows = iter(_unpack_rows(as_array(count, payload)))
        for pipe, seq, sent_at in zip(self.pipes, self.seqs, self.sent_at, strict=True):
            item, marks = _stamped(pipe, next(rows), sent_at), self.marks.get(seq)
            if isinstance(item, Bundle):
                item.first = seq
                if marks is not None:
                    item.strikes, item.keys = marks.strikes, marks.keys
                yield item
            elif marks is None:
                yield Delivery(seq, item)
            else:
                if marks.revived:
                    item.ttl = None
                delivery = Delivery(seq, item, marks.attempts, marks.strikes, marks.alone)
                if marks.parts_sent_at is not None:
                    parts = [_stamped(pipe, next(rows), at) for at in marks.parts_sent_at]
                    delivery.parts = [part for part in parts if isinstance(part, Envelope)]
                    delivery.part_bundles = [part for part in parts if isinstance(part, Bundle)]
                yield delivery

    def dead_letters(self, payload: bytes) -> Iterator[DeadLetter]:
        for seq, delivery in zip(self.seqs, deliveries(self.items(payload)), strict=True):
            if death := self.marks[seq].death:
                cause = death["error"], death["traceback"], float(death["died_at"])
                yield DeadLetter(delivery.envelope, delivery.attempts, *cause)


class Sent(Struct):
    now: float
    taken: int
    firsts: dict[int, str]

    def stamp(self, messages: Sequence[Outgoing]) -> list[str]:
        """Set `sent_at` on the messages that were taken, and give their ids."""
        ids = []
        for position, message in enumerate(messages[: self.taken]):
            message.envelope.sent_at = self.now
            ids.append(self.firsts.get(position, message.envelope.id))
        return ids


class Page(Struct):
    """Messages that were read, or how many were swept."""

    next: tuple[float, int] | None
    facts: Facts = field(default_factory=Facts)
    count: int = 0


class Exchanged(Struct):
    now: float
    facts: Facts
    depths: dict[str, Depth]
    ready_in: dict[str, float]

    def reply(self, payload: bytes) -> Reply:
        claimed: dict[str, Claimed] = {}
        for pipe, item in zip(self.facts.pipes, self.facts.items(payload), strict=True):
            claimed.setdefault(pipe, []).append(item)
        return Reply(now=self.now, claimed=claimed, depths=self.depths, ready_in=self.ready_in)


def _stamped(pipe: str, row: _Row, sent_at: float) -> Envelope | Bundle:
    if isinstance(row, Envelope):
        row.sent_at = sent_at
        return row
    [(sizes, packed)] = row.items()
    first = unpack(packed[: int.from_bytes(sizes[:2])])
    groups = [(member.join, member.group) for member in first.groups] if first.groups else None
    return Bundle(pipe, sizes, packed, first.priority, groups=groups, sent_at=sent_at)
