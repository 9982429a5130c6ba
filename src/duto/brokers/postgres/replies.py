"""What comes back from the server's routines."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from duto.brokers.records import Delivery, Depth, Reply
from duto.envelope import Envelope, Outgoing

Position = tuple[float, int]
"""Where a page of messages ended."""

_unpack_all = msgspec.msgpack.Decoder(list[Envelope]).decode
_ARRAY_32 = b"\xdd"


class Cause(Struct, gc=False):
    error: str
    traceback: str
    died_at: float


class Facts(Struct, array_like=True, gc=False):
    """What the server knows of a message beside its envelope, which it cannot read or alter."""

    pipe: str
    seq: int
    sent_at: float
    attempts: int
    strikes: int
    alone: bool
    revived: bool
    death: Cause | None
    parts_sent_at: list[float] | None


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
    facts: list[Facts]
    next: Position | None


class Swept(Struct):
    count: int
    next: Position | None


class Exchanged(Struct):
    now: float
    facts: list[Facts]
    depths: dict[str, Depth]
    ready_in: dict[str, float]

    def reply(self, payload: bytes) -> Reply:
        claimed: dict[str, list[Delivery]] = {}
        for facts, delivery in deliveries(self.facts, payload):
            claimed.setdefault(facts.pipe, []).append(delivery)
        return Reply(now=self.now, claimed=claimed, depths=self.depths, ready_in=self.ready_in)


def deliveries(described: list[Facts], payload: bytes) -> Iterator[tuple[Facts, Delivery]]:
    count = len(described) + sum(len(f.parts_sent_at) for f in described if f.parts_sent_at)
    # MessagePack values end to end lack only a header to be an array.
    envelopes = iter(_unpack_all(_ARRAY_32 + count.to_bytes(4) + payload))
    for facts in described:
        envelope = next(envelopes)
        envelope.sent_at = facts.sent_at
        if facts.revived:
            envelope.ttl = None
        delivery = Delivery(facts.seq, envelope, facts.attempts, facts.strikes, facts.alone)
        if facts.parts_sent_at is not None:
            delivery.parts = []
            for sent_at in facts.parts_sent_at:
                delivery.parts.append(part := next(envelopes))
                part.sent_at = sent_at
        yield facts, delivery
