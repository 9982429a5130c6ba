"""All that lasts as long as one connection."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from duto.brokers.transports.rabbitmq.clock import clock_offset
from duto.brokers.transports.rabbitmq.connection import Connection, Stalled
from duto.brokers.transports.rabbitmq.gauge import Gauge
from duto.brokers.transports.rabbitmq.layout import Layout, holders_queue
from duto.brokers.transports.rabbitmq.publisher import Publication, Publisher, State
from duto.brokers.transports.rabbitmq.reader import Reader
from duto.brokers.transports.rabbitmq.registry import Registry
from duto.brokers.transports.rabbitmq.wire import new_properties, renewed_properties
from duto.model.envelope import Envelope, Outgoing

CLOCK_SECONDS = 600.0


class Session:
    def __init__(self, connection: Connection, *, after_outage: bool) -> None:
        self.connection = connection
        self.layout = Layout(connection)
        self.publisher = Publisher(connection, self.layout)
        self.gauge = Gauge(self.layout, after_outage=after_outage)
        self.registry = Registry(connection, self.layout, self.publisher)
        self.unfinished: tuple[list[Outgoing], list[Publication]] | None = None
        """A stalled send's messages, so that its repeat does not double them."""
        self._offset = 0.0
        self._offset_until = 0.0

    def now(self, concerning: Iterable[Envelope] = ()) -> float:
        """Only a `ttl` depends on the time, so only then is the server asked for its own."""
        if time.monotonic() >= self._offset_until and any(e.ttl is not None for e in concerning):
            self._offset = clock_offset(self.connection)
            self._offset_until = time.monotonic() + CLOCK_SECONDS
        return time.time() + self._offset

    def stamp(self, messages: Sequence[Outgoing]) -> list[Publication]:
        now = self.now(message.envelope for message in messages)
        for message in messages:
            message.envelope.sent_at = now
        return [
            Publication(m.pipe, m.envelope.body, new_properties(m.envelope), m.delay)
            for m in messages
        ]

    def reader(self, pipe: str, queue: str) -> Reader:
        """For one of a pipe's queues. What it holds keeps the pipe from looking finished."""
        self.layout.ensure_helpers(pipe)
        return Reader(self.connection, queue, holders_queue(pipe))

    def release(self, reader: Reader) -> None:
        """Put back what it holds. A copy replaces a message that its queue might soon drop."""
        # A policy's delivery-limit overrides Duto's, and listing must not drop a dead letter.
        if reader.worn and (":" in reader.queue or not self.layout.is_own(reader.queue)):
            copies = {
                tag: Publication(reader.queue, message.body, renewed_properties(message))
                for tag, message in reader.worn.items()
            }
            with suppress(Stalled):
                self.publisher.publish(list(copies.values()))
            reader.ack([tag for tag, copy in copies.items() if copy.state is State.STORED])
        reader.close()
