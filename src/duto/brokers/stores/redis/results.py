"""What the script answers. Where Lua has nothing to put in a list, it puts false."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from msgspec import Struct, json

from duto.brokers.stores.redis.records import first_receipt, read_records
from duto.model.bundle import Bundle
from duto.model.envelope import Envelope
from duto.model.records import Claimed, Delivery, Depth, Reply

Placed = tuple[str | int, Envelope]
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
        for place, record in zip(self.places, read_records(attachments), strict=True):
            if isinstance(record, Bundle):
                found += enumerate(record.envelopes(), first_receipt(place))
            else:
                found.append((place, record))
        return found


class Handout(Struct):
    """What one claim gave. The records are attached, each followed by its parts."""

    pipe: str
    tickets: list[str]
    marks: list[dict[str, Any] | bool]
    """For each record, the `attempts`, `strikes` and `alone` of its messages."""
    parts: list[int | bool]
    """For each record, how many records of parts it calls a join with."""
    keys: list[str | bool]
    """For each bundle, its keys as JSON."""
    ready_in: float | None = None

    def claimed(self, records: Iterator[Envelope | Bundle]) -> Claimed:
        claimed: Claimed = []
        all_keys = iter(self.keys)
        for ticket, marks, part_count in zip(self.tickets, self.marks, self.parts, strict=True):
            record = next(records)
            if isinstance(record, Bundle):
                record.pipe, record.first = self.pipe, first_receipt(ticket)
                record.strikes = marks["strikes"] if isinstance(marks, dict) else 0
                record.keys = json.decode(keys) if isinstance(keys := next(all_keys), str) else None
                claimed.append(record)
                continue
            delivery = (
                Delivery(ticket, record, **marks)
                if isinstance(marks, dict)
                else Delivery(ticket, record)
            )
            if part_count is not False:
                parts = list(islice(records, part_count))
                delivery.parts = _by_path([p for p in parts if isinstance(p, Envelope)], record.id)
                delivery.part_bundles = [part for part in parts if isinstance(part, Bundle)]
            claimed.append(delivery)
        return claimed


class Exchanged(Struct):
    now: float
    confirmed: int
    handouts: list[Handout]
    depths: list[Depth]

    def reply(self, watched: Iterable[str], attachments: list[bytes]) -> Reply:
        reply = Reply(now=self.now, depths=dict(zip(watched, self.depths, strict=True)))
        records = read_records(attachments)
        for handout in self.handouts:
            if handout.tickets:
                reply.claimed.setdefault(handout.pipe, []).extend(handout.claimed(records))
            if handout.ready_in is not None:
                reply.ready_in[handout.pipe] = handout.ready_in
        return reply


def _by_path(parts: Iterable[Envelope], group: str) -> list[Envelope]:
    return sorted(parts, key=lambda part: [m.path for m in part.groups or () if m.group == group])
