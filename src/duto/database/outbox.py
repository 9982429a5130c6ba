"""The outbox: messages that commit with the application's writes, and wait there for a relay.

A relay deletes each row that it has passed on, and keeps no position. So a row whose transaction
commits late is found like any other.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from duto.database.links import Link, Steps
from duto.database.sql import MYSQL, PAGE, Answer, Dialect, Query, delete_by_id, digest, marks
from duto.model.envelope import Outgoing, pack
from duto.model.records import CLAIM_BYTES

_COLUMNS = "duto_outbox (pipeline, broker, pipe, job, dedupe, sent_at, message)"
_STATEMENT_BYTES = 512 * 1024
_unpack = msgspec.msgpack.Decoder(Outgoing).decode


class Address(NamedTuple):
    """Whose rows they are. A relay takes those that have its pipeline's name, or its broker."""

    pipeline: bytes
    broker: bytes


class Row(NamedTuple):
    id: int
    pipe: str
    age: float
    packed: bytes

    def message(self) -> Outgoing:
        """Its `delay` and `ttl` count from the send."""
        message, age = _unpack(self.packed), max(0.0, self.age)
        message.delay = max(0.0, message.delay - age)
        if message.envelope.ttl is not None:
            message.envelope.ttl = max(1e-6, message.envelope.ttl - age)
        return message


def add(dialect: Dialect, address: Address, messages: Sequence[Outgoing]) -> Steps[list[str]]:
    """Gives their ids, or for one whose dedupe key is waiting here already, the first's."""
    row = f"(?, ?, ?, ?, ?, {dialect.now}, ?)"
    ids: list[str] = []
    values: list[object] = []
    size = 0
    for position, message in enumerate(messages, 1):
        envelope, packed = message.envelope, pack(message)
        job = None if message.keep is None else digest(envelope.id)
        key = envelope.dedupe and digest(address.pipeline.hex(), message.pipe, envelope.dedupe)
        own = [*address, message.pipe, job, key, packed]
        ids.append(envelope.id)
        if not key:
            values += own
            size += len(packed)
        is_full = size > _STATEMENT_BYTES or len(values) >= len(own) * PAGE
        if values and (key or is_full or position == len(messages)):
            rows = marks(len(values) // len(own), row)
            yield Query(f"INSERT INTO {_COLUMNS} VALUES {rows}", values)
            values, size = [], 0
        if key:
            answer: Answer = yield Query(dialect.insert_new.format(f"{_COLUMNS} VALUES {row}"), own)
            if not answer.changed:
                latest = " LOCK IN SHARE MODE" * (dialect is MYSQL)  # Not the snapshot's.
                select = f"SELECT message FROM duto_outbox WHERE dedupe = ?{latest}"
                for (first,) in (yield Query(select, [key])).rows:
                    ids[-1] = _unpack(first).envelope.id
    return ids


def oldest(
    link: Link, address: Address, *, after: int = 0, skipping: Collection[str] = ()
) -> list[Row]:
    """A page of rows, of about the bytes of a claim."""
    others = f"AND pipe NOT IN ({marks(len(skipping))})" if skipping else ""
    select = (
        "SELECT id, length(message) FROM duto_outbox "
        f"WHERE id > ? AND (pipeline = ? OR broker = ?) {others} ORDER BY id LIMIT {PAGE}"
    )
    ids, size = [], 0
    for id, length in link.execute(Query(select, [after, *address, *skipping])).rows:
        ids.append(id)
        if (size := size + length) > CLAIM_BYTES:
            break
    if not ids:
        return []
    select = (
        f"SELECT id, pipe, {link.dialect.now} - sent_at, message FROM duto_outbox "
        f"WHERE id IN ({marks(len(ids))}) ORDER BY id"
    )
    rows = link.execute(Query(select, ids)).rows
    return [Row(id, pipe, float(age), bytes(packed)) for id, pipe, age, packed in rows]


def newest_id(link: Link) -> int:
    return int(link.execute(Query("SELECT max(id) FROM duto_outbox")).rows[0][0] or 0)


def row_of_job(link: Link, job_id: str) -> int | None:
    rows = link.execute(Query("SELECT id FROM duto_outbox WHERE job = ?", [digest(job_id)])).rows
    return rows[0][0] if rows else None


def remove(link: Link, rows: Sequence[Row]) -> None:
    if rows:
        link.execute(delete_by_id(link.dialect, "duto_outbox", [row.id for row in rows]))
