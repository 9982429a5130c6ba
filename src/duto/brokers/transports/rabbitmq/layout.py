"""The queues and exchanges behind a pipe. Duto's own have a colon, which no pipe's name has.

A delay is a number of ticks, written in binary in the routing key. The message passes down a
ladder of levels, and waits 2**n ticks in level n if that bit is set. All the messages of a level
wait equally long, so none holds up another, and the server moves them with no client running.
A policy's `dead-letter-routing-key` replaces that key on the way, so headers repeat the bits.

The server writes down its newest quorum queue only after a second, or when it makes another, and
if it is killed before then it loses that queue's messages, confirmed or not, and never again
answers a consumer of it. So the queue made last is always a spare.
"""

import math
import time
from typing import Any, NamedTuple

from duto.brokers.transports.rabbitmq.connection import Channel, Conflict, Connection, Missing

TICK_MILLISECONDS = 125
MAX_LEVELS = 32
"""The top one waits 8.5 years, and RabbitMQ allows no more than 10."""
DOUBTFUL_SECONDS = 0.24
DOUBTS = 8
STARTING_SECONDS = 2.0
RECORDS = "duto:records"

QUORUM: dict[str, Any] = {
    "x-queue-type": "quorum",
    # In effect none. RabbitMQ 4 would default to 20, and 3 takes -1 for a limit.
    "x-delivery-limit": 2**31 - 1,
    # Heartbeats find dead runners. RabbitMQ before 3.12 ignores this.
    "x-consumer-timeout": 2**32 - 1,
}


class Count(NamedTuple):
    ready: int = 0
    consumers: int = 0


def dead_queue(pipe: str) -> str:
    return f"duto:dead:{pipe}"


def holders_queue(pipe: str) -> str:
    """Always empty. Whoever holds messages of the pipe consumes from it, to be counted."""
    return f"duto:holders:{pipe}"


def height_queue(pipe: str) -> str:
    """Has a message for each level, as AMQP cannot list queues, and logs each miss as an error."""
    return f"duto:levels:{pipe}"


def level_queue(pipe: str, level: int) -> str:
    """Also the name of the exchange in front of it."""
    return f"duto:delay:{level}:{pipe}"


def delay_bits(seconds: float) -> str:
    """The lowest comes first, and is always set, because only level 0 leads to the pipe."""
    ticks = math.ceil(min(seconds * 1000 / TICK_MILLISECONDS, 2**MAX_LEVELS - 1))
    return f"{ticks | 1:b}"[::-1]


def delay_header(level: int) -> str:
    return f"duto-delay-{level}"


class Layout:
    """Declares and counts, and remembers what it has seen to exist."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.heights: dict[str, int] = {}
        """How many levels each pipe is known to have."""
        self._channel = Channel(connection)
        self._known: dict[str, float] = {}
        """When each queue was first seen."""
        self._is_own: dict[str, bool] = {}

    def forget(self) -> None:
        self._known.clear()
        self.heights.clear()

    def count(self, queue: str) -> Count | None:
        """None if there is no such queue."""
        for _ in range(DOUBTS):
            asked_at = time.monotonic()
            try:
                answer = self._call("queue_declare", queue, passive=True)
            except Missing as missing:
                if "no queue" not in str(missing):
                    raise  # It exists, on a node that is down.
                self._known.pop(queue, None)
                return None
            count = Count(answer.message_count, answer.consumer_count)
            # The server answers with zeros for a quorum queue that takes 250 ms to say.
            if any(count) or time.monotonic() - asked_at < DOUBTFUL_SECONDS:
                return count
        return Count()

    def ready(self, queue: str) -> int:
        return (self.count(queue) or Count()).ready

    def purge(self, queue: str) -> int:
        if self.count(queue) is None:
            return 0
        return int(self._call("queue_purge", queue).message_count)

    def ensure_pipe(self, pipe: str, *, with_helpers: bool) -> None:
        """An existing queue is used as it is, whatever its type and arguments."""
        if pipe not in self._known and self.count(pipe) is None:
            try:
                self.ensure(pipe)
            except Conflict:
                if self.count(pipe) is None:
                    raise
            with_helpers = True
        self._known.setdefault(pipe, time.monotonic())
        if with_helpers:
            self.ensure_helpers(pipe)

    def ensure_helpers(self, pipe: str) -> None:
        for queue in dead_queue(pipe), height_queue(pipe), holders_queue(pipe):
            self.ensure(queue)
        self.ensure(f"duto:spare:{pipe}")

    def ensure(self, queue: str, extra: dict[str, Any] | None = None) -> None:
        if queue not in self._known:
            self._call("queue_declare", queue, durable=True, arguments=QUORUM | (extra or {}))
            self._known[queue] = time.monotonic()

    def may_be_starting(self, queue: str) -> bool:
        """A queue that another client is making shows at once, and refuses messages at first."""
        return time.monotonic() - self._known.get(queue, -math.inf) < STARTING_SECONDS

    def is_own(self, queue: str) -> bool:
        """Whether it has Duto's arguments, which AMQP tells only by refusing others."""
        if queue not in self._is_own:
            try:
                self._call("queue_declare", queue, durable=True, arguments=QUORUM)
                self._is_own[queue] = True
            except Conflict:
                self._is_own[queue] = False
        return self._is_own[queue]

    def ensure_level(self, pipe: str, level: int) -> None:
        """The level below must exist."""
        name = level_queue(pipe, level)
        if name in self._known:
            return
        below = level_queue(pipe, level - 1) if level else ""
        expiry = {
            "x-message-ttl": TICK_MILLISECONDS << min(level, MAX_LEVELS - 1),
            "x-dead-letter-exchange": below,
            # Keeps an expired message until the next queue confirms it. It needs this overflow.
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        self.ensure(name, expiry if level else expiry | {"x-dead-letter-routing-key": pipe})
        by_header, header = f"duto:delay-header:{level}:{pipe}", delay_header(level)
        self._call("exchange_declare", name, "topic", durable=True)
        self._call("exchange_declare", by_header, "headers", durable=True)
        self._call("exchange_bind", by_header, name, "#")
        self._call("queue_bind", name, name, "*." * level + "1.#")
        self._call("queue_bind", name, by_header, "", {header: "1"})
        if level:
            self._call("exchange_bind", below, name, "*." * level + "0.#")
            self._call("exchange_bind", below, by_header, "", {header: "0"})

    def levels(self, pipe: str) -> list[str]:
        """The queues of its ladder, in the order that messages pass them."""
        height = min(self.ready(height_queue(pipe)), MAX_LEVELS)
        return [level_queue(pipe, level) for level in reversed(range(height))]

    def _call(self, method: str, *arguments: object, **options: object) -> Any:
        if self._channel.failure is not None:
            self._channel = Channel(self.connection)
        return self._channel.call(getattr(self._channel.pika, method), *arguments, **options)
