"""Moving messages between states, inside one transaction."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import apsw
import msgspec

from duto.brokers.stores.ranges import runs
from duto.brokers.stores.sqlite.groups import Groups
from duto.brokers.stores.sqlite.pipes import PipeRow, Pipes
from duto.brokers.stores.sqlite.schema import State
from duto.model.envelope import Envelope, Outgoing, pack, unpack, unpack_all
from duto.model.records import (
    CLAIM_BYTES,
    DeadLetter,
    Death,
    Delivery,
    Depth,
    PutBack,
    most_suspects,
)

READY, DELAYED, HELD, IN_FLIGHT, DEAD = map(int, State)
EVERYTHING = 2**62
PAGE = 500


class Stored(NamedTuple):
    """A message, and the key of its row in the queue."""

    place: int
    seq: int
    envelope: Envelope


class Queues:
    def __init__(self, db: apsw.Connection, now: float, pipes: Pipes, groups: Groups) -> None:
        self._db = db
        self._now = now
        self._now_ms = math.floor(now * 1000)
        self._pipes = pipes
        self._groups = groups

    def add(self, name: str, messages: Sequence[Outgoing]) -> None:
        pipe = self._pipes[name]
        self._pipes.add_load(pipe, len(messages))
        first = self._db.execute("SELECT coalesce(max(seq), 0) + 1 FROM messages").get
        envelopes = [message.envelope for message in messages]
        for envelope in envelopes:
            envelope.sent_at = self._now
        packed = list(map(pack, envelopes))
        starts = accumulate(map(len, packed), initial=1)
        spans = [start << 32 | len(data) for data, start in zip(packed, starts, strict=False)]
        # One statement, not one a row: each gives up the GIL, and then waits to get it back.
        self._db.execute(
            "INSERT INTO messages SELECT ? + key, substr(?, value >> 32, value & 0xffffffff) "
            "FROM json_each(?)",
            (first, b"".join(packed), msgspec.json.encode(spans).decode()),
        )
        priority, *others = {envelope.priority for envelope in envelopes}
        if not (pipe.ordered or others or any(map(attrgetter("delay"), messages))):
            self._db.execute(
                "INSERT INTO queue (pipe, state, place, seq, priority) "
                f"SELECT ?1, {READY}, -?2, seq, ?2 FROM messages WHERE seq >= ?3",
                (pipe.id, priority, first),
            )
            return
        numbered = list(enumerate(messages, first))
        if pipe.ordered:
            self._index_keys(pipe, [(seq, message.envelope) for seq, message in numbered])
        self._enqueue(pipe, [PutBack(Delivery(seq, m.envelope), m.delay) for seq, m in numbered])

    def claim(self, name: str, lease: int, limit: int, *, is_runner: bool) -> list[Delivery]:
        pipe = self._pipes[name]
        self._wake_due(pipe)
        claimed = self._read_at_once(pipe, limit)
        if claimed is None:
            claimed = self._read_by_row(pipe, limit, is_runner=is_runner)
        if claimed:
            taken = (
                f"FROM queue WHERE pipe = :pipe AND state = {READY} AND (place, seq) <= (:p, :s)"
            )
            last = claimed[-1]
            self._db.execute(
                f"INSERT INTO queue SELECT pipe, {IN_FLIGHT}, :lease, seq, priority, attempts, "
                f"strikes, alone, 0 {taken}; DELETE {taken}",
                {"pipe": pipe.id, "lease": lease, "p": -last.envelope.priority, "s": last.receipt},
            )
        return claimed

    def _read_at_once(self, pipe: PipeRow, limit: int) -> list[Delivery] | None:
        """The next ready messages, unless one is large, has failed before or calls a join."""
        count, plain, seqs, packed = self._db.execute(
            "SELECT count(*), count(plain), json_group_array(seq), "
            "CAST(group_concat(plain, '') AS BLOB) FROM (SELECT seq, iif(attempts + strikes + "
            f"alone = 0 AND length(envelope) <= ?3, envelope, NULL) AS plain {_NEXT_READY})",
            (pipe.id, limit, CLAIM_BYTES // max(limit, 1000)),
        ).get
        if plain < count:
            return None
        envelopes = unpack_all(count, packed or b"")
        if any(map(attrgetter("original"), envelopes)):
            return None
        return list(map(Delivery, msgspec.json.decode(seqs), envelopes))

    def _read_by_row(self, pipe: PipeRow, limit: int, *, is_runner: bool) -> list[Delivery]:
        claimed: list[Delivery] = []
        size = 0
        cursor = self._db.execute(f"SELECT {_DELIVERY} {_NEXT_READY}", (pipe.id, limit))
        for seq, packed, attempts, strikes, alone in cursor:
            if is_runner and claimed and strikes != claimed[0].strikes:
                break
            claimed.append(self._delivery(seq, packed, attempts, strikes, alone))
            size += len(packed) + sum(len(part.body) for part in claimed[-1].parts or ())
            is_enough = is_runner and strikes and len(claimed) == most_suspects(strikes)
            if size > CLAIM_BYTES or is_enough:
                break
        cursor.close()
        return claimed

    def _delivery(
        self, seq: int, packed: bytes, attempts: int, strikes: int, alone: int
    ) -> Delivery:
        envelope = unpack(packed)
        parts = None if envelope.original is None else self._groups.parts(envelope.id)
        return Delivery(seq, envelope, attempts, strikes, alone == 1, parts)

    def in_flight(self, name: str, lease: int) -> list[Delivery]:
        rows = self._db.execute(
            f"SELECT {_DELIVERY} FROM queue JOIN messages USING (seq) "
            f"WHERE pipe = ? AND state = {IN_FLIGHT} AND place = ? ORDER BY priority DESC, seq",
            (self._pipes[name].id, lease),
        )
        return [self._delivery(*row) for row in rows]

    def _wake_due(self, pipe: PipeRow) -> None:
        # In bites, so that a million falling due at once hold the lock for no long time.
        delayed = f"pipe = ? AND state = {DELAYED}"
        last = self._db.execute(
            f"SELECT * FROM (SELECT place, seq FROM queue WHERE {delayed} AND place <= ? "
            "ORDER BY place, seq LIMIT 10000) ORDER BY place DESC, seq DESC LIMIT 1",
            (pipe.id, self._now_ms),
        ).get
        if last is not None:
            self._db.execute(
                f"UPDATE queue SET state = {READY}, place = -priority, due = 0 "
                f"WHERE {delayed} AND (place, seq) <= (?, ?)",
                (pipe.id, *last),
            )

    def next_due_in(self, name: str) -> float | None:
        due = self._db.execute(
            f"SELECT min(place) FROM queue WHERE pipe = ? AND state = {DELAYED}",
            (self._pipes[name].id,),
        ).get
        return None if due is None else max(0.0, due / 1000 - self._now)

    def finish(self, name: str, lease: int, done: Sequence[Delivery]) -> None:
        pipe = self._pipes[name]
        ranges = list(runs(sorted([int(delivery.receipt) for delivery in done])))
        self._pipes.add_load(pipe, -len(done))
        self._unqueue(pipe, lease, ranges)
        self._db.executemany("DELETE FROM messages WHERE seq BETWEEN ? AND ?", ranges)
        if pipe.ordered:
            self._release_keys(pipe, [(int(d.receipt), d.envelope) for d in done])

    def put_back(self, name: str, lease: int, returns: Sequence[PutBack]) -> None:
        pipe = self._pipes[name]
        self._unqueue(pipe, lease, runs(sorted(int(r.delivery.receipt) for r in returns)))
        self._enqueue(pipe, returns)

    def bury(self, name: str, lease: int, deaths: Sequence[Death]) -> None:
        pipe = self._pipes[name]
        self._pipes.add_load(pipe, -len(deaths))
        for death in deaths:
            seq = death.delivery.receipt
            self._db.execute(
                f"UPDATE queue SET state = {DEAD}, place = 0, attempts = ? "
                f"WHERE pipe = ? AND state = {IN_FLIGHT} AND place = ? AND seq = ?;"
                "INSERT INTO deaths VALUES (?, ?, ?, ?)",
                (
                    *(death.delivery.attempts, pipe.id, lease, seq),
                    *(seq, self._now, death.error, death.traceback),
                ),
            )

    def release_lease(self, lease: int, *, strike: bool) -> None:
        for name in self._pipes.tallies():
            pipe = self._pipes[name]
            held = f"WHERE pipe = {pipe.id} AND state = {IN_FLIGHT} AND place = {lease}"
            self._db.execute(f"UPDATE queue SET strikes = strikes + ? {held}", (strike,))
            if not pipe.ordered:
                self._db.execute(f"UPDATE queue SET state = {READY}, place = -priority {held}")
            elif deliveries := self.in_flight(name, lease):
                # One that was claimed before the pipe became ordered may have to wait its turn.
                self.put_back(name, lease, list(map(PutBack, deliveries)))

    def revive(self, name: str, dead: Sequence[Stored]) -> None:
        pipe = self._pipes[name]
        self._pipes.add_load(pipe, len(dead))
        self._forget(pipe, DEAD, dead)
        for _, seq, envelope in dead:
            self._lift_ttl(seq, envelope)
            for later, packed in self._db.execute(_HELD_BEHIND, (pipe.id, envelope.key, seq)):
                self._lift_ttl(later, unpack(packed))
        self._enqueue(pipe, [PutBack(Delivery(seq, envelope)) for _, seq, envelope in dead])

    def _lift_ttl(self, seq: int, envelope: Envelope) -> None:
        if envelope.ttl is not None:
            envelope.ttl = None
            self._db.execute(
                "UPDATE messages SET envelope = ? WHERE seq = ?", (pack(envelope), seq)
            )

    def remove(self, name: str, state: int, stored: Sequence[Stored]) -> None:
        pipe = self._pipes[name]
        if state != DEAD:
            self._pipes.add_load(pipe, -len(stored))
        self._forget(pipe, state, stored)
        self._db.executemany("DELETE FROM messages WHERE seq = ?", [(s.seq,) for s in stored])
        if pipe.ordered:
            self._release_keys(pipe, [(s.seq, s.envelope) for s in stored])

    def page(
        self, name: str, state: int, after: Stored | None, *, due_only: bool = False
    ) -> list[Stored]:
        """The next messages of one state, in its order."""
        if (pipe := self._pipes.find(name)) is None:
            return []
        start = after[:2] if after else (-EVERYTHING, 0)
        cursor = self._db.execute(
            "SELECT place, seq, envelope FROM queue JOIN messages USING (seq) "
            "WHERE pipe = ? AND state = ? AND (place, seq) > (?, ?) AND place <= ? "
            f"ORDER BY place, seq LIMIT {PAGE}",
            (pipe.id, state, *start, self._now_ms if due_only else EVERYTHING),
        )
        return [Stored(place, seq, unpack(packed)) for place, seq, packed in within_size(cursor)]

    def dead_letter(self, name: str, stored: Stored) -> DeadLetter:
        details = self._db.execute(
            "SELECT attempts, error, traceback, died_at FROM queue JOIN deaths USING (seq) "
            f"WHERE pipe = ? AND state = {DEAD} AND place = 0 AND seq = ?",
            (self._pipes[name].id, stored.seq),
        ).get
        return DeadLetter(stored.envelope, *details)

    def load(self, name: str, limit: int) -> int:
        counted = self._pipes.load(self._pipes[name])
        return self.depth(name, limit).load if counted is None else counted

    def depth(self, name: str, limit: int = EVERYTHING) -> Depth:
        if (pipe := self._pipes.find(name)) is None:
            return Depth()
        ready, due, held, delayed, in_flight, dead = self._db.execute(
            _DEPTH, (pipe.id, limit, self._now_ms)
        ).get
        return Depth(ready + due, held, delayed, in_flight, dead)

    def set_ordered(self, name: str, ordered: bool) -> None:
        pipe = self._pipes[name]
        if pipe.ordered == ordered:
            return
        pipe.ordered = ordered
        self._pipes.save(pipe)
        if not ordered:
            self._db.execute(f"{_UNHOLD} AND pipe = ?2", (self._now_ms, pipe.id))
            self._db.execute("DELETE FROM keyed WHERE pipe = ?", (pipe.id,))
            return
        rows = self._db.execute(
            "SELECT seq, envelope FROM queue JOIN messages USING (seq) WHERE pipe = ?", (pipe.id,)
        )
        self._index_keys(pipe, ((seq, unpack(packed)) for seq, packed in rows))
        self._db.execute(
            f"UPDATE queue SET state = {HELD}, place = 0 "
            f"WHERE pipe = ?1 AND state IN ({READY}, {DELAYED}) AND +seq IN ("
            "SELECT seq FROM keyed AS later WHERE pipe = ?1 AND seq > "
            "(SELECT min(seq) FROM keyed WHERE pipe = ?1 AND key = later.key))",
            (pipe.id,),
        )

    def _enqueue(self, pipe: PipeRow, entries: Iterable[PutBack]) -> None:
        rows = []
        for entry in entries:
            message, envelope = entry.delivery, entry.delivery.envelope
            due = math.ceil((self._now + entry.delay) * 1000) if entry.delay else 0
            key = envelope.key if pipe.ordered else None
            if key is not None and self._oldest(pipe, key) != message.receipt:
                state, place = HELD, 0
            else:
                state, place = (DELAYED, due) if due else (READY, -envelope.priority)
            marks = (message.attempts, message.strikes, message.alone)
            rows.append((pipe.id, state, place, message.receipt, envelope.priority, *marks, due))
        self._db.executemany("INSERT INTO queue VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def _unqueue(self, pipe: PipeRow, lease: int, ranges: Iterable[tuple[int, int]]) -> None:
        self._db.executemany(
            f"DELETE FROM queue WHERE pipe = ? AND state = {IN_FLIGHT} AND place = ? "
            "AND seq BETWEEN ? AND ?",
            [(pipe.id, lease, first, last) for first, last in ranges],
        )

    def _forget(self, pipe: PipeRow, state: int, stored: Sequence[Stored]) -> None:
        self._db.executemany(
            "DELETE FROM queue WHERE pipe = ? AND state = ? AND place = ? AND seq = ?",
            [(pipe.id, state, place, seq) for place, seq, _ in stored],
        )
        if state == DEAD:
            self._db.executemany("DELETE FROM deaths WHERE seq = ?", [(s.seq,) for s in stored])

    def _index_keys(self, pipe: PipeRow, messages: Iterable[tuple[int, Envelope]]) -> None:
        self._db.executemany(
            "INSERT INTO keyed VALUES (?, ?, ?)",
            ((pipe.id, e.key, seq) for seq, e in messages if e.key is not None),
        )

    def _oldest(self, pipe: PipeRow, key: str) -> int | None:
        oldest: int | None = self._db.execute(
            "SELECT min(seq) FROM keyed WHERE pipe = ? AND key = ?", (pipe.id, key)
        ).get
        return oldest

    def _release_keys(self, pipe: PipeRow, gone: Sequence[tuple[int, Envelope]]) -> None:
        keyed = [(pipe.id, e.key, seq) for seq, e in gone if e.key is not None]
        self._db.executemany("DELETE FROM keyed WHERE pipe = ? AND key = ? AND seq = ?", keyed)
        self._db.executemany(
            f"{_UNHOLD} AND pipe = ?2 AND place = 0 "
            "AND seq = (SELECT min(seq) FROM keyed WHERE pipe = ?2 AND key = ?3)",
            [(self._now_ms, pipe.id, key) for key in {key for _, key, _ in keyed}],
        )


_DELIVERY = "seq, envelope, attempts, strikes, alone"
_NEXT_READY = (
    f"FROM queue JOIN messages USING (seq) WHERE pipe = ?1 AND state = {READY} "
    "ORDER BY place, seq LIMIT ?2"
)
_HELD_BEHIND = (
    "SELECT seq, envelope FROM keyed CROSS JOIN queue USING (pipe, seq) JOIN messages USING (seq) "
    f"WHERE pipe = ? AND key = ? AND seq > ? AND state = {HELD} AND place = 0"
)
_UNHOLD = (
    f"UPDATE queue SET state = iif(due > ?1, {DELAYED}, {READY}), "
    f"place = iif(due > ?1, due, -priority) WHERE state = {HELD}"
)
_DEPTH = "SELECT " + ", ".join(
    f"(SELECT count(*) FROM (SELECT 1 FROM queue WHERE pipe = ?1 AND {condition} LIMIT ?2))"
    for condition in (
        f"state = {READY}",
        f"state = {DELAYED} AND place <= ?3",
        f"state = {HELD}",
        f"state = {DELAYED} AND place > ?3",
        f"state = {IN_FLIGHT}",
        f"state = {DEAD}",
    )
)


def within_size(cursor: apsw.Cursor) -> list[Any]:
    """Rows that end with a blob, until they pass the size of a claim."""
    rows, size = [], 0
    for row in cursor:
        rows.append(row)
        size += len(row[-1])
        if size > CLAIM_BYTES:
            break
    cursor.close()
    return rows
