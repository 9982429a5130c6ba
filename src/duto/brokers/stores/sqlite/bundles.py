"""Rows that stand for a bundle, inside one transaction.

Such a row is ready or in flight, and has the number of its last message. It is cut wherever its
messages part ways, and a piece of one message is stored like any other message.
"""

from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import pairwise

import apsw
import msgspec

from duto.brokers.stores.ranges import Range
from duto.model.bundle import MAX_MESSAGES, Bundle
from duto.model.envelope import pack

unpack_bundle = msgspec.msgpack.Decoder(Bundle).decode

Place = tuple[int, int, int]
"""A pipe's id, a state, and a place in that state."""
_THERE = "pipe = ? AND state = ? AND place = ?"


def isolate(db: apsw.Connection, place: Place, ranges: Sequence[Range]) -> None:
    """See that no row in that place has messages both inside and outside one of these ranges."""
    edges = sorted({edge for first, last in ranges for edge in (first, last + 1)})
    rows = db.execute(
        f"SELECT seq, count FROM queue WHERE {_THERE} AND seq BETWEEN ? AND ? AND count > 1",
        (*place, edges[0], edges[-1] + MAX_MESSAGES),
    )
    for last, count in list(rows):
        first = last + 1 - count
        if inside := edges[bisect(edges, first) : bisect(edges, last)]:
            cut(db, place, last, [edge - first for edge in inside])


def cut(db: apsw.Connection, place: Place, last: int, starts: Iterable[int]) -> None:
    """Replace a bundle by pieces. All but the first begin at these positions in it."""
    whole = unpack_bundle(db.execute("SELECT envelope FROM messages WHERE seq = ?", (last,)).get)
    row = f"queue WHERE {_THERE} AND seq = ?"
    whole.strikes = db.execute(f"SELECT strikes FROM {row}", (*place, last)).get
    for span in pairwise([0, *starts, len(whole)]):
        put(db, place, whole.slice(*span))


def put(db: apsw.Connection, place: Place, bundle: Bundle) -> None:
    count, last = len(bundle), bundle.first + len(bundle) - 1
    db.execute(
        "REPLACE INTO messages VALUES (?, ?); REPLACE INTO queue "
        "(pipe, state, place, seq, priority, strikes, count) VALUES (?, ?, ?, ?, ?, ?, ?)",
        (
            *(last, pack(bundle if count > 1 else bundle.envelopes()[0])),
            *(*place, last, bundle.priority, bundle.strikes, count),
        ),
    )
