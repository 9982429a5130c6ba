"""Moving messages between states, inside one transaction."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import apsw
import msgspec
from msgspec.structs import replace

from duto.brokers.stores.ranges import Range, ranges_of, runs
from duto.brokers.stores.sqlite.bundles import Place, cut, isolate, put, unpack_bundle
from duto.brokers.stores.sqlite.groups import Groups
from duto.brokers.stores.sqlite.pipes import PipeRow, Pipes
from duto.brokers.stores.sqlite.schema import State
from duto.model.bundle import Bundle, is_small_claim, one_by_one
from duto.model.envelope import Envelope, Outgoing, pack, unpack, unpack_all
from duto.model.records import (
    CLAIM_BYTES,
    Claimed,
    DeadLetter,
    Death,
    Delivery,
    Depth,
    PutBack,
    deliveries,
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
        self._count = pipes.count_column

    def add(self, name: str, additions: Sequence[Outgoing | Bundle]) -> None:
        pipe = self._pipes[name]
        for kind, run in groupby(additions, type):
            items: list[Any] = list(run)
            if kind is Outgoing or (pipe.ordered and any(bundle.keys for bundle in items)):
                self._add_messages(pipe, items if kind is Outgoing else list(one_by_one(items)))
            else:
                self._add_bundles(pipe, items)

    def _next_seq(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(seq), 0) + 1 FROM messages").get)

    def _add_bundles(self, pipe: PipeRow, bundles: list[Bundle]) -> None:
        firsts = list(accumulate(map(len, bundles), initial=self._next_seq()))
        self._pipes.add_load(pipe, firsts[-1] - firsts[0])
        for bundle, first in zip(bundles, firsts, strict=False):
            stamped = replace(bundle, first=first, sent_at=self._now)
            put(self._db, (pipe.id, READY, -bundle.priority), stamped)

    def _add_messages(self, pipe: PipeRow, messages: Sequence[Outgoing]) -> None:
        self._pipes.add_load(pipe, len(messages))
        first = self._next_seq()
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

    def has_waiting(self, name: str) -> bool:
        """Ready or delayed. Most claims of a small round find neither."""
        query = f"SELECT 1 FROM queue WHERE pipe = ? AND state <= {DELAYED} LIMIT 1"
        return bool(self._db.execute(query, (self._pipes[name].id,)).get)

    def room_in_slots(self, name: str, lease: int, calls: int, call_size: int) -> int:
        """How many more messages this lease may hold, if all together may make so many calls."""
        used = self._db.execute(
            "SELECT coalesce(sum(iif(place = ?2, n, (n + ?3 - 1) / ?3 * ?3)), 0) FROM "
            f"(SELECT place, sum({self._count}) AS n FROM queue "
            f"WHERE pipe = ?1 AND state = {IN_FLIGHT} GROUP BY place)",
            (self._pipes[name].id, lease, call_size),
        ).get
        return max(0, calls * call_size - int(used))

    def claim(self, name: str, lease: int, limit: int, *, is_runner: bool) -> Claimed:
        pipe = self._pipes[name]
        self._wake_due(pipe)
        claimed = self._read_at_once(pipe, limit) or self._read_by_row(pipe, limit, is_runner)
        if claimed:
            last = claimed[-1]
            priority = last.priority if isinstance(last, Bundle) else last.envelope.priority
            taken = (
                f"FROM queue WHERE pipe = :pipe AND state = {READY} AND (place, seq) <= (:p, :s)"
            )
            self._db.execute(
                f"INSERT INTO queue SELECT pipe, {IN_FLIGHT}, :lease, seq, priority, attempts, "
                f"strikes, alone, 0 {', count' * self._pipes.has_counts} {taken}; DELETE {taken}",
                {"pipe": pipe.id, "lease": lease, "p": -priority, "s": ranges_of([last])[0][1]},
            )
        return claimed

    def _read_at_once(self, pipe: PipeRow, limit: int) -> Claimed:
        """The next ready messages, if all are small, single, untried and call no join."""
        if self._db.execute(f"SELECT {self._count} {_NEXT_READY}", (pipe.id, 1)).get != 1:
            return []
        count, plain, seqs, packed = self._db.execute(
            "SELECT count(*), count(plain), json_group_array(seq), "
            "CAST(group_concat(plain, '') AS BLOB) FROM (SELECT seq, iif(attempts + strikes + "
            f"alone + {self._count} = 1 AND length(envelope) <= ?3, envelope, NULL) AS plain "
            f"{_NEXT_READY})",
            (pipe.id, limit, CLAIM_BYTES // max(limit, 1000)),
        ).get
        envelopes = unpack_all(count, packed or b"") if plain == count else []
        if any(map(attrgetter("original"), envelopes)):
            return []
        return list(map(Delivery, msgspec.json.decode(seqs), envelopes))

    def _read_by_row(self, pipe: PipeRow, limit: int, is_runner: bool) -> Claimed:
        claimed: Claimed = []
        taken = size = 0
        cursor = self._db.execute(f"SELECT {self._count}, {_ROW} {_NEXT_READY}", (pipe.id, limit))
        for count, seq, packed, attempts, strikes, alone in cursor:
            if is_runner and claimed and strikes != claimed[0].strikes:
                break
            if is_runner and strikes:
                limit = min(limit, most_suspects(strikes))
            claimed.append(item := self._item(count, seq, packed, attempts, strikes, alone))
            taken += count
            size += len(packed) + (0 if isinstance(item, Bundle) else item.parts_bytes())
            if taken >= limit or size > CLAIM_BYTES:
                break
        cursor.close()
        if taken > limit and isinstance(item, Bundle):
            wanted = count - (taken - limit)
            starts = range(wanted, count, limit if is_small_claim(limit, count) else count)
            cut(self._db, (pipe.id, READY, -item.priority), seq, starts)
            claimed[-1] = item.slice(0, wanted)
        return claimed

    def _item(
        self, count: int, seq: int, packed: bytes, attempts: int, strikes: int, alone: int
    ) -> Delivery | Bundle:
        if count > 1:
            return replace(unpack_bundle(packed), strikes=strikes)
        delivery = Delivery(seq, unpack(packed), attempts, strikes, alone == 1)
        if delivery.envelope.original is not None:
            self._groups.add_parts(delivery)
        return delivery

    def in_flight(self, name: str, lease: int) -> list[Delivery]:
        rows = self._db.execute(
            f"SELECT {self._count}, {_ROW} FROM queue JOIN messages USING (seq) "
            f"WHERE pipe = ? AND state = {IN_FLIGHT} AND place = ? ORDER BY priority DESC, seq",
            (self._pipes[name].id, lease),
        )
        return deliveries([self._item(*row) for row in rows])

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

    def finish(self, name: str, lease: int, done: Sequence[Delivery | Bundle]) -> None:
        pipe, ranges = self._pipes[name], ranges_of(done)
        self._pipes.add_load(pipe, sum(first - last - 1 for first, last in ranges))
        self._unqueue((pipe.id, IN_FLIGHT, lease), ranges)
        self._db.executemany("DELETE FROM messages WHERE seq BETWEEN ? AND ?", ranges)
        if pipe.ordered:
            self._release_keys(pipe, [(int(d.receipt), d.envelope) for d in deliveries(done)])

    def put_back(self, name: str, lease: int, returns: Sequence[PutBack]) -> None:
        pipe = self._pipes[name]
        self._unqueue((pipe.id, IN_FLIGHT, lease), _each(r.delivery for r in returns))
        self._enqueue(pipe, returns)

    def return_bundles(self, name: str, lease: int, bundles: Sequence[Bundle]) -> None:
        pipe, ranges = self._pipes[name], ranges_of(bundles)
        if pipe.ordered:
            self.put_back(name, lease, list(map(PutBack, deliveries(bundles))))
            return
        isolate(self._db, (pipe.id, IN_FLIGHT, lease), ranges)
        self._db.executemany(
            f"UPDATE queue SET state = {READY}, place = -priority WHERE {_RANGE}",
            [(pipe.id, IN_FLIGHT, lease, *range) for range in ranges],
        )

    def bury(self, name: str, lease: int, deaths: Sequence[Death]) -> None:
        pipe = self._pipes[name]
        self._pipes.add_load(pipe, -len(deaths))
        self._isolate((pipe.id, IN_FLIGHT, lease), _each(death.delivery for death in deaths))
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
            elif returning := self.in_flight(name, lease):
                # One that was claimed before the pipe became ordered may have to wait its turn.
                self.put_back(name, lease, list(map(PutBack, returning)))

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
            f"SELECT place, seq, {self._count}, envelope FROM queue JOIN messages USING (seq) "
            "WHERE pipe = ? AND state = ? AND (place, seq) > (?, ?) AND place <= ? "
            f"ORDER BY place, seq LIMIT {PAGE}",
            (pipe.id, state, *start, self._now_ms if due_only else EVERYTHING),
        )
        page: list[Stored] = []
        for place, last, count, packed in within_size(cursor):
            envelopes = unpack_bundle(packed).envelopes() if count > 1 else [unpack(packed)]
            page += [Stored(place, *each) for each in enumerate(envelopes, last + 1 - count)]
            if len(page) >= PAGE:
                break
        return page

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
            _DEPTH.format(count=self._count), (pipe.id, limit, self._now_ms)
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
        bundles = self._db.execute(
            f"SELECT state, place, seq, {self._count} AS n FROM queue WHERE pipe = ? AND n > 1",
            (pipe.id,),
        )
        for state, place, seq, count in list(bundles):
            cut(self._db, (pipe.id, state, place), seq, range(1, count))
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
        self._db.executemany(
            "INSERT INTO queue (pipe, state, place, seq, priority, attempts, strikes, alone, due) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            rows,
        )

    def _isolate(self, place: Place, ranges: Sequence[Range]) -> None:
        if self._pipes.has_counts:
            isolate(self._db, place, ranges)

    def _unqueue(self, place: Place, ranges: Sequence[Range]) -> None:
        self._isolate(place, ranges)
        self._db.executemany(f"DELETE FROM queue WHERE {_RANGE}", [(*place, *r) for r in ranges])

    def _forget(self, pipe: PipeRow, state: int, stored: Sequence[Stored]) -> None:
        for place, there in groupby(stored, attrgetter("place")):
            self._unqueue((pipe.id, state, place), list(runs([message.seq for message in there])))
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


_ROW = "seq, envelope, attempts, strikes, alone"
_RANGE = "pipe = ? AND state = ? AND place = ? AND seq BETWEEN ? AND ?"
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
    "(SELECT coalesce(sum(n), 0) FROM "
    f"(SELECT {{count}} AS n FROM queue WHERE pipe = ?1 AND {condition} LIMIT ?2))"
    for condition in (
        f"state = {READY}",
        f"state = {DELAYED} AND place <= ?3",
        f"state = {HELD}",
        f"state = {DELAYED} AND place > ?3",
        f"state = {IN_FLIGHT}",
        f"state = {DEAD}",
    )
)


def _each(settled: Iterable[Delivery]) -> list[Range]:
    return [(int(delivery.receipt), int(delivery.receipt)) for delivery in settled]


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
