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
    RECEIPT_SECONDS,
    RESEND_SECONDS,
)
from duto.brokers.stores.sqlite.bookkeeping import Seen, Values, append_entry
from duto.brokers.stores.sqlite.claims import Claims
from duto.brokers.stores.sqlite.groups import Groups
from duto.brokers.stores.sqlite.jobs import Jobs
from duto.brokers.stores.sqlite.lanes import Lanes
from duto.brokers.stores.sqlite.leases import Leases
from duto.brokers.stores.sqlite.pipes import Pipes
from duto.brokers.stores.sqlite.queue import Queues, Stored
from duto.model.bundle import Bundle, bundled
from duto.model.envelope import Outgoing
from duto.model.records import ForwardedHop, Reply, Round, Settlement, deliveries


class Transaction:
    def __init__(self, db: apsw.Connection, now: float, format: int) -> None:
        self.db = db
        self.now = now
        self.format = format
        self.pipes = Pipes(db, format)
        self.values = Values(db, now, format)
        self.jobs = Jobs(db, now, format)
        self.groups = Groups(db, now, self.pipes.count_column, self.jobs)
        self.lanes = Lanes(db, now, self.pipes)
        self.queues = Queues(db, now, self.pipes, self.groups, self.lanes)
        self._claims = Claims(db, now, self.pipes, self.queues, self.lanes)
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
        self._add(outputs, math.inf)
        self._finish_adding()

    def apply(self, round: Round, lease: int) -> Reply:
        self._enqueue([output for output in round.outputs if self._is_queued(output)])
        for pipe, settlement in round.settled.items():
            self._settle(pipe, settlement, lease, is_runner=round.lease.is_runner)
        self._finish_adding()
        reply = Reply(now=self.now)
        for claim in round.claims:
            self._claims.take(claim, lease, reply, is_runner=round.lease.is_runner)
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
        self.jobs.commit()

    def _add(self, messages: Sequence[Outgoing], room: float) -> list[str]:
        """The ids of the leading messages that fit, or of those that they repeat."""
        ids = []
        queued: list[Outgoing] = []
        debounced: set[str | None] = set()
        for message in messages:
            first, key = self._first_id(message), message.envelope.key
            is_new = first is None
            if message.debounce and room < math.inf:
                is_new = not (key in debounced or self.queues.debounced(message.pipe, key))
                debounced.add(key)
            if is_new and room <= 0:
                break
            ids.append(first or message.envelope.id)
            message.envelope.sent_at = self.now
            if self._is_queued(message):
                queued.append(message)
                room -= is_new
        self._enqueue(bundled(queued) if self.pipes.has_counts else queued)
        return ids

    def _first_id(self, message: Outgoing) -> str | None:
        dedupe = message.envelope.dedupe
        return None if dedupe is None else self._seen.recall(message.pipe, dedupe)

    def _is_queued(self, item: Outgoing | Bundle) -> bool:
        """Record its dedupe key and groups. False for a repeat, or if a group keeps it."""
        if isinstance(item, Bundle):
            return not self.groups.absorb_bundle(item)
        envelope = item.envelope
        if envelope.dedupe is not None:
            if self._first_id(item):
                return False
            self._seen.remember(item.pipe, envelope.dedupe, envelope.id, DEDUPE_SECONDS)
        return not ((envelope.groups or envelope.original) and self.groups.absorb(item))

    def _finish_adding(self) -> None:
        self._enqueue(self.groups.complete())
        self._seen.drop_expired()

    def _enqueue(self, messages: Iterable[Outgoing | Bundle]) -> None:
        by_pipe: dict[str, list[Outgoing | Bundle]] = defaultdict(list)
        for pipe, run in groupby(messages, attrgetter("pipe")):
            by_pipe[pipe] += run
        for pipe, additions in by_pipe.items():
            self.queues.add(pipe, additions)

    def _settle(self, pipe: str, settlement: Settlement, lease: int, *, is_runner: bool) -> None:
        done, bundles = settlement.done, settlement.done_bundles
        if not is_runner:
            done, bundles = done + deliveries(bundles), []
        if done or bundles:
            self.queues.finish(pipe, lease, [*done, *bundles])
        leave = self.groups.leave if is_runner else self.groups.discard
        for delivery in done:
            if delivery.envelope.groups or delivery.envelope.original:
                leave(delivery.envelope)
        for bundle in bundles:
            self.groups.leave_bundle(bundle)
        if settlement.returned_bundles:
            self.queues.return_bundles(pipe, lease, settlement.returned_bundles)
        if settlement.put_back:
            self.queues.put_back(pipe, lease, settlement.put_back)
        if settlement.dead:
            self.queues.bury(pipe, lease, settlement.dead)
            self.jobs.note_deaths(pipe, settlement.dead)
