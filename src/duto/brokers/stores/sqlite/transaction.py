"""What one commit can do to messages: sending, hopping and removing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

import apsw

from duto.brokers.interface import DEDUPE_SECONDS, RATE_BURST_SECONDS, RECEIPT_SECONDS
from duto.brokers.stores.sqlite.groups import Groups
from duto.brokers.stores.sqlite.leases import Leases
from duto.brokers.stores.sqlite.queue import Queues, Stored
from duto.model.envelope import Outgoing
from duto.model.records import Claim, Delivery, Entry, ForwardedHop, Reply, Round, Settlement


class Transaction:
    def __init__(self, db: apsw.Connection, now: float) -> None:
        self.db = db
        self.now = now
        self.queues = Queues(db, now)
        self.groups = Groups(db, now)
        self.leases = Leases(db, now, self.queues)

    def add(self, messages: Sequence[Outgoing], room: float = math.inf) -> list[str]:
        envelopes = [message.envelope for message in messages]
        if len(messages) > room or [e for e in envelopes if e.dedupe or e.groups or e.original]:
            return self._add_one_by_one(messages, room)
        self._enqueue(messages)
        return [envelope.id for envelope in envelopes]

    def _add_one_by_one(self, messages: Sequence[Outgoing], room: float) -> list[str]:
        ids = []
        fresh: list[Outgoing] = []
        remembered = 0
        for message in messages:
            envelope = message.envelope
            if envelope.dedupe is not None and (first := self._seen(message.pipe, envelope.dedupe)):
                ids.append(first)
                continue
            if len(fresh) >= room:
                break
            ids.append(envelope.id)
            if envelope.dedupe is not None:
                self._remember(message.pipe, envelope.dedupe, envelope.id, DEDUPE_SECONDS)
                remembered += 1
            if not ((envelope.groups or envelope.original) and self.groups.absorb(message)):
                fresh.append(message)
        self._enqueue(fresh)
        self._forget_expired(remembered)
        return ids

    def forward(self, parcels: Sequence[ForwardedHop]) -> None:
        outputs = []
        for parcel in parcels:
            # No pipe's name has a space, so receipts cannot collide with dedupe keys.
            scope = f"from {parcel.source}"
            if not self._seen(scope, parcel.input_id):
                self._remember(scope, parcel.input_id, parcel.input_id, RECEIPT_SECONDS)
                outputs += parcel.outputs
        self.add(outputs)
        self._forget_expired(len(parcels))

    def apply(self, round: Round, lease: int) -> Reply:
        self.add(round.outputs)
        for pipe, settlement in round.settled.items():
            self._settle(pipe, settlement, lease, is_runner=round.lease.is_runner)
        self._enqueue(self.groups.complete())
        reply = Reply(now=self.now)
        for claim in round.claims:
            self._claim(claim, lease, reply, isolate=round.lease.is_runner)
        for pipe, tally in round.tallies.items():
            self.db.execute(
                "UPDATE pipes SET processed = processed + ?, dropped = dropped + ?, "
                "failed = failed + ? WHERE id = ?",
                (tally.processed, tally.dropped, tally.failed, self.queues.pipe(pipe).id),
            )
        for entry in round.entries:
            self._append(entry)
        return reply

    def with_parts(self, claimed: list[Delivery]) -> list[Delivery]:
        for delivery in claimed:
            if delivery.envelope.original is not None:
                delivery.parts = self.groups.parts(delivery.envelope.id)
        return claimed

    def remove(self, pipe: str, state: int, stored: Sequence[Stored]) -> None:
        self.queues.remove(pipe, state, stored)
        for _, _, envelope in stored:
            self.groups.discard(envelope)
            if envelope.dedupe is not None:
                self.db.execute(
                    "DELETE FROM seen WHERE scope = ? AND key = ? AND id = ?",
                    (pipe, envelope.dedupe, envelope.id),
                )

    def _enqueue(self, messages: Iterable[Outgoing]) -> None:
        by_pipe: dict[str, list[Outgoing]] = defaultdict(list)
        for pipe, run in groupby(messages, attrgetter("pipe")):
            by_pipe[pipe] += run
        for pipe, additions in by_pipe.items():
            self.queues.add(pipe, additions)

    def _settle(self, pipe: str, settlement: Settlement, lease: int, *, is_runner: bool) -> None:
        if settlement.done:
            self.queues.finish(pipe, lease, settlement.done)
            leave = self.groups.leave if is_runner else self.groups.discard
            for delivery in settlement.done:
                if delivery.envelope.groups or delivery.envelope.original:
                    leave(delivery.envelope)
        if settlement.put_back:
            self.queues.put_back(pipe, lease, settlement.put_back)
        self.queues.bury(pipe, lease, settlement.dead)

    def _claim(self, claim: Claim, lease: int, reply: Reply, *, isolate: bool) -> None:
        limit, pipe = claim.limit, self.queues.pipe(claim.pipe).id
        if claim.rate is not None:
            spent_until = self.db.execute(
                "SELECT rate_spent_until FROM pipes WHERE id = ?", (pipe,)
            ).get
            # Unused allowance is kept for a moment only, so a late round loses none of it.
            spent_until = max(spent_until, self.now - RATE_BURST_SECONDS)
            limit = min(limit, max(0, math.floor((self.now - spent_until) * claim.rate) + 1))
        claimed = self.queues.claim(claim.pipe, lease, limit, isolate=isolate)
        if claimed:
            reply.claimed[claim.pipe] = self.with_parts(claimed)
            if claim.rate is not None:
                spent_until += len(claimed) / claim.rate
                self.db.execute(
                    "UPDATE pipes SET rate_spent_until = ? WHERE id = ?", (spent_until, pipe)
                )
        if len(claimed) == limit < claim.limit:
            reply.ready_in[claim.pipe] = max(0.0, spent_until - self.now)
        elif len(claimed) < limit and (due := self.queues.next_due_in(claim.pipe)) is not None:
            reply.ready_in[claim.pipe] = due

    def _seen(self, scope: str, key: str) -> str | None:
        first: str | None = self.db.execute(
            "SELECT id FROM seen WHERE scope = ? AND key = ? AND expires_at > ?",
            (scope, key, self.now),
        ).get
        return first

    def _remember(self, scope: str, key: str, id: str, seconds: float) -> None:
        self.db.execute(
            "INSERT OR REPLACE INTO seen VALUES (?, ?, ?, ?)", (scope, key, id, self.now + seconds)
        )

    def _forget_expired(self, added: int) -> None:
        """Drop twice as many old keys as were added, so that the table shrinks with no sweeper."""
        if added:
            self.db.execute(
                "DELETE FROM seen WHERE (scope, key) IN "
                "(SELECT scope, key FROM seen WHERE expires_at <= ? LIMIT ?)",
                (self.now, 2 * added),
            )

    def _append(self, entry: Entry) -> None:
        position = self.db.execute(
            "SELECT coalesce(max(position), 0) + ? FROM journals WHERE name = ?",
            (len(entry.data), entry.journal),
        ).get
        self.db.execute(
            "INSERT INTO journals VALUES (:name, :position, :now, :data);"
            "DELETE FROM journals WHERE name = :name AND position < (SELECT position FROM journals "
            "WHERE name = :name AND position > :position - :bytes AND written_at >= :now - :age "
            "ORDER BY position LIMIT 1)",
            {
                "name": entry.journal,
                "position": position,
                "now": self.now,
                "data": entry.data,
                "bytes": entry.keep_bytes,
                "age": entry.keep_seconds,
            },
        )
