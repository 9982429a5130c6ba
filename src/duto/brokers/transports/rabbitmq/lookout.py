"""Noticing new messages between rounds, without taking any."""

import time
from collections.abc import Sequence
from typing import Any

from duto.brokers.transports.rabbitmq.connection import Channel, Connection

LONGEST_GAP_SECONDS = 0.1


class Lookout:
    """Counts the pipes that came up short, less often the longer they stay empty."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._channel = Channel(connection)
        self._pipes: Sequence[str] = ()
        self._unanswered = 0
        self._busy_at = self._asked_at = time.monotonic()
        self._found = False

    def watch(self, pipes: Sequence[str], *, busy: bool) -> None:
        if self._channel.failure is not None:
            self._channel = Channel(self._connection)
            self._unanswered = 0
        self._pipes, self._found, self._asked_at = pipes, False, time.monotonic()
        if busy:
            self._busy_at = self._asked_at

    def sees_work(self) -> bool:
        now = time.monotonic()
        gap = min((now - self._busy_at) / 10, LONGEST_GAP_SECONDS)
        idle = self._channel.pika.is_open and not self._unanswered and not self._found
        if idle and now - self._asked_at >= gap:
            self._asked_at, self._unanswered = now, len(self._pipes)
            for pipe in self._pipes:
                self._channel.pika.queue_declare(pipe, passive=True, callback=self._on_count)
        self._connection.poll()
        found, self._found = self._found, False
        return found

    def _on_count(self, frame: Any) -> None:
        self._unanswered -= 1
        self._found |= frame.method.message_count > 0 and frame.method.queue in self._pipes

    def close(self) -> None:
        self._channel.close()
