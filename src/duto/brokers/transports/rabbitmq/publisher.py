"""Publishing in batches, until the server has confirmed that each message is in a queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import Any

from pika.spec import PERSISTENT_DELIVERY_MODE, Basic, BasicProperties

from duto.brokers.transports.rabbitmq.connection import Channel, Connection, Missing, Stalled
from duto.brokers.transports.rabbitmq.layout import (
    MAX_LEVELS,
    Layout,
    delay_bits,
    delay_header,
    height_queue,
    level_queue,
)
from duto.errors import BrokerUnavailable

ROUTING_TRIES = 3
REFUSAL_SECONDS = 0.05


class State(Enum):
    UNSENT = auto()
    SENT = auto()
    RETURNED = auto()
    REFUSED = auto()
    STORED = auto()


@dataclass(slots=True)
class Publication:
    """Keeps its state, so that publishing a batch again sends only what is still missing."""

    queue: str
    body: bytes
    properties: BasicProperties
    delay: float = 0.0
    state: State = State.UNSENT

    def __post_init__(self) -> None:
        if self.delay > 0:
            bits = {delay_header(level): bit for level, bit in enumerate(delay_bits(self.delay))}
            self.properties.headers = (self.properties.headers or {}) | bits


class Publisher:
    def __init__(self, connection: Connection, layout: Layout) -> None:
        self._connection = connection
        self._layout = layout
        self._channel: Channel | None = None
        self._count = 0
        self._unconfirmed: dict[int, Publication] = {}
        self._heights: dict[str, int] = {}

    def publish(self, batch: Sequence[Publication]) -> set[str]:
        """Returns the queues that refused some of it, as a full one does."""
        while any(map(self._layout.may_be_starting, refusing := self._offer(batch))):
            self._connection.pause(REFUSAL_SECONDS)
        return refusing

    def store(self, batch: Sequence[Publication]) -> None:
        if refusing := self.publish(batch):
            raise Stalled(
                f"{self._connection.address} refuses messages for queue {min(refusing)!r}, which "
                "is probably at its max-length. Consume from it, or raise that limit."
            )

    def _offer(self, batch: Sequence[Publication]) -> set[str]:
        for publication in batch:
            if publication.state is State.REFUSED:
                publication.state = State.UNSENT
        for _ in range(ROUTING_TRIES):
            unsent = [p for p in batch if p.state is State.UNSENT]
            for queue, delay in {(p.queue, p.delay) for p in unsent}:
                self._prepare(queue, delay)
            self._send(unsent)
            if all(p.state is not State.UNSENT for p in batch):
                return {p.queue for p in batch if p.state is State.REFUSED}
            self._layout.forget()
            self._heights.clear()
        raise BrokerUnavailable(f"{self._connection.address} keeps losing a queue that Duto made.")

    def _prepare(self, queue: str, delay: float) -> None:
        if ":" in queue:
            self._layout.ensure(queue)
        else:
            self._layout.ensure_pipe(queue)
        if delay > 0 and (height := len(delay_bits(delay))) > self._heights.get(queue, 0):
            self._build_ladder(queue, height)
            self._heights[queue] = height

    def _build_ladder(self, pipe: str, height: int) -> None:
        self._layout.ensure_helpers(pipe)
        for level in range(height):
            self._layout.ensure_level(pipe, level)
        # One at a time, so that racing clients count few levels too many.
        while (counted := self._layout.ready(height_queue(pipe))) < height:
            durable = BasicProperties(delivery_mode=PERSISTENT_DELIVERY_MODE)
            self.store([Publication(height_queue(pipe), b"", durable)])
        spare = min(counted, MAX_LEVELS)
        for level in range(height, spare + 1):
            self._layout.ensure_level(pipe, level)

    def _send(self, batch: Sequence[Publication]) -> None:
        channel = self._open()
        for publication in batch:
            exchange, key = _route(publication)
            channel.pika.basic_publish(
                exchange, key, publication.body, publication.properties, mandatory=True
            )
            publication.state = State.SENT
            self._count += 1
            self._unconfirmed[self._count] = publication
        try:
            channel.wait(lambda: not self._unconfirmed or self._connection.alarm)
        except Missing:
            return
        if self._unconfirmed:
            raise Stalled(self._connection.alarm_text())

    def _open(self) -> Channel:
        if self._channel is None or self._channel.failure is not None:
            self._count = 0
            channel = self._channel = Channel(self._connection)
            channel.pika.add_on_return_callback(self._on_return)
            channel.pika.add_on_close_callback(self._on_close)
            channel.call(channel.pika.confirm_delivery, self._on_confirm)
        return self._channel

    def _on_return(self, _: object, method: Any, properties: BasicProperties, body: bytes) -> None:
        # A return has no number. It precedes its confirm, and at worst a twin is sent twice.
        for publication in self._unconfirmed.values():
            if publication.properties.message_id == properties.message_id and _route(
                publication
            ) == (method.exchange, method.routing_key):
                publication.state = State.RETURNED

    def _on_confirm(self, frame: Any) -> None:
        method = frame.method
        numbers = self._unconfirmed if method.multiple else [method.delivery_tag]
        outcome = State.STORED if isinstance(method, Basic.Ack) else State.REFUSED
        for number in list(takewhile(lambda n: n <= method.delivery_tag, numbers)):
            if publication := self._unconfirmed.pop(number, None):
                returned = publication.state is State.RETURNED
                publication.state = State.UNSENT if returned else outcome

    def _on_close(self, *_: object) -> None:
        for publication in self._unconfirmed.values():
            publication.state = State.UNSENT
        self._unconfirmed.clear()


def _route(publication: Publication) -> tuple[str, str]:
    """Its exchange and routing key."""
    if publication.delay <= 0:
        return "", publication.queue
    bits = delay_bits(publication.delay)
    return level_queue(publication.queue, len(bits) - 1), ".".join(bits)
