"""What one commit can do to messages: sending, hopping and removing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import groupby
from operator import attrgetter

import apsw
import msgspec

from duto.brokers.interface import (
    DEDUPE_SECONDS,
    RATE_BURST_SECONDS,
    RECEIPT_SECONDS,
    RESEND_SECONDS,
)
from duto.brokers.stores.sqlite.bookkeeping import Seen, Values, append_entry
from duto.brokers.stores.sqlite.groups import Groups
from duto.brokers.stores.sqlite.leases import Leases
from duto.brokers.stores.sqlite.pipes import Pipes
from duto.brokers.stores.sqlite.queue import Queues, Stored
from duto.model.envelope import Outgoing
from duto.model.records import Claim, ForwardedHop, Reply, Round, Settlement


class Transaction:
    def __init__(self, db: apsw.Connection, now: float, format: int) -> None:
        self.db = db
        self.now = now
        self.format = format
        self.pipes = Pipes(db, format)
        self.values = Values(db, now, format)
        self.groups = Groups(db, now)
        self.queues = Queues(db, now, self.pipes, self.groups)
        self.leases = Leases(db, now, self.queues)
        self._seen = Seen(db, now)

    def send(self, messages: Sequence[Outgoing], capacity: int | None) -> list[str]:
        pipe, ids = messages[0].pipe, [message.envelope.id for message in messages]
        # Ids begin with the time, so these receipts are written and dropped side by side.
        receipt = f"sent to {pipe}", ids[0] + blake2b("".join(ids).encode()).hexdigest()[:16]
        if answer := self._seen.recall(*receipt):
            firsts, taken = msgspec.json.decode(answer, type=tuple[dict[int, str], int])
            return [firsts.get(n, id) for n, id in enumerate(ids[:taken])]
        room = math.inf if capacity is None else capacity - self.queues.load(pipe, capacity)
        if stored := self._add(messages, room):
            firsts = {n: id for n, id in enumerate(stored) if id != ids[n]}
            answer = msgspec.json.encode((firsts, len(stored))).decode()
            self._seen.remember(*receipt, answer, RESEND_SECONDS)
        self._finish_adding()
        return stored

    def forward(self, hops: Sequence[ForwardedHop]) -> None:
        outputs = []
        for hop in hops:
            receipt = f"from {hop.source}", hop.input_id
            if self._seen.recall(*receipt) is None:
                self._seen.remember(*receipt, "", RECEIPT_SECONDS)
                outputs += hop.outputs
        self._add(outputs)
        self._finish_adding()

    def apply(self, round: Round, lease: int) -> Reply:
        self._add(round.outputs)
        for pipe, settlement in round.settled.items():
            self._settle(pipe, settlement, lease, is_runner=round.lease.is_runner)
        self._finish_adding()
        reply = Reply(now=self.now)
        for claim in round.claims:
            self._claim(claim, lease, reply, is_runner=round.lease.is_runner)
        for pipe, tally in round.tallies.items():
            self.pipes.add_tally(self.pipes[pipe], tally)
        for entry in round.entries:
            append_entry(self.db, self.now, entry)
        self.values.write(round.writes)
        return reply

    def remove(self, pipe: str, state: int, stored: Sequence[Stored]) -> None:
        self.queues.remove(pipe, state, stored)
        for _, _, envelope in stored:
            self.groups.discard(envelope)
            if envelope.dedupe is not None:
                self._seen.forget(pipe, envelope.dedupe, envelope.id)

    def _add(self, messages: Sequence[Outgoing], room: float = math.inf) -> list[str]:
        envelopes = [message.envelope for message in messages]
        if len(messages) > room or [e for e in envelopes if e.dedupe or e.groups or e.original]:
            return self._add_one_by_one(messages, room)
        self._enqueue(messages)
        return [envelope.id for envelope in envelopes]

    def _add_one_by_one(self, messages: Sequence[Outgoing], room: float) -> list[str]:
        ids = []
        fresh: list[Outgoing] = []
        for message in messages:
            envelope, dedupe = message.envelope, message.envelope.dedupe
            if dedupe is not None and (first := self._seen.recall(message.pipe, dedupe)):
                ids.append(first)
                continue
            if len(fresh) >= room:
                break
            ids.append(envelope.id)
            if dedupe is not None:
                self._seen.remember(message.pipe, dedupe, envelope.id, DEDUPE_SECONDS)
            if not ((envelope.groups or envelope.original) and self.groups.absorb(message)):
                fresh.append(message)
        self._enqueue(fresh)
        return ids

    def _finish_adding(self) -> None:
        self._enqueue(self.groups.complete())
        self._seen.drop_expired()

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
        if settlement.dead:
            self.queues.bury(pipe, lease, settlement.dead)

    def _claim(self, claim: Claim, lease: int, reply: Reply, *, is_runner: bool) -> None:
        limit, pipe = claim.limit, self.pipes[claim.pipe]
        # Unused allowance is kept for a moment only, so a late round loses none of it.
        spent_until = max(pipe.rate_spent_until, self.now - RATE_BURST_SECONDS)
        if claim.rate is not None:
            limit = min(limit, max(0, math.floor((self.now - spent_until) * claim.rate) + 1))
        if claimed := self.queues.claim(claim.pipe, lease, limit, is_runner=is_runner):
            reply.claimed[claim.pipe] = claimed
            if claim.rate is not None:
                spent_until = pipe.rate_spent_until = spent_until + len(claimed) / claim.rate
                self.pipes.save(pipe)
        if len(claimed) == limit < claim.limit:
            reply.ready_in[claim.pipe] = max(0.0, spent_until - self.now)
        elif len(claimed) < limit and (due := self.queues.next_due_in(claim.pipe)) is not None:
            reply.ready_in[claim.pipe] = due
