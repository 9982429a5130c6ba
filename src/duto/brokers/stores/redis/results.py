"""What the script answers. Where Lua has nothing to put in a list, it puts false."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct

from duto.brokers.stores.redis.bundles import Receipt, read_records, receipts_of
from duto.model.envelope import Envelope
from duto.model.records import Delivery, Depth, Reply

Placed = tuple[Receipt, Envelope]
"""A message with its place in its state, or its sequence number if it is in a bundle."""


class Sent(Struct):
    now: float
    count: int
    duplicates: list[tuple[int, str]]
    """A message's position, and the id of the first with its dedupe key."""


class Page(Struct):
    """Records of one of a pipe's sets, which are attached."""

    places: list[str]
    deaths: list[dict[str, Any]]
    """For dead letters: the other fields of each."""
    last: str | None = None
    """The next page starts after this."""

    def messages(self, attachments: list[bytes]) -> list[Placed]:
        found: list[Placed] = []
        records = read_records(attachments, len(self.places))
        for place, record in zip(self.places, records, strict=True):
            found += zip(receipts_of(place, len(record)), record, strict=True)
        return found


class Handout(Struct):
    """What one claim gave. The records are attached, each followed by its parts."""

    pipe: str
    tickets: list[str]
    marks: list[dict[str, Any] | bool]
    """For each record, the `attempts`, `strikes` and `alone` of its messages."""
    parts: list[int | bool]
    """For each record, how many parts it calls a join with."""
    ready_in: float | None = None

    def deliveries(self, records: Iterator[list[Envelope]]) -> list[Delivery]:
        deliveries: list[Delivery] = []
        for ticket, marks, part_count in zip(self.tickets, self.marks, self.parts, strict=True):
            record = next(records)
            receipts = receipts_of(ticket, len(record))
            if isinstance(marks, dict):
                deliveries += [
                    Delivery(r, e, **marks) for r, e in zip(receipts, record, strict=True)
                ]
            else:
                deliveries += map(Delivery, receipts, record)
            if part_count is not False:
                parts = [part for [part] in islice(records, part_count)]
                deliveries[-1].parts = _by_path(parts, record[0].id)
        return deliveries


class Exchanged(Struct):
    now: float
    confirmed: int
    handouts: list[Handout]
    depths: list[Depth]

    def reply(self, watched: Iterable[str], attachments: list[bytes]) -> Reply:
        reply = Reply(now=self.now, depths=dict(zip(watched, self.depths, strict=True)))
        count = sum(len(handout.tickets) + sum(handout.parts) for handout in self.handouts)
        records = iter(read_records(attachments, count))
        for handout in self.handouts:
            if handout.tickets:
                reply.claimed.setdefault(handout.pipe, []).extend(handout.deliveries(records))
            if handout.ready_in is not None:
                reply.ready_in[handout.pipe] = handout.ready_in
        return reply


def _by_path(parts: Iterable[Envelope], group: str) -> list[Envelope]:
    return sorted(parts, key=lambda part: [m.path for m in part.groups or () if m.group == group])
