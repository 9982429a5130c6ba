"""What was done to messages outside any hop, which a store keeps so that a trace can tell."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from duto.brokers.interface import Queue, Store
from duto.model import history
from duto.model.envelope import MIB, new_id, pack
from duto.model.records import Entry, Lease, Round
from duto.system import clock

REMOVALS = "removals"
EDITS = "edits"
KEEP_BYTES = {REMOVALS: MIB, EDITS: 4 * MIB}
"""Small, since they count against the memory of a Redis that an operator may be emptying."""
IDS_AN_ENTRY = 5000
LEASE_SECONDS = 60

How = Literal["received", "deleted", "purged"]


class Removal(Struct, array_like=True):
    how: How
    pipe: str
    at: float
    ids: Sequence[str] | None
    """With `None`, all that there were."""


class Edit(Struct):
    id: str
    pipe: str
    at: float
    original: str
    """The body that the dead letter had, as text."""


def removal_entries(how: How, pipe: str, ids: Sequence[str] | None) -> list[Entry]:
    starts = range(0, len(ids or ()), IDS_AN_ENTRY)
    pieces = [None] if ids is None else [ids[start : start + IDS_AN_ENTRY] for start in starts]
    return [_entry(REMOVALS, Removal(how, pipe, clock.wall(), piece)) for piece in pieces]


def edit_entry(id: str, pipe: str, original: str) -> Entry:
    return _entry(EDITS, Edit(id, pipe, clock.wall(), original))


def _entry(journal: str, event: Removal | Edit) -> Entry:
    return Entry(journal, pack(event), history.KEEP_SECONDS, KEEP_BYTES[journal])


def record(entries: list[Entry], broker: Queue) -> None:
    if isinstance(broker, Store):
        lease = Lease(new_id(), LEASE_SECONDS, is_runner=False)
        broker.exchange(Round(lease=lease, number=1, entries=entries, last=True))


def removals(store: Store, traces: Sequence[str]) -> Iterator[Removal]:
    """Those that may concern these traces, newest first."""
    needles = [trace.encode() for trace in traces]
    for entry in store.journal(REMOVALS):
        if entry.endswith(pack(None)) or any(needle in entry for needle in needles):
            yield msgspec.msgpack.decode(entry, type=Removal)


def edits(store: Store, trace: str) -> list[Edit]:
    """Oldest first."""
    entries = (entry for entry in store.journal(EDITS) if trace.encode() in entry)
    found = [msgspec.msgpack.decode(entry, type=Edit) for entry in entries]
    return [edit for edit in reversed(found) if edit.id.startswith(trace)]
