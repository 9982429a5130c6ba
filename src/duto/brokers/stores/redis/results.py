"""What the script answers."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct

from duto.brokers.stores.redis.bundles import Receipt, read_records, receipts_of
from duto.brokers.stores.redis.requests import Marks
from duto.model.envelope import Envelope
from duto.model.records import Delivery, Depth, Reply

Placed = tuple[Receipt, Envelope]
"""A message with its place in its state, or its sequence number if it is in a bundle."""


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
    """Records of one state, which follow as blobs."""

    places: list[str]
    deaths: list[Obituary]
    last: str | None = None
    """The next page starts after this."""

    def messages(self, pieces: list[bytes]) -> list[Placed]:
        found: list[Placed] = []
        for place, record in zip(self.places, read_records(pieces, len(self.places)), strict=True):
            found += zip(receipts_of(place, len(record)), record, strict=True)
        return found


class Handout(Struct):
    """What one claim gave. The records follow as blobs, each followed by its parts."""

    pipe: str
    tickets: list[str]
    marks: list[tuple[int, Marks]]
    """By position among the messages, for those that have any."""
    parts: list[tuple[int, int]]
    """By position among the tickets, how many parts each one that calls a join has."""
    ready_in: float | None = None

    @property
    def record_count(self) -> int:
        return len(self.tickets) + sum(count for _, count in self.parts)

    def deliveries(self, records: Iterator[list[Envelope]]) -> list[Delivery]:
        deliveries: list[Delivery] = []
        part_counts = dict(self.parts)
        for position, ticket in enumerate(self.tickets):
            record = next(records)
            if position in part_counts:
                parts = [part for [part] in islice(records, part_counts[position])]
                deliveries.append(Delivery(ticket, record[0], parts=_by_path(parts, record[0].id)))
            else:
                deliveries += map(Delivery, receipts_of(ticket, len(record)), record)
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
        records = iter(read_records(pieces, sum(h.record_count for h in self.handouts)))
        for handout in self.handouts:
            if handout.tickets:
                reply.claimed.setdefault(handout.pipe, []).extend(handout.deliveries(records))
            if handout.ready_in is not None:
                reply.ready_in[handout.pipe] = handout.ready_in
        return reply


def _by_path(parts: Iterable[Envelope], group: str) -> list[Envelope]:
    return sorted(parts, key=lambda part: [m.path for m in part.groups or () if m.group == group])
