"""Publishing in batches, until the server has confirmed that each message is in a queue."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from pika.spec import PERSISTENT_DELIVERY_MODE, Basic, BasicProperties

from duto.brokers.transports.rabbitmq.connection import Channel, Missing
from duto.brokers.transports.rabbitmq.layout import (
    MAX_LEVELS,
    Layout,
    delay_bits,
    delay_header,
    height_queue,
    level_queue,
)
from duto.brokers.transports.transport import QueueFull
from duto.errors import BrokerUnavailable

ROUTING_TRIES = 3
REFUSAL_SECONDS = 0.05


@dataclass(slots=True)
class Publication:
    queue: str
    body: bytes
    properties: BasicProperties
    delay: float = 0.0
    is_stored: bool = False
    route: tuple[str, str] = field(init=False)
    """Its exchange and routing key."""

    def __post_init__(self) -> None:
        self.route = "", self.queue
        if self.delay > 0:
            bits = delay_bits(self.delay)
            self.route = level_queue(self.queue, len(bits) - 1), ".".join(bits)
            by_header = {delay_header(level): bit for level, bit in enumerate(bits)}
            self.properties.headers = (self.properties.headers or {}) | by_header


class Publisher:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._connection = layout.connection
        self._channel: Channel | None = None
        self._count = 0
        self._unconfirmed: dict[int, Publication] = {}
        self._is_misrouted = False

    def publish(self, batch: Sequence[Publication]) -> None:
        """Publishing a batch again sends only what is still missing."""
        self._await_confirms()
        tries = ROUTING_TRIES
        while unstored := [one for one in batch if not one.is_stored]:
            for queue, delay in {(one.queue, one.delay) for one in unstored}:
                self._prepare(queue, delay)
            self._send(unstored)
            refusing = {one.queue for one in unstored if not one.is_stored}
            if self._is_misrouted:
                self._layout.forget()
                if not (tries := tries - 1):
                    raise BrokerUnavailable(f"{self._connection.address} keeps losing a queue.")
            elif any(map(self._layout.may_be_starting, refusing)):
                self._connection.pause(REFUSAL_SECONDS)
            elif refusing:
                raise QueueFull(
                    f"{self._connection.address} refuses messages for queue {min(refusing)!r}, "
                    "which is probably at its max-length. Consume from it, or raise that limit.",
                    refusing,
                )

    def _prepare(self, queue: str, delay: float) -> None:
        layout = self._layout
        if ":" in queue:
            layout.ensure(queue)
        else:
            layout.ensure_pipe(queue, with_helpers=delay > 0)
        if delay > 0 and (height := len(delay_bits(delay))) > layout.heights.get(queue, 0):
            for level in range(height):
                layout.ensure_level(queue, level)
            # One at a time, so that racing clients count few levels too many.
            while (counted := layout.ready(height_queue(queue))) < height:
                durable = BasicProperties(delivery_mode=PERSISTENT_DELIVERY_MODE)
                self.publish([Publication(height_queue(queue), b"", durable)])
            for level in range(height, min(counted, MAX_LEVELS) + 1):  # The last is a spare.
                layout.ensure_level(queue, level)
            layout.heights[queue] = height

    def _send(self, batch: Sequence[Publication]) -> None:
        if (channel := self._channel) is None or channel.failure is not None:
            channel = self._channel = Channel(self._connection)
            channel.pika.add_on_return_callback(self._on_return)
            channel.call(channel.pika.confirm_delivery, self._on_confirm)
            self._count = 0
        self._is_misrouted = False
        for one in batch:
            channel.pika.basic_publish(*one.route, one.body, one.properties, mandatory=True)
            self._count += 1
            self._unconfirmed[self._count] = one
        self._await_confirms()

    def _await_confirms(self) -> None:
        if self._channel is not None and self._unconfirmed:
            with suppress(Missing):
                self._channel.wait(lambda: not self._unconfirmed or self._connection.alarm)
            if self._channel.failure is not None:  # An exchange was deleted.
                self._is_misrouted = True
                self._unconfirmed.clear()
            if self._unconfirmed:
                self._connection.refuse_if_alarmed()

    def _on_return(self, _: object, method: Any, properties: BasicProperties, body: bytes) -> None:
        # A return has no number. It precedes its confirm, and at worst a twin is sent twice.
        self._is_misrouted = True
        returned = properties.message_id, (method.exchange, method.routing_key)
        for number, one in list(self._unconfirmed.items()):
            if (one.properties.message_id, one.route) == returned:
                del self._unconfirmed[number]

    def _on_confirm(self, frame: Any) -> None:
        method = frame.method
        numbers = self._unconfirmed if method.multiple else [method.delivery_tag]
        for number in list(takewhile(lambda n: n <= method.delivery_tag, numbers)):
            if publication := self._unconfirmed.pop(number, None):
                publication.is_stored = isinstance(method, Basic.Ack)
