"""Handing ready messages to a lease, inside one transaction."""

import math
from collections.abc import Mapping
from operator import attrgetter

import apsw
import msgspec

from duto.brokers.interface import RATE_BURST_SECONDS
from duto.brokers.stores.ranges import ranges_of
from duto.brokers.stores.sqlite.bundles import cut
from duto.brokers.stores.sqlite.lanes import Lanes, as_json
from duto.brokers.stores.sqlite.pipes import PipeRow, Pipes
from duto.brokers.stores.sqlite.queue import ROW, Queues
from duto.brokers.stores.sqlite.schema import DELAYED, IN_FLIGHT, READY
from duto.model.bundle import Bundle, is_small_claim
from duto.model.envelope import unpack_all
from duto.model.records import (
    CLAIM_BYTES,
    Claim,
    Claimed,
    Delivery,
    Reply,
    deliveries,
    most_suspects,
)


class Handout:
    """What one claim has taken so far, and how much more it may."""

    def __init__(self, limit: int, credit: float, *, is_runner: bool) -> None:
        self.limit = limit
        self.credit = credit
        """What the rate allows. The last message may cost more than is left."""
        self.items: Claimed = []
        self.count = 0
        self.cost = 0.0
        self._is_runner = is_runner
        self._size = 0

    @property
    def room(self) -> int:
        """For messages that cost 1."""
        if self._size > CLAIM_BYTES or self.cost > self.credit:
            return 0
        return math.floor(min(self.limit - self.count, self.credit - self.cost + 1))

    def admits(self, strikes: int) -> bool:
        if self._is_runner and self.items and strikes != self.items[0].strikes:
            self.limit = self.count
        elif self._is_runner and strikes:
            self.limit = min(self.limit, most_suspects(strikes))
        return self.room > 0

    def add(self, item: Delivery | Bundle, size: int) -> None:
        self.items.append(item)
        if isinstance(item, Bundle):
            self.count += len(item)
            self.cost += len(item)
        else:
            self.count += 1
            self.cost += item.envelope.cost or 1
            size += item.parts_bytes()
        self._size += size


