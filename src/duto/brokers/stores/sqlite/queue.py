"""Moving messages between states, inside one transaction."""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import apsw
import msgspec
from msgspec.structs import replace

from duto.brokers.interface import LONGEST_DEBOUNCE, RENUMBERED_BYTES, too_old_to
from duto.brokers.stores.ranges import Range, ranges_of, runs
from duto.brokers.stores.sqlite.bundles import Place, cut, isolate, put, unpack_bundle
from duto.brokers.stores.sqlite.groups import Groups
from duto.brokers.stores.sqlite.lanes import Lanes, as_json, lane_of
from duto.brokers.stores.sqlite.pipes import PipeRow, Pipes
from duto.brokers.stores.sqlite.schema import DEAD, DELAYED, HELD, IN_FLIGHT, READY
from duto.model.bundle import Bundle, one_by_one
from duto.model.envelope import Envelope, Outgoing, pack, unpack
from duto.model.records import (
    CLAIM_BYTES,
    DeadLetter,
    Death,
    Delivery,
    Depth,
    PutBack,
    deliveries,
)

EVERYTHING = 2**62
PAGE = 500


class Stored(NamedTuple):
    """A message, and the key of its row in the queue."""

    place: int
    seq: int
    envelope: Envelope


class Queues:
    def __init__(
        self, db: apsw.Connection, now: float, pipes: Pipes, groups: Groups, lanes: Lanes
    ) -> None:
        self._db = db
        self._now = now
        self._now_ms = math.floor(now * 1000)
        self._pipes = pipes
        self._groups = groups
        self._lanes = lanes
        self._count = pipes.count_column

    def add(self, name: str, additions: Sequence[Outgoing | Bundle]) -> None:
        pipe = self._pipes[name]
        for kind, run in groupby(additions, type):
            items: list[Any] = list(run)
            if kind is Outgoing:
                self._add_singles(name, items)
            elif pipe.fair or (pipe.ordered and any(bundle.keys for bundle in items)):
                self._add_messages(pipe, list(one_by_one(items)))
            else:
                self._add_bundles(pipe, items)

    def _add_singles(self, name: str, messages: list[Outgoing]) -> None:
        for seconds, run in groupby(messages, attrgetter("debounce")):
            if seconds:
                for message in run:
                    self._debounce(name, message)
            else:
                self._add_messages(self._pipes[name], list(run))

    def debounced(self, name: str, key: str | None) -> Any:
        """The row of the message that a debounced one of this key would replace, or None."""
        if not self._pipes.has_counts:
            raise too_old_to("debounce messages")
        return self._db.execute(
            "SELECT state, place, seq, debounced_since FROM queue INDEXED BY queue_debounced "
            "WHERE pipe = ? AND debounced = ?",
            (self._pipes[name].id, key),
        ).get

    def _debounce(self, name: str, message: Outgoing) -> None:
        pipe, envelope, since, number = self._pipes[name], message.envelope, self._now, None
        if old := self.debounced(name, envelope.key):
            state, place, seq, since = old
            behind = "SELECT 1 FROM keyed WHERE pipe = ? AND key = ? AND seq > ? LIMIT 1"
            number = None if self._db.execute(behind, (pipe.id, envelope.key, seq)).get else seq
            # Removing it needs only its key, which the new one shares.
            self.remove(name, state, [Stored(place, seq, envelope)])
        delay = min(message.debounce, since + LONGEST_DEBOUNCE * message.debounce - self._now)
        self._add_messages(pipe, [Outgoing(name, envelope, delay)], number, since)

    def _add_bundles(self, pipe: PipeRow, bundles: list[Bundle]) -> None:
        firsts = list(accumulate(map(len, bundles), initial=self._pipes.next_number(pipe)))
        self._pipes.add_load(pipe, firsts[-1] - firsts[0])
        for bundle, first in zip(bundles, firsts, strict=False):
            stamped = replace(bundle, first=first, sent_at=self._now)
            put(self._db, (pipe.id, READY, -bundle.priority), stamped)

    def _add_messages(
        self,
        pipe: PipeRow,
        messages: Sequence[Outgoing],
        first: int | None = None,
        debounced_since: float | None = None,
    ) -> None:
        self._pipes.add_load(pipe, len(messages))
        first = first or self._pipes.next_number(pipe)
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
        is_plain = not (pipe.ordered or pipe.fair or debounced_since or others)
        if is_plain and not any(map(attrgetter("delay"), messages)):
            self._db.execute(
                "INSERT INTO queue (pipe, state, place, seq, priority) "
                f"SELECT ?1, {READY}, -?2, seq, ?2 FROM messages WHERE seq >= ?3",
                (pipe.id, priority, first),
            )
            return
        numbered = list(enumerate(messages, first))
        if pipe.ordered:
            self._index_keys(pipe, [(seq, message.envelope) for seq, message in numbered])
        entries = [PutBack(Delivery(seq, m.envelope), m.delay) for seq, m in numbered]
        self._enqueue(pipe, entries, debounced_since=debounced_since)

    def item(
        self, count: int, seq: int, packed: bytes, attempts: int, strikes: int, alone: int
    ) -> Delivery | Bundle:
        if count > 1:
            return replace(unpack_bundle(packed), strikes=strikes)
        return self.delivery(seq, packed, attempts, strikes, alone)

    def delivery(
        self, seq: int, packed: bytes, attempts: int, strikes: int, alone: int
    ) -> Delivery:
        delivery = Delivery(seq, unpack(packed), attempts, strikes, alone == 1)
        if delivery.envelope.original is not None:
            self._groups.add_parts(delivery)
        return delivery

    def in_flight(self, name: str, lease: int) -> list[Delivery]:
        rows = self._db.execute(
            f"SELECT {self._count}, {ROW} FROM queue JOIN messages USING (seq) "
            f"WHERE pipe = ? AND state = {IN_FLIGHT} AND place = ?",
            (self._pipes[name].id, lease),
        )
        return deliveries([self.item(*row) for row in rows])

    def wake_due(self, pipe: PipeRow) -> None:
        # In bites, so that a million falling due at once hold the lock for no long time.
        delayed = f"pipe = ? AND state = {DELAYED}"
        retry_size = "iif(is_retry, (SELECT length(envelope) FROM messages WHERE seq = q.seq), 0)"
        found = self._db.execute(
            "SELECT json_group_array(json_array(place, seq, "
            f"{f'{retry_size}, lane' if self._pipes.has_counts else '0, NULL'})) FROM (SELECT * "
            f"FROM queue WHERE {delayed} AND place <= ? ORDER BY place, seq LIMIT 10000) AS q",
            (pipe.id, self._now_ms),
        )
        if not (due := msgspec.json.decode(found.get)):
            return
        del due[bisect(list(accumulate(size for _, _, size, _ in due)), RENUMBERED_BYTES) + 1 :]
        if retries := [(place, seq) for place, seq, size, _ in due if size]:
            self._arrive_anew(pipe, retries)
        self._db.execute(
            f"UPDATE queue SET state = {READY}, place = -priority, due = 0 "
            f"WHERE {delayed} AND (place, seq) <= (?, ?)",
            (pipe.id, *due[-1][:2]),
        )
        self._lanes.touch(pipe, (lane for *_, lane in due))

    def _arrive_anew(self, pipe: PipeRow, retries: list[tuple[int, int]]) -> None:
        """Make these delayed rows ready under new numbers. In `keyed` those are negative."""
        numbered = list(enumerate(retries, self._pipes.next_number(pipe)))
        self._db.executemany(
            f"UPDATE queue SET state = {READY}, place = -priority, due = 0, seq = ? "
            f"WHERE pipe = ? AND state = {DELAYED} AND place = ? AND seq = ?",
            [(new, pipe.id, *row) for new, row in numbered],
        )
        moves = [(new, old) for new, (_, old) in numbered]
        self._db.executemany("UPDATE messages SET seq = ? WHERE seq = ?", moves)
        if pipe.ordered:
            rows = self._db.execute("SELECT envelope FROM messages WHERE seq >= ?", moves[0][:1])
            keys = [unpack(packed).key for (packed,) in rows]
            self._db.executemany(
                "UPDATE keyed SET seq = -?1 WHERE seq IN (?2, -?2) AND pipe = ?3 AND key = ?4",
                [(*move, pipe.id, key) for move, key in zip(moves, keys, strict=True)],
            )

    def finish(self, name: str, lease: int, done: Sequence[Delivery | Bundle]) -> None:
        pipe, ranges = self._pipes[name], ranges_of(done)
        self._pipes.add_load(pipe, sum(first - last - 1 for first, last in ranges))
        self._unqueue((pipe.id, IN_FLIGHT, lease), ranges)
        self._db.executemany("DELETE FROM messages WHERE seq BETWEEN ? AND ?", ranges)
        if pipe.ordered or pipe.fair:
            self._release_keys(pipe, [(int(d.receipt), d.envelope) for d in deliveries(done)])

    def put_back(self, name: str, lease: int, returns: Sequence[PutBack]) -> None:
        pipe = self._pipes[name]
        self._unqueue((pipe.id, IN_FLIGHT, lease), _each(r.delivery for r in returns))
        self._enqueue(pipe, returns, are_retries=True)

    def return_bundles(self, name: str, lease: int, bundles: Sequence[Bundle]) -> None:
        pipe, ranges = self._pipes[name], ranges_of(bundles)
        if pipe.ordered or pipe.fair:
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
        self._lanes.touch(pipe, (lane_of(death.delivery.envelope.key) for death in deaths))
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
            if not (pipe.ordered or pipe.fair):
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
            for later, packed in self._db.execute(_HELD_OF_KEY, (pipe.id, envelope.key)):
                self._lift_ttl(later, unpack(packed))
        self._enqueue(pipe, [PutBack(Delivery(seq, envelope)) for _, seq, envelope in dead])

    def _lift_ttl(self, seq: int, envelope: Envelope) -> None:
        if envelope.ttl is not None:
            envelope.ttl = None
            self.rewrite(seq, envelope)

    def rewrite(self, seq: int, envelope: Envelope) -> None:
        self._db.execute("UPDATE messages SET envelope = ? WHERE seq = ?", (pack(envelope), seq))

    def remove(self, name: str, state: int, stored: Sequence[Stored]) -> None:
        pipe = self._pipes[name]
        if state != DEAD:
            self._pipes.add_load(pipe, -len(stored))
        self._forget(pipe, state, stored)
        self._db.executemany("DELETE FROM messages WHERE seq = ?", [(s.seq,) for s in stored])
        if pipe.ordered or pipe.fair:
            self._release_keys(pipe, [(s.seq, s.envelope) for s in stored])

    def page(
        self, name: str, state: int, after: Stored | None, *, due: bool | None = None
    ) -> list[Stored]:
        """The next messages of one state, in its order. With `due`, of the delayed that are so."""
        if (pipe := self._pipes.find(name)) is None:
            return []
        first = (self._now_ms + 1 if due is False else -EVERYTHING, -EVERYTHING)
        start = after[:2] if after else first
        cursor = self._db.execute(
            f"SELECT place, seq, {self._count}, envelope FROM queue JOIN messages USING (seq) "
            "WHERE pipe = ? AND state = ? AND (place, seq) > (?, ?) AND place <= ? "
            f"ORDER BY place, seq LIMIT {PAGE}",
            (pipe.id, state, *start, self._now_ms if due else EVERYTHING),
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
        self._lanes.touch_all(pipe)
        if not ordered:
            self._db.execute(f"{_UNHOLD} AND pipe = ?", (pipe.id,))
            self._db.execute("DELETE FROM keyed WHERE pipe = ?", (pipe.id,))
            return
        self._cut_bundles(pipe)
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

    def set_fair(self, name: str, fair: bool) -> None:
        pipe = self._pipes[name]
        if pipe.fair == fair:
            return
        if not self._pipes.has_counts:
            raise too_old_to("have fair pipes")
        pipe.fair = fair
        self._pipes.save_fairness(pipe)
        if fair:
            self._cut_bundles(pipe)
        self._db.create_scalar_function("lane_of", _lane_of_packed, 1)
        self._db.execute(
            "DELETE FROM lanes WHERE pipe = :pipe; UPDATE queue SET lane = (SELECT "
            "lane_of(envelope) FROM messages WHERE :fair AND seq = queue.seq) WHERE pipe = :pipe",
            {"pipe": pipe.id, "fair": fair},
        )
        self._lanes.touch_all(pipe)

    def _cut_bundles(self, pipe: PipeRow) -> None:
        bundles = self._db.execute(
            f"SELECT state, place, seq, {self._count} AS n FROM queue WHERE pipe = ? AND n > 1",
            (pipe.id,),
        )
        for state, place, seq, count in list(bundles):
            cut(self._db, (pipe.id, state, place), seq, range(1, count))

    def _enqueue(
        self,
        pipe: PipeRow,
        entries: Sequence[PutBack],
        *,
        are_retries: bool = False,
        debounced_since: float | None = None,
    ) -> None:
        # Each column costs every row something, and format 1 has none of these.
        columns = "pipe, state, place, seq, priority, attempts, strikes, alone, due"
        is_plain = not (pipe.fair or debounced_since or (are_retries and self._pipes.has_counts))
        if not is_plain:
            columns += ", lane, is_retry, debounced, debounced_since"
        rows, heads = [], self._heads(pipe, entries) if pipe.ordered else set()
        for entry in entries:
            message, envelope = entry.delivery, entry.delivery.envelope
            due = math.ceil((self._now + entry.delay) * 1000) if entry.delay else 0
            key = envelope.key if pipe.ordered else None
            if key is not None and message.receipt not in heads:
                state, place = HELD, 0
            else:
                state, place = (DELAYED, due) if due else (READY, -envelope.priority)
            marks = (message.attempts, message.strikes, message.alone)
            row: list[Any] = [
                pipe.id,
                state,
                place,
                message.receipt,
                envelope.priority,
                *marks,
                due,
            ]
            if not is_plain:
                row += [lane_of(envelope.key) if pipe.fair else None, are_retries]
                row += [debounced_since and envelope.key, debounced_since]
            rows.append(row)
        blanks = ", ?" * columns.count(",")
        self._db.executemany(f"INSERT INTO queue ({columns}) VALUES (?{blanks})", rows)
        self._lanes.touch(pipe, (lane_of(entry.delivery.envelope.key) for entry in entries))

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

    def _heads(self, pipe: PipeRow, entries: Sequence[PutBack]) -> set[int | None]:
        """The number of the first message of each of their keys."""
        found = self._db.execute(
            "SELECT json_group_array((SELECT abs(min(seq)) FROM keyed WHERE pipe = ? "
            "AND keyed.key = given.value)) FROM json_each(?) AS given",
            (pipe.id, as_json({entry.delivery.envelope.key for entry in entries})),
        )
        return set(msgspec.json.decode(found.get))

    def _release_keys(self, pipe: PipeRow, gone: Sequence[tuple[int, Envelope]]) -> None:
        self._lanes.touch(pipe, (lane_of(envelope.key) for _, envelope in gone))
        if not pipe.ordered:
            return
        keyed = [(pipe.id, e.key, seq) for seq, e in gone if e.key is not None]
        release, before = "DELETE FROM keyed WHERE pipe = ? AND key = ?", self._db.total_changes()
        self._db.executemany(f"{release} AND seq = ?", keyed)
        if self._db.total_changes() - before < len(keyed):
            self._db.executemany(f"{release} AND seq = -?", keyed)  # Some have arrived anew.
        self._db.executemany(
            f"{_UNHOLD} AND pipe = ?1 AND place = 0 "
            "AND seq = (SELECT min(seq) FROM keyed WHERE pipe = ?1 AND key = ?2)",
            [(pipe.id, key) for key in {key for _, key, _ in keyed}],
        )


ROW = "seq, envelope, attempts, strikes, alone"
_RANGE = "pipe = ? AND state = ? AND place = ? AND seq BETWEEN ? AND ?"
_HELD_OF_KEY = (
    "SELECT seq, envelope FROM keyed CROSS JOIN queue USING (pipe, seq) JOIN messages USING (seq) "
    f"WHERE pipe = ? AND key = ? AND state = {HELD} AND place = 0"
)
_UNHOLD = (
    f"UPDATE queue SET state = iif(due, {DELAYED}, {READY}), "
    f"place = iif(due, due, -priority) WHERE state = {HELD}"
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


def _lane_of_packed(*packed: Any) -> str:
    return lane_of(unpack(*packed).key)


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
