"""The messages that one lease holds on a plain queue, and its rounds.

A round becomes one commit, planned once. Each step keeps what it has achieved, so the repeat of a
round that failed does only what is left.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import count

from duto.brokers.transports.transport import (
    Addition,
    Commit,
    Held,
    Purpose,
    QueueFull,
    Stored,
    Transport,
)
from duto.errors import LeaseLost
from duto.model.bundle import one_by_one
from duto.model.envelope import Outgoing
from duto.model.records import (
    Claim,
    Claimed,
    Delivery,
    Lease,
    Reply,
    Round,
    Settlement,
    most_suspects,
)
from duto.model.text import one_line

log = logging.getLogger("duto")

_receipts = count(1)
"""Not a broker's own handles, which it may give out again."""


def stamped(transport: Transport, messages: Sequence[Outgoing]) -> list[Addition]:
    """Distinct times restore the order of messages that are sent in parallel."""
    now = transport.now(message.envelope for message in messages) if messages else 0.0
    for position, message in enumerate(messages):
        message.envelope.sent_at = now + position * 1e-6
    return [Addition(message.pipe, Stored(message.envelope), message.delay) for message in messages]


class Holding:
    def __init__(self, transport: Transport, lease: Lease) -> None:
        self.lease = lease
        self._transport = transport
        self._taken: list[Held] = []
        """Not yet delivered. If their round fails, its repeat delivers them."""
        self._delivered: dict[int | str, Held] = {}
        self._planned = 0
        self._commits: list[Commit] = []
        self._to_release: list[Held] = []
        self._full_queues: set[str] = set()
        self._suspect_limits: dict[str, int] = {}
        """For pipes that last gave messages with strikes: more would only be released again."""

    @property
    def has_deliveries(self) -> bool:
        return bool(self._delivered)

    def exchange(self, round: Round) -> Reply:
        transport = self._transport
        if round.number != self._planned:
            commit = Commit(stamped(transport, list(one_by_one(round.outputs))))
            now = transport.now()
            for settlement in round.settled.values():
                self._plan(commit, settlement, now)
            self._commits.append(commit)
            self._planned = round.number
        self._apply()
        if round.last:
            transport.release_all()
        ready_in = {} if round.last else self._take(round.claims)
        depths = transport.count(round.watch, Purpose.ROUND)
        now = transport.now(held.stored.envelope for held in self._taken)
        return Reply(now=now, claimed=self._deliver(), depths=depths, ready_in=ready_in)

    def _plan(self, commit: Commit, settlement: Settlement, now: float) -> None:
        commit.removals += map(self._settle, settlement.done)
        for put_back in settlement.put_back:
            delivery, held = put_back.delivery, self._settle(put_back.delivery)
            if put_back.delay <= 0 and _marks(delivery) == _marks(held.stored):
                self._to_release.append(held)
            else:
                _replace(commit, held, Stored(delivery.envelope, *_marks(delivery)), put_back.delay)
        for death in settlement.dead:
            letter = Stored(death.delivery.envelope, death.delivery.attempts, died_at=now)
            letter.error, letter.traceback = death.error, death.traceback
            _replace(commit, self._settle(death.delivery), letter)

    def _settle(self, delivery: Delivery) -> Held:
        if (held := self._delivered.pop(delivery.receipt, None)) is None:
            raise LeaseLost("The broker took back the messages that this process held.")
        return held

    def _apply(self) -> None:
        """A commit that a full queue refuses waits for later rounds, with its inputs held.

        Failing the round instead would stop the very filter that can make room.
        """
        self._transport.release(self._to_release)
        self._to_release = []
        full: set[str] = set()
        for commit in list(self._commits):
            try:
                if commit.additions or commit.removals:
                    self._transport.commit(commit)
                self._commits.remove(commit)
            except QueueFull as refusal:
                full |= refusal.queues
        for queue in full - self._full_queues:
            log.warning("The queue %r is full, so the filters that feed it wait.", queue)
        self._full_queues = full

    def _take(self, claims: list[Claim]) -> dict[str, float]:
        waiting = {held.pipe for commit in self._commits for held in commit.removals}
        already = Counter(held.pipe for held in self._taken)
        left = [
            Claim(c.pipe, min(c.limit, self._suspect_limits.get(c.pipe, c.limit)) - already[c.pipe])
            for c in claims
            if c.limit > 0 and (c.pipe not in waiting or c.pipe in self._full_queues)
        ]
        ready_in = self._transport.take(left, self._taken)
        self._bury_defective()
        if self.lease.is_runner:
            for claim in left:
                self._isolate_suspects(claim.pipe)
        self._apply()
        return ready_in

    def _bury_defective(self) -> None:
        if defective := [held for held in self._taken if held.defect]:
            commit, now = Commit(), self._transport.now()
            for held in defective:
                envelope, attempts = held.stored.envelope, held.stored.attempts
                id = one_line(envelope.id)
                log.error("Message %s of %r is a dead letter. %s", id, held.pipe, held.defect)
                _replace(commit, held, Stored(envelope, attempts, error=held.defect, died_at=now))
            self._commits.append(commit)
            self._taken = [held for held in self._taken if not held.defect]

    def _isolate_suspects(self, pipe: str) -> None:
        """A runner's claim has messages with equal strikes, and with any only a few."""
        self._suspect_limits.pop(pipe, None)
        claimed = [held for held in self._taken if held.pipe == pipe]
        if strikes := max((held.stored.strikes for held in claimed), default=0):
            limit = self._suspect_limits[pipe] = most_suspects(strikes)
            suspects = [held for held in claimed if held.stored.strikes == strikes]
            others = [held for held in claimed if held.stored.strikes != strikes]
            self._to_release += others + suspects[limit:]
            self._taken = [held for held in self._taken if held.pipe != pipe] + suspects[:limit]

    def _deliver(self) -> dict[str, Claimed]:
        claimed: dict[str, Claimed] = {}
        for held, receipt in zip(self._taken, _receipts, strict=False):
            self._delivered[receipt] = held
            delivery = Delivery(receipt, held.stored.envelope, *_marks(held.stored))
            claimed.setdefault(held.pipe, []).append(delivery)
        self._taken = []
        return claimed


def _marks(message: Delivery | Stored) -> tuple[int, int, bool]:
    return message.attempts, message.strikes, message.alone


def _replace(commit: Commit, held: Held, stored: Stored, delay: float = 0.0) -> None:
    commit.additions.append(Addition(held.pipe, stored, delay, held))
    commit.removals.append(held)
