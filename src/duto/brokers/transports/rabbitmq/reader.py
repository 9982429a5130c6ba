"""Taking messages from one queue, and settling them.

A quorum queue cannot change a consumer's prefetch, and refills it at each acknowledgement. So a
consumer lasts for one take, with the prefetch of that take, and nothing arrives unasked.
"""

import random
import time
from collections.abc import Collection, Iterator
from itertools import count, islice, takewhile
from typing import Any

from pika.spec import BasicProperties

from duto.brokers.transports.rabbitmq.connection import Channel, Connection
from duto.brokers.transports.rabbitmq.layout import Count
from duto.brokers.transports.rabbitmq.wire import Received
from duto.model.records import CLAIM_BYTES

MAX_PREFETCH = 2000
"""Quorum queues give no more."""
ORDERLY_FRAME = 32
ORDERLY_BURST = 512
"""RabbitMQ 3 shuffles what is requeued in larger frames, or in more of them at once."""
RETURN_SECONDS = 1.0
COMPACTION_CHANCE = 1 / 500


class Reader:
    def __init__(self, connection: Connection, queue: str, holders: str | None = None) -> None:
        self.channel = Channel(connection)
        self.unsettled: dict[int, Received] = {}
        """By delivery tag, in order."""
        self.queue = queue
        self._holders = holders
        self._presence: str | None = None
        self._takes, self._consumers = 0, count()
        self._prefetch = 0
        self._arrived: list[Received] = []
        self._largest = CLAIM_BYTES

    def count(self) -> Count:
        answer = self.channel.call(self.channel.pika.queue_declare, self.queue, passive=True)
        return Count(answer.message_count, answer.consumer_count)

    def take(self, limit: int) -> list[Received]:
        """Up to `limit` messages, and about `CLAIM_BYTES`, judging by the last ones' size."""
        if self._holders is not None and self._presence is None:
            self._presence = self._consume(self._holders, auto_ack=True)
        taken: list[Received] = []
        room = CLAIM_BYTES
        self._takes += 1
        while len(taken) < limit and room > 0:
            wanted = min(limit - len(taken), -(-room // self._largest), MAX_PREFETCH)
            consumer = self.subscribe(wanted)
            self.collect(wanted)
            self.channel.call(self.channel.pika.basic_cancel, consumer)
            arrived, self._arrived = self._arrived, []
            taken += arrived
            room -= sum(len(message.body) for message in arrived)
            if arrived:
                self._largest = max(1, *(len(message.body) for message in arrived))
            if len(arrived) < wanted:
                break
        return taken

    def pages(self, total: int) -> Iterator[list[Received]]:
        """Take that many, in pages that grow, so that a short look disturbs few messages."""
        size = 10
        while total > 0 and (page := self.take(min(size, total))):
            total -= len(page)
            size = min(size * 4, MAX_PREFETCH)
            yield page

    def subscribe(self, prefetch: int) -> str:
        if prefetch != self._prefetch:
            self.channel.call(self.channel.pika.basic_qos, prefetch_count=prefetch)
            self._prefetch = prefetch
        return self._consume(self.queue, auto_ack=False)

    def collect(self, wanted: int) -> None:
        """Wait for that many, or until two round trips to the queue have brought nothing."""
        quiet = 0
        while (before := len(self._arrived)) < wanted and quiet < 2:
            self.count()
            quiet = quiet + 1 if len(self._arrived) == before else 0

    def overdue(self) -> set[bytes]:
        """If the server's `consumer_timeout` has struck: the messages of the oldest take."""
        oldest = next(iter(self.unsettled.values()), None)
        if oldest is None or not self.channel.timed_out:
            return set()
        take = oldest.consumer.partition(".")[0]
        late = [message for message in self.unsettled.values() if message.consumer.startswith(take)]
        return {message.fingerprint(self.queue) for message in late}

    def ack(self, tags: Collection[int]) -> None:
        for tag, multiple in self._settle(tags):
            self.channel.pika.basic_ack(tag, multiple=multiple)

    def requeue(self, tags: Collection[int]) -> None:
        ordered = sorted(tags)
        for start in range(0, len(ordered), ORDERLY_FRAME):
            for tag, multiple in self._settle(ordered[start : start + ORDERLY_FRAME]):
                self.channel.pika.basic_nack(tag, multiple=multiple, requeue=True)

    def rest(self) -> None:
        """Stop being counted as a holder, if nothing is held."""
        if self._presence is not None and not self.unsettled:
            self.channel.call(self.channel.pika.basic_cancel, self._presence)
            self._presence = None
            if random.random() < COMPACTION_CHANCE:
                # RabbitMQ 3 shortens a quorum queue's log only when messages are removed.
                self.channel.call(self.channel.pika.queue_purge, self._holders)

    def close(self) -> None:
        """Put back what is held, in order, and wait a moment until it can be taken again."""
        patience = RETURN_SECONDS
        while burst := list(islice(self.unsettled, ORDERLY_BURST)):
            expected = self.count().ready + len(burst)
            self.requeue(burst)
            deadline = time.monotonic() + patience
            while patience and self.count().ready < expected:
                self.channel.connection.pause(0.002)
                if time.monotonic() > deadline:
                    patience = 0  # Another consumer is taking them.
        self.rest()
        self.channel.close()

    def _consume(self, queue: str, *, auto_ack: bool) -> str:
        # When a connection ends, the server requeues its consumers' messages in the tags' order.
        tag = f"{self._takes:012}.{next(self._consumers):012}"
        on_message = self._on_stray if auto_ack else self._on_message
        self.channel.call(
            self.channel.pika.basic_consume, queue, on_message, auto_ack=auto_ack, consumer_tag=tag
        )
        return tag

    def _on_stray(self, *_: object) -> None:
        """Nothing belongs in the holders' queue."""

    def _on_message(self, _: object, method: Any, properties: BasicProperties, body: bytes) -> None:
        tag, consumer, headers = method.delivery_tag, method.consumer_tag, properties.headers or {}
        self.unsettled[tag] = Received(tag, consumer, properties, headers, body, method.redelivered)
        self._arrived.append(self.unsettled[tag])

    def _settle(self, tags: Collection[int]) -> list[tuple[int, bool]]:
        """Tags to send, and whether each stands for all before it too.

        No frame spans two consumers, since RabbitMQ 4 would requeue those in any order.
        """
        chosen = set(tags)
        oldest = takewhile(chosen.__contains__, self.unsettled)
        run_ends = list({self.unsettled[tag].consumer: tag for tag in oldest}.values())
        for tag in chosen:
            del self.unsettled[tag]
        others = sorted(tag for tag in chosen if not run_ends or tag > run_ends[-1])
        return [(tag, True) for tag in run_ends] + [(tag, False) for tag in others]
