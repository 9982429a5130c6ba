"""The server's clock, which AMQP shows only in the history of a dead-lettered message."""

import time
from datetime import UTC
from typing import Any

from duto.brokers.transports.rabbitmq.connection import Channel, Connection
from duto.model.envelope import new_id


def clock_offset(connection: Connection) -> float:
    """What to add to this machine's time: the least that agrees with the server's whole seconds."""
    channel, queue = Channel(connection), f"duto:clock:{new_id()}"
    stamps: list[float] = []

    def on_message(_: object, method: Any, properties: Any, body: bytes) -> None:
        if deaths := (properties.headers or {}).get("x-death"):
            stamps.append(deaths[0]["time"].replace(tzinfo=UTC).timestamp())
        else:
            channel.pika.basic_reject(method.delivery_tag, requeue=False)

    back_to_itself = {
        "x-queue-type": "classic",
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": queue,  # Or a policy's key would send it elsewhere.
    }
    channel.call(channel.pika.queue_declare, queue, exclusive=True, arguments=back_to_itself)
    channel.call(channel.pika.basic_consume, queue, on_message)
    before = time.time()
    channel.pika.basic_publish("", queue, b"")
    channel.wait(lambda: stamps)
    least, most = stamps[0] - time.time(), stamps[0] + 1 - before
    channel.call(channel.pika.queue_delete, queue)
    channel.close()
    return min(max(0.0, least), most)
