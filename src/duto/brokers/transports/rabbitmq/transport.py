"""To hold a message on RabbitMQ is to leave it unacknowledged, so a lease is a connection."""

import time
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from pika.exceptions import AMQPError

from duto.brokers.transports.rabbitmq import records, wire
from duto.brokers.transports.rabbitmq.address import MAX_HEARTBEAT, Address
from duto.brokers.transports.rabbitmq.clock import clock_offset
from duto.brokers.transports.rabbitmq.connection import Connection, Stalled
from duto.brokers.transports.rabbitmq.depths import Depths
from duto.brokers.transports.rabbitmq.layout import Layout, dead_queue, holders_queue
from duto.brokers.transports.rabbitmq.publisher import Publication, Publisher
from duto.brokers.transports.rabbitmq.reader import Reader
from duto.brokers.transports.rabbitmq.wire import Received
from duto.brokers.transports.transport import Commit, Held, Purpose, QueueFull, Stored, Transport
from duto.errors import BrokerUnavailable, LeaseLost
from duto.model.envelope import Envelope
from duto.model.records import Claim, Depth, Lease

ALARM_SECONDS = 1.0
CLOCK_SECONDS = 600.0
DEFAULT_HEARTBEAT = 60
OVERDUE = (
    "The call outlasted RabbitMQ's consumer_timeout, so the server took its message back. "
    "Raise consumer_timeout in rabbitmq.conf, then retry this message."
)


