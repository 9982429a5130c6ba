"""What comes back from the server's routines."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, field

from duto.model.envelope import Envelope, Outgoing, unpack_all
from duto.model.records import DeadLetter, Delivery, Depth, Reply


class Marks(Struct, gc=False):
    attempts: int
    strikes: int
    alone: bool
    revived: bool
    death: dict[str, Any] | None = None
    parts_sent_at: list[float] | None = None


class Facts(Struct):
    """What the server knows of messages beside their envelopes, which it cannot read or alter."""

    pipes: list[str] = []
    seqs: list[int] = []
    sent_at: list[float] = []
    marks: dict[int, Marks] = {}

    def deliveries(self, payload: bytes) -> Iterator[Delivery]:
        count = len(self.seqs) + sum(len(m.parts_sent_at or ()) for m in self.marks.values())
        envelopes = iter(unpack_all(count, payload))
        for seq, sent_at in zip(self.seqs, self.sent_at, strict=True):
            envelope = _stamped(next(envelopes), sent_at)
            if (marks := self.marks.get(seq)) is None:
                yield Delivery(seq, envelope)
                continue
            if marks.revived:
                envelope.ttl = None
            delivery = Delivery(seq, envelope, marks.attempts, marks.strikes, marks.alone)
            if marks.parts_sent_at is not None:
                delivery.parts = [_stamped(next(envelopes), at) for at in marks.parts_sent_at]
            yield delivery

    def dead_letters(self, payload: bytes) -> Iterator[DeadLetter]:
        for seq, delivery in zip(self.seqs, self.deliveries(payload), strict=True):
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
        claimed: dict[str, list[Delivery]] = {}
        for pipe, delivery in zip(self.facts.pipes, self.facts.deliveries(payload), strict=True):
            claimed.setdefault(pipe, []).append(delivery)
        return Reply(now=self.now, claimed=claimed, depths=self.depths, ready_in=self.ready_in)


def _stamped(envelope: Envelope, sent_at: float) -> Envelope:
    envelope.sent_at = sent_at
    return envelope