class Claims:
    def __init__(
        self, db: apsw.Connection, now: float, pipes: Pipes, queues: Queues, lanes: Lanes
    ) -> None:
        self._db = db
        self._now = now
        self._pipes = pipes
        self._queues = queues
        self._lanes = lanes
        self._count = pipes.count_column

    def take(self, claim: Claim, lease: int, reply: Reply, *, is_runner: bool) -> None:
        pipe, wanted = self._pipes[claim.pipe], claim.limit
        # Most claims of a small round find nothing, and one query tells which.
        has_ready, next_due = self._db.execute(_PROBE, (pipe.id,)).get
        if not (has_ready or next_due or claim.rate or pipe.fair):
            return
        if claim.calls is not None:
            wanted = min(wanted, self._room_in_slots(pipe, lease, claim.calls, claim.call_size))
        # Unused allowance is kept for a moment only, so a late round loses none of it.
        spent_until = max(pipe.rate_spent_until, self._now - RATE_BURST_SECONDS)
        credit = math.inf if claim.rate is None else (self._now - spent_until) * claim.rate
        handout = Handout(wanted, credit, is_runner=is_runner)
        if next_due is not None and next_due <= self._now:
            self._queues.wake_due(pipe)
            _, next_due = self._db.execute(_PROBE, (pipe.id,)).get
        if pipe.fair:
            self._take_in_turns(pipe, claim, lease, handout)
        elif handout.room:
            self._take_oldest(pipe, lease, handout)
        if handout.items:
            reply.claimed[claim.pipe] = handout.items
            if claim.rate is not None:
                spent_until = pipe.rate_spent_until = spent_until + handout.cost / claim.rate
                self._pipes.save(pipe)
        if handout.count < wanted:
            if pipe.fair and (rested_at := self._lanes.rested_at(pipe)):
                next_due = min(next_due or math.inf, rested_at)
            soonest = spent_until if handout.cost > credit else next_due
            if soonest is not None:
                reply.ready_in[claim.pipe] = max(0.0, soonest - self._now)

    def _room_in_slots(self, pipe: PipeRow, lease: int, calls: int, call_size: int) -> int:
        """How many more messages this lease may hold, if all together may make so many calls."""
        used = self._db.execute(
            "SELECT coalesce(sum(iif(place = ?2, n, (n + ?3 - 1) / ?3 * ?3)), 0) FROM "
            f"(SELECT place, sum({self._count}) AS n FROM queue "
            f"WHERE pipe = ?1 AND state = {IN_FLIGHT} GROUP BY place)",
            (pipe.id, lease, call_size),
        ).get
        return max(0, calls * call_size - int(used))

    def _take_oldest(self, pipe: PipeRow, lease: int, handout: Handout) -> None:
        if not self._read_at_once(pipe, handout.room, handout):
            self._read_by_row(pipe, handout)
        if handout.items:
            last = handout.items[-1]
            priority = last.priority if isinstance(last, Bundle) else last.envelope.priority
            bounds = {"rank": -priority, "seq": ranges_of([last])[0][1]}
            self._lend(pipe, lease, "(place, seq) <= (:rank, :seq)", bounds)

    def _read_at_once(self, pipe: PipeRow, limit: int, handout: Handout) -> bool:
        """The next ready messages, if all are small, single, untried, cost 1 and call no join."""
        if self._db.execute(f"SELECT {self._count} {_NEXT_READY}", (pipe.id, 1)).get != 1:
            return False
        count, plain, seqs, packed = self._db.execute(
            "SELECT count(*), count(plain), json_group_array(seq), "
            "CAST(group_concat(plain, '') AS BLOB) FROM (SELECT seq, iif(attempts + strikes + "
            f"alone + {self._count} = 1 AND length(envelope) <= ?3, envelope, NULL) AS plain "
            f"{_NEXT_READY})",
            (pipe.id, limit, CLAIM_BYTES // max(limit, 1000)),
        ).get
        envelopes = unpack_all(count, packed or b"") if plain == count else []
        if not envelopes or any(map(attrgetter("original"), envelopes)):
            return False
        if handout.credit < math.inf and any(map(attrgetter("cost"), envelopes)):
            return False
        handout.items += map(Delivery, msgspec.json.decode(seqs), envelopes)
        handout.cost = handout.count = count
        return True

    def _read_by_row(self, pipe: PipeRow, handout: Handout) -> None:
        query = f"SELECT {self._count}, {ROW} {_NEXT_READY}"
        cursor = self._db.execute(query, (pipe.id, handout.limit))
        for count, seq, packed, attempts, strikes, alone in cursor:
            if not handout.admits(strikes):
                break
            item = self._queues.item(count, seq, packed, attempts, strikes, alone)
            if isinstance(item, Bundle) and count > (room := handout.room):
                cursor.close()
                limit = handout.count + room
                starts = range(room, count, limit if is_small_claim(limit, count) else count)
                cut(self._db, (pipe.id, READY, -item.priority), seq, starts)
                item = item.slice(0, room)
            handout.add(item, len(packed))
            if not handout.room:
                break
        cursor.close()

    def _take_in_turns(self, pipe: PipeRow, claim: Claim, lease: int, handout: Handout) -> None:
        self._lanes.wake(pipe)
        while handout.room:
            rank, dealt, credits = self._lanes.deal(pipe, claim, handout.room)
            start = len(handout.items)
            if not (costs := self._read_dealt(pipe, rank, dealt, credits, handout)):
                break
            seqs = as_json([delivery.receipt for delivery in deliveries(handout.items[start:])])
            chosen = "place = :rank AND seq IN (SELECT value FROM json_each(:seqs))"
            self._lend(pipe, lease, chosen, {"rank": rank, "seqs": seqs})
            self._lanes.use_turns(pipe, claim, costs)
        self._lanes.line_up()

    def _read_dealt(
        self,
        pipe: PipeRow,
        rank: int,
        dealt: list[int],
        credits: dict[str, float],
        handout: Handout,
    ) -> dict[str, float]:
        """Returns what each lane's messages cost, in the order of their last turns."""
        costs: dict[str, float] = {}
        cursor = self._db.execute(
            f"SELECT lane, {ROW} FROM json_each(?) CROSS JOIN queue ON pipe = ? "
            f"AND state = {READY} AND place = ? AND seq = value CROSS JOIN messages USING (seq)",
            (as_json(dealt), pipe.id, rank),
        )
        for lane, seq, packed, attempts, strikes, alone in cursor:
            if costs.get(lane, 0) > credits.get(lane, math.inf):
                continue
            if not handout.admits(strikes):
                break
            delivery = self._queues.delivery(seq, packed, attempts, strikes, alone)
            handout.add(delivery, len(packed))
            costs[lane] = costs.pop(lane, 0) + (delivery.envelope.cost or 1)
        cursor.close()
        return costs

    def _lend(self, pipe: PipeRow, lease: int, chosen: str, values: Mapping[str, object]) -> None:
        kept = "seq, priority, attempts, strikes, alone" + ", count, lane" * self._pipes.has_counts
        rows = f"FROM queue WHERE pipe = :pipe AND state = {READY} AND {chosen}"
        self._db.execute(
            f"INSERT INTO queue (pipe, state, place, {kept}) "
            f"SELECT pipe, {IN_FLIGHT}, :lease, {kept} {rows}; DELETE {rows}",
            {"pipe": pipe.id, "lease": lease, **values},
        )


_PROBE = (
    f"SELECT EXISTS (SELECT 1 FROM queue WHERE pipe = ?1 AND state = {READY}), "
    f"(SELECT min(place) / 1000.0 FROM queue WHERE pipe = ?1 AND state = {DELAYED})"
)
_NEXT_READY = (
    f"FROM queue JOIN messages USING (seq) WHERE pipe = ?1 AND state = {READY} "
    "ORDER BY place, seq LIMIT ?2"
)
