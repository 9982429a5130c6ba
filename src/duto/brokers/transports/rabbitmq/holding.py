"""A lease on RabbitMQ: the unacknowledged messages of one connection."""

import logging
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from duto.brokers.transports.rabbitmq.layout import dead_queue
from duto.brokers.transports.rabbitmq.lookout import Lookout
from duto.brokers.transports.rabbitmq.publisher import Publication
from duto.brokers.transports.rabbitmq.reader import Reader
from duto.brokers.transports.rabbitmq.session import Session
from duto.brokers.transports.rabbitmq.wire import (
    Received,
    dead_properties,
    marks_of,
    retry_properties,
    to_delivery,
)
from duto.model.records import Claim, Death, Delivery, Lease, PutBack, Reply, Round, Settlement

OVERDUE = (
    "The call outlasted RabbitMQ's consumer_timeout, so the server took its message back. "
    "Raise consumer_timeout in rabbitmq.conf, then retry this message."
)

log = logging.getLogger("duto")


class _Held(NamedTuple):
    round: int
    message: Received


@dataclass
class _Commit:
    """Inputs to acknowledge, by pipe, once all these messages are stored."""

    publications: list[Publication] = field(default_factory=list)
    inputs: dict[str, list[int]] = field(default_factory=dict)


class Holding:
    def __init__(self, session: Session, lease: Lease, overdue: set[bytes]) -> None:
        self.lease = lease
        self._session = session
        self._overdue = overdue
        self._readers: dict[str, Reader] = {}
        self._held: dict[str, dict[int, _Held]] = {}
        self._commits: list[_Commit] = []
        self._planned = 0
        self._refusing: set[str] = set()
        self.lookout = Lookout(session.connection)

    def count(self, pipe: str) -> int:
        return len(self._readers[pipe].unsettled) if pipe in self._readers else 0

    @property
    def is_owed(self) -> bool:
        """The caller believes that it holds something."""
        return any(self._held.values())

    @property
    def is_broken(self) -> bool:
        return any(reader.channel.failure is not None for reader in self._readers.values())

    def note_overdue(self) -> bool:
        """Remember what was held past `consumer_timeout`, so that it is not run for ever."""
        late = [p for p, reader in self._readers.items() if reader.channel.timed_out]
        for pipe in late if self.lease.is_runner else ():
            oldest = next(iter(self._readers[pipe].unsettled), 0)
            if culprit := self._held[pipe].get(oldest):
                alike = (h.message for h in self._held[pipe].values() if h.round == culprit.round)
                self._overdue.update(_fingerprint(pipe, message) for message in alike)
        return bool(late)

    def exchange(self, round: Round) -> Reply:
        session = self._session
        if round.number != self._planned:
            self._plan(session.stamp(round.outputs), round.settled)
            self._planned = round.number
        self._commit()
        for pipe in {*round.watch, *(claim.pipe for claim in round.claims)}:
            session.layout.ensure_pipe(pipe)
            session.layout.ensure_helpers(pipe)
        claimed = self._claim_all([] if round.last else round.claims)
        if round.last:
            self.release()
        for reader in self._readers.values():
            reader.rest()
        depths = session.gauge.read({pipe: self.count(pipe) for pipe in round.watch}, roughly=True)
        for pipe, depth in depths.items():
            depth.delayed += session.gauge.may_hide_a_message(pipe, depth)
        now = session.now(d.envelope for taken in claimed.values() for d, _ in taken)
        session.connection.poll()
        for pipe, taken in claimed.items():
            self._held[pipe].update({m.tag: _Held(round.number, m) for _, m in taken})
        deliveries = {pipe: [d for d, _ in taken] for pipe, taken in claimed.items()}
        return Reply(now=now, claimed=deliveries, depths=depths)

    def release(self) -> None:
        for reader in self._readers.values():
            self._session.release(reader)
        self.lookout.close()
        self._readers.clear()

    def _plan(self, outputs: list[Publication], settled: dict[str, Settlement]) -> None:
        commit = _Commit(outputs)
        for pipe, settlement in settled.items():
            inputs = [delivery.receipt for delivery in settlement.done]
            unchanged = []
            for put_back in settlement.put_back:
                delivery = put_back.delivery
                if self._can_requeue(pipe, put_back):
                    unchanged.append(int(delivery.receipt))
                    continue
                inputs.append(delivery.receipt)
                body, properties = delivery.envelope.body, retry_properties(delivery)
                commit.publications.append(Publication(pipe, body, properties, put_back.delay))
            for death in settlement.dead:
                inputs.append(death.delivery.receipt)
                body, now = death.delivery.envelope.body, self._session.now()
                commit.publications.append(
                    Publication(dead_queue(pipe), body, dead_properties(death, now))
                )
                self._session.gauge.disturb(pipe)
            if inputs:
                commit.inputs[pipe] = list(map(int, inputs))
            if unchanged:
                self._readers[pipe].requeue(unchanged)
            for tag in inputs + unchanged:
                self._held[pipe].pop(int(tag), None)
        self._commits.append(commit)

    def _can_requeue(self, pipe: str, put_back: PutBack) -> bool:
        """Requeueing keeps its place, but only publishing it again can change it."""
        delivery = put_back.delivery
        message = self._held[pipe][int(delivery.receipt)].message
        return (
            put_back.delay <= 0
            and (delivery.attempts, delivery.strikes, delivery.alone) == marks_of(message)
            and (message.id is not None or not self.lease.is_runner)
            and (message.tag not in self._readers[pipe].worn or self._session.layout.is_own(pipe))
        )

    def _commit(self) -> None:
        """A commit that a full queue refuses waits for later rounds, with its inputs held.

        Failing the round instead would stop the very filter that can make room.
        """
        refusing: set[str] = set()
        for commit in list(self._commits):
            refused = self._session.publisher.publish(commit.publications)
            for pipe in {p.queue for p in commit.publications if p.delay > 0}:
                self._session.gauge.disturb(pipe)
            if not refused:
                for pipe, tags in commit.inputs.items():
                    self._readers[pipe].ack(tags)
                self._commits = [other for other in self._commits if other is not commit]
            refusing |= refused
        for queue in refusing - self._refusing:
            log.warning("RabbitMQ's queue %r is full, so the filters that feed it wait.", queue)
        self._refusing = refusing

    def _claim_all(self, claims: list[Claim]) -> dict[str, list[tuple[Delivery, Received]]]:
        waiting = {pipe for commit in self._commits for pipe in commit.inputs} - self._refusing
        claimed, short = {}, []
        for claim in claims:
            if claim.pipe in waiting or claim.limit <= 0:
                continue
            ready = self._session.layout.ready(claim.pipe)
            if ready and (taken := self._take(claim.pipe, min(claim.limit, ready))):
                claimed[claim.pipe] = taken
            if ready < claim.limit:
                short.append(claim.pipe)
        self.lookout.watch(short, busy=bool(claimed))
        return claimed

    def _take(self, pipe: str, limit: int) -> list[tuple[Delivery, Received]]:
        if pipe not in self._readers:
            self._readers[pipe], self._held[pipe] = self._session.reader(pipe, pipe), {}
        taken, deaths = [], []
        for message in self._readers[pipe].take(limit):
            delivery = to_delivery(message)
            if self._was_overdue(pipe, message):
                delivery.attempts += 1
                deaths.append(Death(delivery, OVERDUE))
                log.error("Message %s of %r is dead. %s", delivery.envelope.id, pipe, OVERDUE)
            else:
                taken.append((delivery, message))
        if deaths:
            self._plan([], {pipe: Settlement(dead=deaths)})
        return taken

    def _was_overdue(self, pipe: str, message: Received) -> bool:
        if not (self._overdue and message.redelivered):
            return False
        found = (fingerprint := _fingerprint(pipe, message)) in self._overdue
        self._overdue.discard(fingerprint)
        return found


def _fingerprint(pipe: str, message: Received) -> bytes:
    """Knows a message again although it may have no id."""
    return blake2b(f"{pipe} {message.id} ".encode() + message.body).digest()
