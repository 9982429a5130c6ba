"""Small records, kept together in the one message of a queue.

Reading it means taking it. A client that finds itself the queue's only consumer, with nothing left
ready, has every message there is, and nobody else can get that far until it lets go.
"""

import random
import time
from collections.abc import Mapping

import msgspec
from pika.spec import PERSISTENT_DELIVERY_MODE, BasicProperties

from duto.brokers.transports.rabbitmq.connection import SILENCE_SECONDS, Stalled
from duto.brokers.transports.rabbitmq.layout import RECORDS, Count, Layout
from duto.brokers.transports.rabbitmq.publisher import Publication, Publisher
from duto.brokers.transports.rabbitmq.reader import MAX_PREFETCH, Reader
from duto.brokers.transports.rabbitmq.wire import SAFE_RETURNS, Received
from duto.brokers.transports.transport import QueueFull, refuse_newer_format
from duto.errors import BrokerError, BrokerUnavailable
from duto.model.envelope import MSGPACK, pack

FORMAT = 1
STALE_AFTER_SECONDS = 0.2


class _Format(msgspec.Struct):
    format: int


class _Snapshot(_Format):
    revision: int = 0
    """A writer that dies between its publish and its acknowledgement leaves two."""
    records: dict[str, bytes] = {}


def exchange(
    layout: Layout,
    publisher: Publisher,
    changes: Mapping[str, bytes | None],
    stale: dict[str, bytes] | None,
) -> dict[str, bytes]:
    """Apply changes and give all the records, or `stale` if a frozen client holds them."""
    deadline = time.monotonic() + (SILENCE_SECONDS if stale is None else STALE_AFTER_SECONDS)
    while (reader := _take_all(layout)) is None:
        if time.monotonic() > deadline:
            if stale is not None:
                return stale
            raise Stalled(f"Another client of {layout.connection.address} holds {RECORDS}.")
        layout.connection.pause(random.uniform(0.005, 0.05))
    messages = list(reader.unsettled.values())
    newest = max(map(_decode, messages), key=lambda one: one.revision, default=_Snapshot(FORMAT))
    merged = {**newest.records, **changes}
    records = {name: value for name, value in merged.items() if value is not None}
    # Each read counts against a policy's delivery-limit. During an alarm a rewrite fails, so
    # the reads that follow a failed one leave it be.
    is_due = any(m.returns and m.returns % SAFE_RETURNS == 0 for m in messages)
    if records != newest.records or is_due:
        body = pack(_Snapshot(FORMAT, newest.revision + 1, records))
        properties = BasicProperties(MSGPACK, delivery_mode=PERSISTENT_DELIVERY_MODE)
        try:
            publisher.publish([Publication(RECORDS, body, properties)])
        except (Stalled, QueueFull) as refusal:
            # Not to be resumed: only closing the connection lets go of the queue.
            raise BrokerUnavailable(str(refusal)) from None
        reader.ack([message.tag for message in messages])
    reader.channel.close()
    return records


def _take_all(layout: Layout) -> Reader | None:
    layout.ensure(RECORDS)
    if (before := layout.count(RECORDS)) is None or before.consumers:
        return None
    reader = Reader(layout.connection, RECORDS)
    reader.subscribe(MAX_PREFETCH)
    alone = reader.count() == Count(ready=0, consumers=1)
    reader.collect(before.ready or 1)
    if alone and len(reader.unsettled) >= before.ready:
        return reader
    reader.channel.close()
    return None


def _decode(message: Received) -> _Snapshot:
    try:
        found = msgspec.msgpack.decode(message.body, type=_Format).format
        refuse_newer_format(f"RabbitMQ's queue {RECORDS}", found, FORMAT)
        return msgspec.msgpack.decode(message.body, type=_Snapshot)
    except msgspec.DecodeError:
        raise BrokerError(
            f"RabbitMQ's queue {RECORDS} has a message that Duto did not write. "
            "Purge that queue, and start the runners again."
        ) from None
