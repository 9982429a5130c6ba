"""What is kept about each pipe, inside one transaction."""

import apsw
from msgspec import Struct

from duto.model.records import Tally


class PipeRow(Struct):
    id: int
    ordered: bool = False
    rate_spent_until: float = 0.0
    fair: bool = False
    last_turn: int = 0


class Pipes:
    def __init__(self, db: apsw.Connection, format: int) -> None:
        self._db = db
        self.has_counts = format > 1
        """Format 1 keeps no load, and has no bundles, lanes or debouncing."""
        self.count_column = "count" if format > 1 else "1"
        self._table = "pipe_state" if format > 1 else "pipes"
        self._rows: dict[str, PipeRow] = {}

    def find(self, name: str) -> PipeRow | None:
        if name not in self._rows:
            columns = "id, ordered, rate_spent_until" + ", fair, last_turn" * self.has_counts
            query = f"SELECT {columns} FROM {self._table} WHERE name = ?"
            found = self._db.execute(query, (name,)).get
            if found is None:
                return None
            self._rows[name] = PipeRow(*found)
        return self._rows[name]

    def __getitem__(self, name: str) -> PipeRow:
        """Creates the pipe if it is new."""
        if (found := self.find(name)) is None:
            self._db.execute(f"INSERT INTO {self._table} (name) VALUES (?)", (name,))
            found = self._rows[name] = PipeRow(self._db.last_insert_rowid())
        return found

    def save(self, pipe: PipeRow) -> None:
        self._update(pipe, "ordered = ?, rate_spent_until = ?", pipe.ordered, pipe.rate_spent_until)

    def save_fairness(self, pipe: PipeRow) -> None:
        self._update(pipe, "fair = ?, last_turn = ?", pipe.fair, pipe.last_turn)

    def next_number(self, pipe: PipeRow) -> int:
        """For a message or a lane's turn, which is then behind all that the pipe has."""
        newest = self._db.execute("SELECT max(seq) FROM messages").get or 0
        return max(newest, pipe.last_turn) + 1

    def load(self, pipe: PipeRow) -> int | None:
        """Its messages that are not dead, if the store's format counts them."""
        if not self.has_counts:
            return None
        return int(self._db.execute("SELECT load FROM pipe_state WHERE id = ?", (pipe.id,)).get)

    def add_load(self, pipe: PipeRow, change: int) -> None:
        if self.has_counts:
            self._update(pipe, "load = load + ?", change)

    def add_tally(self, pipe: PipeRow, tally: Tally) -> None:
        sums = "processed = processed + ?, dropped = dropped + ?, failed = failed + ?"
        self._update(pipe, sums, tally.processed, tally.dropped, tally.failed)

    def tallies(self) -> dict[str, Tally]:
        rows = self._db.execute(f"SELECT name, processed, dropped, failed FROM {self._table}")
        return {name: Tally(*totals) for name, *totals in rows}

    def _update(self, pipe: PipeRow, changes: str, *values: float) -> None:
        self._db.execute(f"UPDATE {self._table} SET {changes} WHERE id = ?", (*values, pipe.id))