class RabbitTransport(Transport):
    def __init__(self, url: str, *, create: bool) -> None:
        self._address = Address(url)
        self._heartbeat = self._heartbeat_near(DEFAULT_HEARTBEAT)
        self._connection: Connection | None = None
        self._failed_to_connect = False
        self._readers: dict[str, Reader] = {}
        self._is_runner = False
        self._loss: str | None = None
        self._overdue: set[bytes] = set()
        """What was held past `consumer_timeout`, so that it is not run for ever."""
        self._clock_offset = self._clock_read_until = 0.0
        self._records: dict[str, bytes] | None = None

    @contextmanager
    def connected(self) -> Iterator[None]:
        if self._connection is not None:
            self._connection.catch_up()
            if self._is_broken(self._connection):
                self.close()
        try:
            connection = self._connection or self._connect()
            if connection.alarm:
                connection.pause(ALARM_SECONDS)
            connection.refuse_if_alarmed()
            yield
            if self._connection is not None:
                self._connection.flush()  # Acknowledgements have no answer to wait for.
        except (Stalled, QueueFull, LeaseLost, GeneratorExit):
            raise
        except BaseException as error:  # Nothing about the connection can be relied on any more.
            self.close(politely=not isinstance(error, BrokerUnavailable))
            if isinstance(error, AMQPError | OSError):
                raise BrokerUnavailable(f"{self._address} is out of reach: {error!r}") from None
            raise

    def _connect(self) -> Connection:
        after_outage, self._failed_to_connect = self._failed_to_connect, True
        connection = self._connection = Connection(self._address, self._heartbeat)
        self._failed_to_connect = False
        self._layout = Layout(connection)
        self._publisher = Publisher(self._layout)
        self._depths = Depths(self._layout, after_outage=after_outage)
        return connection

    def _is_broken(self, connection: Connection) -> bool:
        return not connection.is_open or any(r.channel.failure for r in self._readers.values())

    def _heartbeat_near(self, seconds: float) -> int:
        stated = self._address.heartbeat
        return int(min(max(1, seconds), MAX_HEARTBEAT)) if stated is None else stated

    def close(self, *, politely: bool = True) -> None:
        if (connection := self._connection) is None:
            return
        overdue = {message for reader in self._readers.values() for message in reader.overdue()}
        if self._is_runner:
            self._overdue |= overdue
        reason = "one was held past consumer_timeout" if overdue else "the connection broke"
        self._loss = self._loss or f"{self._address} took its messages back: {reason}."
        self._connection, self._readers, self._clock_read_until = None, {}, 0.0
        connection.close(politely=politely)

    def renew(self, lease: Lease) -> str | None:
        # The server drops a client that is silent for two to three heartbeats.
        if (heartbeat := self._heartbeat_near(lease.seconds / 3)) != self._heartbeat:
            self._heartbeat = heartbeat
            self.close()
            self._connect()
        loss, self._loss, self._is_runner = self._loss, None, lease.is_runner
        return loss

    def now(self, concerning: Iterable[Envelope] = ()) -> float:
        """Only a `ttl` depends on the time, so only then is the server asked for its own."""
        if time.monotonic() >= self._clock_read_until and any(e.ttl for e in concerning):
            self._clock_offset = clock_offset(self._layout.connection)
            self._clock_read_until = time.monotonic() + CLOCK_SECONDS
        return time.time() + self._clock_offset

    def changed(self, *, look: bool) -> bool:
        if self._connection is None or not self._connection.is_open:
            return False
        return self._depths.sees_work(look=look) or self._is_broken(self._connection)

    def take(self, claims: Sequence[Claim], taken: list[Held]) -> dict[str, float]:
        short = []
        for claim in claims:
            self._layout.ensure_pipe(claim.pipe, with_helpers=True)
            if ready := self._layout.ready(claim.pipe):
                taken += self._take(claim.pipe, min(claim.limit, ready))
            if ready < claim.limit:
                short.append(claim.pipe)
        self._depths.watch(short)
        for reader in self._readers.values():
            reader.rest()
        return {}

    def _take(self, pipe: str, limit: int) -> Iterator[Held]:
        if (reader := self._readers.get(pipe)) is None:
            reader = self._readers[pipe] = self._reader(pipe, pipe)
        messages = reader.take(limit)
        if self._is_runner:
            # A look counts as a return too. But a message with strikes is never put back, only
            # replaced, so each of its returns is a death.
            worn = [m for m in messages if m.redelivered and m.is_worn and not m.strikes]
            self._replace(reader, worn, strikes=1)
        for message in messages:
            if message.tag in reader.unsettled:
                held = Held(pipe, wire.read(message), (reader, message))
                if message.redelivered and (known := message.fingerprint(pipe)) in self._overdue:
                    self._overdue.remove(known)
                    held.stored.attempts += 1
                    held.defect = OVERDUE
                yield held

    def commit(self, commit: Commit) -> None:
        commit.progress = commit.progress or [
            Publication(
                dead_queue(new.pipe) if new.stored.died_at else new.pipe,
                new.stored.envelope.body,
                wire.properties_of(new.stored),
                new.delay,
            )
            for new in commit.additions
        ]
        for pipe in {new.pipe for new in commit.additions if new.delay or new.stored.died_at}:
            self._depths.forget(pipe)
        self._publisher.publish(commit.progress)
        for reader, messages in _by_reader(commit.removals).items():
            reader.ack([message.tag for message in messages])

    def release(self, messages: Sequence[Held]) -> None:
        for held in messages:
            reader, message = held.handle
            if self._is_runner and message.id is None:  # It keeps the id that its runner saw.
                message.properties.message_id = held.stored.envelope.id
                self._replace(reader, [message])
        for reader, received in _by_reader(messages).items():
            self._replace_if_counted(reader, received)
            reader.requeue([message.tag for message in received if message.tag in reader.unsettled])

    def release_all(self) -> None:
        for pipe, reader in list(self._readers.items()):
            self._close_reader(reader)
            del self._readers[pipe]
        self._depths.watch([])

    def _reader(self, pipe: str, queue: str) -> Reader:
        """For one of a pipe's queues. What it holds keeps the pipe from looking finished."""
        self._layout.ensure_helpers(pipe)
        return Reader(self._layout.connection, queue, holders_queue(pipe))

    def _close_reader(self, reader: Reader) -> None:
        self._replace_if_counted(reader, reader.unsettled.values())
        reader.close()

    def _replace_if_counted(self, reader: Reader, messages: Iterable[Received]) -> None:
        """Replace those that one more return would give a strike, or bring near a limit."""
        held = [message for message in messages if message.tag in reader.unsettled]
        # A policy's delivery-limit overrides Duto's, and listing must not drop a dead letter.
        has_limit = any(message.is_worn for message in held) and (
            ":" in reader.queue or not self._layout.is_own(reader.queue)
        )
        self._replace(reader, [m for m in held if m.strikes or (has_limit and m.is_worn)])

    def _replace(self, reader: Reader, messages: list[Received], strikes: int = 0) -> None:
        """By copies at the back, with no returns. One that the server refuses stays held."""
        copies = {m.tag: Publication(reader.queue, m.body, m.renewed(strikes)) for m in messages}
        if copies:
            with suppress(Stalled, QueueFull):
                self._publisher.publish(list(copies.values()))
            reader.ack([tag for tag, copy in copies.items() if copy.is_stored])

    def count(self, limits: Mapping[str, int], purpose: Purpose) -> dict[str, Depth]:
        held = {pipe: len(reader.unsettled) for pipe, reader in self._readers.items()}
        return self._depths.read({pipe: held.get(pipe, 0) for pipe in limits}, purpose)

    def read(self, pipe: str, *, dead: bool) -> Generator[Stored, None, None]:
        with closing(self._pages(pipe, [dead_queue(pipe) if dead else pipe], None)) as pages:
            yield from (held.stored for page in pages for held in page)

    def find(
        self, pipe: str, ids: Collection[str] | None, *, dead: bool
    ) -> Generator[list[Held], None, None]:
        yield from self._pages(pipe, self._queues(pipe, dead), ids)

    def clear(self, pipe: str, *, dead: bool) -> int:
        return sum(map(self._layout.purge, self._queues(pipe, dead)))

    def _queues(self, pipe: str, dead: bool) -> list[str]:
        return [dead_queue(pipe)] if dead else [*self._layout.levels(pipe), pipe]

    def _pages(
        self, pipe: str, queues: list[str], ids: Collection[str] | None
    ) -> Generator[list[Held], None, None]:
        """AMQP cannot look without taking, so what was read is held until its queue's end."""
        connection = self._layout.connection
        for queue in queues:
            if not (total := self._layout.ready(queue)):
                continue
            reader = self._reader(pipe, queue)
            try:
                for page in reader.pages(total):
                    chosen = [message for message in page if ids is None or message.id in ids]
                    yield [Held(pipe, wire.read(message), (reader, message)) for message in chosen]
                    if not connection.is_open:
                        raise BrokerUnavailable(f"The connection to {self._address} broke.")
            except GeneratorExit:
                connection.catch_up()
                if reader.channel.failure is None:
                    self._close_reader(reader)
                raise
            self._close_reader(reader)

    def records(self) -> dict[str, bytes]:
        self._records = records.exchange(self._layout, self._publisher, {}, self._records)
        return self._records

    def write_records(self, changes: Mapping[str, bytes | None]) -> None:
        self._records = records.exchange(self._layout, self._publisher, changes, None)


def _by_reader(messages: Sequence[Held]) -> dict[Reader, list[Received]]:
    found: dict[Reader, list[Received]] = {}
    for reader, message in (held.handle for held in messages):
        found.setdefault(reader, []).append(message)
    return found
