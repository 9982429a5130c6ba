"""Small records, kept together in the one message of a queue.

Reading it means taking it. A client that finds itself the queue's only consumer, with nothing left
ready, has every message there is, and nobody else can get that far until it lets go.
"""

import random
import time
from collections.abc import Mapping

import msgspec
from pika.spec import PERSISTENT_DELIVERY_MODE, BasicProperties

from duto.brokers.transports.rabbitmq.connection import SILENCE_SECONDS, Connection, Stalled
from duto.brokers.transports.rabbitmq.layout import RECORDS, Count, Layout
from duto.brokers.transports.rabbitmq.publisher import Publication, Publisher
from duto.brokers.transports.rabbitmq.reader import MAX_PREFETCH, SAFE_RETURNS, Reader
from duto.brokers.transports.rabbitmq.wire import Received
from duto.errors import BrokerError, BrokerUnavailable
from duto.model.envelope import MSGPACK

FORMAT = 1
STALE_AFTER_SECONDS = 0.2


class _Snapshot(msgspec.Struct):
    format: int
    revision: int = 0
    """A writer that dies between its publish and its acknowledgement leaves two."""
    records: dict[str, bytes] = {}


class _Format(msgspec.Struct):
    format: int


class Registry:
    def __init__(self, connection: Connection, layout: Layout, publisher: Publisher) -> None:
        self._connection = connection
        self._layout = layout
        self._publisher = publisher
        self._last_read: dict[str, bytes] | None = None

    def read(self) -> dict[str, bytes]:
        """A client that froze while reading must not hold up a runner, which gets its last read."""
        patience = SILENCE_SECONDS if self._last_read is None else STALE_AFTER_SECONDS
        return self._visit({}, patience)

    def write(self, changes: Mapping[str, bytes | None]) -> None:
        self._visit(changes, SILENCE_SECONDS)

    def _visit(self, changes: Mapping[str, bytes | None], patience: float) -> dict[str, bytes]:
        deadline = time.monotonic() + patience
        while (taken := self._take_all()) is None:
            if time.monotonic() > deadline:
                if self._last_read is not None and not changes:
                    return dict(self._last_read)
                raise Stalled(f"Another client of {self._connection.address} holds {RECORDS}.")
            self._connection.pause(random.uniform(0.005, 0.05))
        reader, messages = taken
        newest = max(map(self._decode, messages), key=lambda s: s.revision, default=_Snapshot(0))
        merged = {**newest.records, **changes}
        records = {name: value for name, value in merged.items() if value is not None}
        # Each read counts against a policy's delivery-limit. During an alarm a rewrite fails, so
        # the reads that follow a failed one leave it be.
        is_due = any(m.returns and m.returns % SAFE_RETURNS == 0 for m in messages)
        if records != newest.records or is_due:
            self._publish(_Snapshot(FORMAT, newest.revision + 1, records))
            reader.ack([message.tag for message in messages])
        reader.channel.close()
        self._last_read = records
        return dict(records)

    def _take_all(self) -> tuple[Reader, list[Received]] | None:
        self._layout.ensure(RECORDS)
        before = self._layout.count(RECORDS)
        if before is None or before.consumers:
            return None
        reader = Reader(self._connection, RECORDS)
        reader.subscribe(MAX_PREFETCH)
        alone = reader.count() == Count(ready=0, consumers=1)
        reader.collect(before.ready or 1)
        messages = reader.arrivals()
        if alone and len(messages) >= before.ready:
            return reader, messages
        reader.channel.close()
        return None

    def _decode(self, message: Received) -> _Snapshot:
        try:
            found = msgspec.msgpack.decode(message.body, type=_Format).format
            if found <= FORMAT:
                return msgspec.msgpack.decode(message.body, type=_Snapshot)
        except msgspec.DecodeError:
            raise BrokerError(
                f"Queue {RECORDS} on {self._connection.address} has a message that Duto did not "
                "write. Purge that queue, and start the runners again."
            ) from None
        raise BrokerError(
            f"{self._connection.address} has Duto's format {found}, and this Duto knows only "
            f"format {FORMAT}. Upgrade Duto."
        )

    def _publish(self, snapshot: _Snapshot) -> None:
        properties = BasicProperties(MSGPACK, delivery_mode=PERSISTENT_DELIVERY_MODE)
        try:
            body = msgspec.msgpack.encode(snapshot)
            self._publisher.store([Publication(RECORDS, body, properties)])
        except Stalled as stalled:
            # Not to be resumed: only closing the connection lets go of the queue.
            raise BrokerUnavailable(str(stalled)) from None
