"""What is kept beside the messages, inside one transaction: values, receipts and journals."""

from collections.abc import Sequence

import apsw
from msgspec.structs import asdict

from duto.errors import Conflict
from duto.model.records import Entry, Value, Write

_LAST_CHARACTER = "\U0010ffff"


class Values:
    def __init__(self, db: apsw.Connection, now: float, format: int) -> None:
        self._db = db
        self._now = now
        self._has_only_data = format == 1

    def read(self, prefixes: Sequence[str]) -> dict[str, Value]:
        query = "SELECT name, value, count, version FROM named_values WHERE expires_at > ?3 AND"
        if self._has_only_data:
            query = "SELECT name, value FROM records WHERE ?3 AND"
        rows = self._db.executemany(
            f"{query} name BETWEEN ?1 AND ?2",
            [(prefix, prefix + _LAST_CHARACTER, self._now) for prefix in prefixes],
        )
        return {name: Value(*fields) for name, *fields in rows}

    def check(self, writes: Sequence[Write]) -> None:
        stale = {w.name for w in writes if w.expect is not None and w.expect != self._version(w)}
        if stale:
            raise Conflict(sorted(stale))

    def write(self, writes: Sequence[Write]) -> None:
        versions = [
            self._db.execute(self._statement(write), {**asdict(write), "now": self._now}).get
            for write in writes
        ]
        if added := versions.count(1):
            _drop_expired(self._db, "named_values", "name", self._now, added)

    def _statement(self, write: Write) -> str:
        if write.delete:
            table = "records" if self._has_only_data else "named_values"
            return f"DELETE FROM {table} WHERE name = :name"
        if self._has_only_data:
            return "REPLACE INTO records VALUES (:name, :data)"
        return (
            "REPLACE INTO named_values SELECT :name, coalesce(:data, value, x''), "
            "coalesce(count, 0) + :add, coalesce(version, 0) + 1, coalesce(:now + :keep, 9e999) "
            "FROM (SELECT 1) LEFT JOIN named_values ON name = :name AND expires_at > :now "
            "RETURNING version"
        )

    def _version(self, write: Write) -> int:
        query = "SELECT version FROM named_values WHERE name = ? AND expires_at > ?"
        return self._db.execute(query, (write.name, self._now)).get or 0


class Seen:
    """Dedupe keys, whose scope is their pipe, and receipts, whose scope has a space in it."""

    def __init__(self, db: apsw.Connection, now: float) -> None:
        self._db = db
        self._now = now
        self._added = 0

    def recall(self, scope: str, key: str) -> str | None:
        query = "SELECT id FROM seen WHERE scope = ? AND key = ? AND expires_at > ?"
        found: str | None = self._db.execute(query, (scope, key, self._now)).get
        return found

    def remember(self, scope: str, key: str, id: str, seconds: float) -> None:
        row = scope, key, id, self._now + seconds
        self._db.execute("REPLACE INTO seen VALUES (?, ?, ?, ?)", row)
        self._added += 1

    def forget(self, scope: str, key: str, id: str) -> None:
        row = scope, key, id
        self._db.execute("DELETE FROM seen WHERE scope = ? AND key = ? AND id = ?", row)

    def drop_expired(self) -> None:
        if self._added:
            _drop_expired(self._db, "seen", "scope, key", self._now, self._added)


def _drop_expired(db: apsw.Connection, table: str, key: str, now: float, added: int) -> None:
    """Twice as many rows as were added, so that the table shrinks with no sweeper."""
    db.execute(
        f"DELETE FROM {table} WHERE ({key}) IN "
        f"(SELECT {key} FROM {table} WHERE expires_at <= ? LIMIT ?)",
        (now, 2 * added),
    )


def append_entry(db: apsw.Connection, now: float, entry: Entry) -> None:
    position = db.execute(
        "SELECT coalesce(max(position), 0) + ? FROM journals WHERE name = ?",
        (len(entry.data), entry.journal),
    ).get
    db.execute(
        "INSERT INTO journals VALUES (:journal, :position, :now, :data);"
        "DELETE FROM journals WHERE name = :journal AND position < (SELECT position FROM journals "
        "WHERE name = :journal AND position > :position - :keep_bytes "
        "AND written_at >= :now - :keep_seconds ORDER BY position LIMIT 1)",
        {**asdict(entry), "position": position, "now": now},
    )
