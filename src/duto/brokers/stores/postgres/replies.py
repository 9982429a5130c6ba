"""What comes back from the server's routines."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from duto.model.envelope import Envelope, Outgoing, unpack_all
from duto.model.records import DeadLetter, Delivery, Depth, Reply

Position = tuple[float, int]
"""Where a page of messages ended."""


class Cause(Struct, gc=False):
    error: str
    traceback: str
    died_at: float


class Marks(Struct, gc=False):
    attempts: int
    strikes: int
    alone: bool
    revived: bool
    death: Cause | None = None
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
                yield DeadLetter(
                    delivery.envelope,
                    delivery.attempts,
                    death.error,
                    death.traceback,
                    death.died_at,
                )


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
    facts: Facts
    next: Position | None


class Swept(Struct):
    count: int
    next: Position | None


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
