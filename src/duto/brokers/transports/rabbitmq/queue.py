"""RabbitMQ as a queue: at least once, over AMQP 0-9-1, with no plugin."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from pika.exceptions import AMQPError

from duto.brokers.interface import Feature, Queue
from duto.brokers.transports.rabbitmq.connection import Connection, Crashed, Stalled
from duto.brokers.transports.rabbitmq.holding import Holding
from duto.brokers.transports.rabbitmq.layout import dead_queue
from duto.brokers.transports.rabbitmq.publisher import Publication
from duto.brokers.transports.rabbitmq.reader import Reader
from duto.brokers.transports.rabbitmq.session import Session
from duto.brokers.transports.rabbitmq.url import DEFAULT_HEARTBEAT, Address
from duto.brokers.transports.rabbitmq.wire import (
    Received,
    new_properties,
    to_dead_letter,
    to_delivery,
)
from duto.errors import BrokerUnavailable, LeaseLost
from duto.model.envelope import MIB, Envelope, Outgoing
from duto.model.records import DeadLetter, Depth, ForwardedHop, Lease, Reply, Round

ALARM_SECONDS = 1.0
RECOUNT_SECONDS = 0.1
CRASH_PAUSES = (0.05, 0.2, 1.0)

P = ParamSpec("P")
T = TypeVar("T")


def _outlasting_set_up(method: Callable[P, T]) -> Callable[P, T]:
    """Losing a race to make a queue is no outage, so the caller is not told of it."""

    @wraps(method)
    def patient(*arguments: P.args, **options: P.kwargs) -> T:
        for pause in CRASH_PAUSES:
            try:
                return method(*arguments, **options)
            except Crashed:
                time.sleep(pause)
        return method(*arguments, **options)

    return patient


class RabbitQueue(Queue):
    title = "RabbitMQ"
    features = frozenset({Feature.DELAY, Feature.TTL, Feature.CAPACITY})
    max_body_bytes = 16 * MIB

    def __init__(self, url: str, *, create: bool) -> None:
        self._address = Address(url)
        self._heartbeat = self._heartbeat_for(None)
        self._session: Session | None = None
        self._holding: Holding | None = None
        self._lost: dict[str, str] = {}
        """Why a lease lost its messages, until its next round."""
        self._overdue: set[bytes] = set()
        self._failed_to_connect = False

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        offered = list(messages)
        with self._connected() as session:
            if session.unfinished is not None and session.unfinished[0] == offered:
                batch = session.unfinished[1]
            else:
                if capacity is not None and messages:
                    pipe = messages[0].pipe
                    session.layout.ensure_pipe(pipe)
                    session.layout.ensure_helpers(pipe)
                    load = session.gauge.read(self._held([pipe]))[pipe].load
                    messages = messages[: max(0, capacity - load)]
                batch = session.stamp(messages)
            session.unfinished = offered, batch
            session.publisher.store(batch)
            session.unfinished = None
        return [message.envelope.id for message in offered[: len(batch)]]

    def forward(self, parcels: Sequence[ForwardedHop]) -> None:
        # As one batch, so that a repeat after one pipe stalled does not double the others.
        self.send([output for parcel in parcels for output in parcel.outputs])

    @_outlasting_set_up
    def exchange(self, round: Round) -> Reply:
        lease = round.lease
        self._check_health()
        if self._holding is not None and self._holding.lease.id != lease.id:
            self.close()
        if self._holding is None:
            reason = self._lost.pop(lease.id, None)
            if reason or any(s.done or s.put_back or s.dead for s in round.settled.values()):
                raise LeaseLost(
                    f"{self._address} took its messages back: {reason or 'the connection broke'}."
                )
            self._heartbeat = self._heartbeat_for(lease)
            if self._session is not None and self._session.connection.heartbeat != self._heartbeat:
                self.close()
        with self._guarded():
            session = self._open()
            self._holding = self._holding or Holding(session, lease, self._overdue)
            reply = self._holding.exchange(round)
            if round.last:
                self._holding = None
        return reply

    def changed(self) -> bool:
        if self._session is None or not self._session.connection.is_open:
            return False
        if self._holding is None:
            self._session.connection.poll()
            return False
        return self._holding.lookout.sees_work() or self._holding.is_broken

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        """Not one snapshot, and each other client that holds messages counts as one in flight."""
        with self._connected() as session:
            depths: dict[str, Depth] = {}
            while pipes:
                depths |= session.gauge.read(self._held(pipes))
                if pipes := [p for p in pipes if session.gauge.may_hide_a_message(p, depths[p])]:
                    session.connection.pause(RECOUNT_SECONDS)
            return depths

    def peek(self, pipe: str) -> Iterator[Envelope]:
        with closing(self._pages(pipe, pipe)) as pages:
            for _, page in pages:
                yield from (to_delivery(message).envelope for message in page)

    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        with closing(self._pages(pipe, dead_queue(pipe))) as pages:
            for _, page in pages:
                yield from map(to_dead_letter, page)

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        with self._connected() as session:
            queues = [*session.layout.levels(pipe), pipe]
        return sum(self._remove(pipe, queue, ids) for queue in queues)

    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        def revive(messages: list[Received]) -> None:
            envelopes = [to_delivery(message).envelope for message in messages]
            for envelope in envelopes:
                envelope.ttl = None
            assert self._session is not None
            self._session.publisher.store(
                [Publication(pipe, e.body, new_properties(e)) for e in envelopes]
            )

        return self._sweep(pipe, dead_queue(pipe), ids, revive)

    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._remove(pipe, dead_queue(pipe), ids)

    @_outlasting_set_up
    def records(self) -> dict[str, bytes]:
        with self._connected() as session:
            return session.registry.read()

    @_outlasting_set_up
    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        with self._connected() as session:
            session.registry.write(records)

    def close(self) -> None:
        self._disconnect(politely=True)

    def _remove(self, pipe: str, queue: str, ids: Sequence[str] | None) -> int:
        if ids is not None:
            return self._sweep(pipe, queue, ids, lambda _: None)
        with self._connected() as session:
            return session.layout.purge(queue)

    def _sweep(
        self,
        pipe: str,
        queue: str,
        ids: Sequence[str] | None,
        before_removal: Callable[[list[Received]], None],
    ) -> int:
        """Remove the chosen messages. Reading to the end puts the others back in their order."""
        wanted, count = None if ids is None else set(ids), 0
        with closing(self._pages(pipe, queue)) as pages:
            for reader, page in pages:
                found = [message for message in page if wanted is None or message.id in wanted]
                with self._guarded():
                    before_removal(found)
                    reader.ack([message.tag for message in found])
                count += len(found)
        return count

    def _pages(self, pipe: str, queue: str) -> Generator[tuple[Reader, list[Received]], None, None]:
        """AMQP cannot look without taking, so what was read is held until the end."""
        with self._connected() as session:
            if not (total := session.layout.ready(queue)):
                return
            reader = session.reader(pipe, queue)
            try:
                for page in reader.pages(total):
                    yield reader, page
                    if not session.connection.is_open:
                        raise BrokerUnavailable(f"The connection to {self._address} broke.")
            except GeneratorExit:
                pass
            session.connection.catch_up()
            if reader.channel.failure is None:
                session.release(reader)

    def _held(self, pipes: Sequence[str]) -> dict[str, int]:
        return {pipe: self._holding.count(pipe) if self._holding else 0 for pipe in pipes}

    def _heartbeat_for(self, lease: Lease | None) -> int:
        """The server drops a client that is silent for two to three heartbeats."""
        if self._address.heartbeat is not None:
            return self._address.heartbeat
        if lease is None:
            return DEFAULT_HEARTBEAT
        return int(min(max(1, lease.seconds / 3), 2**16 - 1))

    def _check_health(self) -> None:
        if self._session is not None:
            self._session.connection.catch_up()
            if not self._session.connection.is_open or (self._holding and self._holding.is_broken):
                self.close()

    @contextmanager
    def _connected(self) -> Iterator[Session]:
        self._check_health()
        with self._guarded():
            yield self._open()

    def _open(self) -> Session:
        if self._session is None:
            after_outage, self._failed_to_connect = self._failed_to_connect, True
            connection = Connection(self._address, self._heartbeat)
            self._failed_to_connect = False
            try:
                self._session = Session(connection, after_outage=after_outage)
            except BaseException:
                connection.close(politely=False)
                raise
        connection = self._session.connection
        if connection.alarm:
            connection.pause(ALARM_SECONDS)
        if connection.alarm:
            raise Stalled(connection.alarm_text())
        return self._session

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """After any other fault than a stall, nothing about the connection can be relied on."""
        try:
            yield
        except Stalled:
            raise
        except BaseException as error:
            self._disconnect(politely=not isinstance(error, BrokerUnavailable))
            if isinstance(error, AMQPError | OSError):
                raise BrokerUnavailable(f"{self._address} is out of reach: {error!r}") from None
            raise

    def _disconnect(self, *, politely: bool) -> None:
        session, self._session = self._session, None
        holding, self._holding = self._holding, None
        if holding is not None and holding.is_owed:
            overdue = holding.note_overdue()
            reason = "one was held past consumer_timeout" if overdue else "the connection broke"
            self._lost = {holding.lease.id: reason}
        if session is not None:
            session.connection.close(politely=politely)
