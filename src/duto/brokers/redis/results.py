"""What the script answers."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct

from duto.brokers.records import Delivery, Depth, Reply
from duto.brokers.redis.blobs import to_envelopes
from duto.brokers.redis.requests import Marks
from duto.envelope import Envelope


class Sent(Struct):
    now: float
    count: int
    duplicates: list[tuple[int, str]]
    """A message's position, and the id of the first with its dedupe key."""


class Obituary(Struct):
    attempts: int
    error: str
    traceback: str
    died_at: float


class Page(Struct):
    """Messages of one state, which follow as blobs."""

    places: list[str]
    deaths: list[Obituary]


class Handout(Struct):
    """What one claim gave. The messages follow as blobs, each followed by its parts."""

    pipe: str
    tickets: list[str]
    marks: list[tuple[int, Marks]]
    """By position, for the messages that have any."""
    parts: list[tuple[int, int]]
    """By position, how many parts each message that calls a join has."""
    ready_in: float | None = None

    @property
    def envelope_count(self) -> int:
        return len(self.tickets) + sum(count for _, count in self.parts)

    def deliveries(self, envelopes: Iterator[Envelope]) -> list[Delivery]:
        deliveries: list[Delivery] = []
        for position, count in self.parts:
            deliveries += map(Delivery, self.tickets[len(deliveries) : position + 1], envelopes)
            call = deliveries[position]
            call.parts = _by_path(islice(envelopes, count), call.envelope.id)
        deliveries += map(Delivery, self.tickets[len(deliveries) :], envelopes)
        for position, marks in self.marks:
            marked = deliveries[position]
            marked.attempts, marked.strikes = marks.attempts, marks.strikes
            marked.alone = marks.alone
        return deliveries


class Exchanged(Struct):
    now: float
    confirmed: int
    handouts: list[Handout]
    depths: list[Depth]

    def reply(self, watched: Iterable[str], pieces: list[bytes]) -> Reply:
        reply = Reply(now=self.now, depths=dict(zip(watched, self.depths, strict=True)))
        envelopes = iter(to_envelopes(pieces, sum(h.envelope_count for h in self.handouts)))
        for handout in self.handouts:
            if handout.tickets:
                reply.claimed.setdefault(handout.pipe, []).extend(handout.deliveries(envelopes))
            if handout.ready_in is not None:
                reply.ready_in[handout.pipe] = handout.ready_in
        return reply


def _by_path(parts: Iterable[Envelope], group: str) -> list[Envelope]:
    return sorted(parts, key=lambda part: [m.path for m in part.groups or () if m.group == group])
