"""Hearing that other clients have moved messages. Only a hint: runners poll as well."""

import math
import time
from collections.abc import Iterable
from typing import Any

from redis import RedisError

from duto.brokers.stores.redis.address import Address

TIMEOUT_SECONDS = 1.0
RETRY_SECONDS = 30.0


class Listener:
    def __init__(self, address: Address, own_name: str) -> None:
        self._channel = address.channel
        self._own_name = own_name.encode()
        self._connection: Any = address.connection(
            socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=TIMEOUT_SECONDS
        )
        self._pipes: set[bytes] = set()
        self._is_listening = False
        self._may_have_missed = False
        self._failed_at = -math.inf

    def listen(self, pipes: Iterable[str]) -> None:
        """To these pipes, besides the earlier ones."""
        self._pipes.update(map(str.encode, pipes))
        if self._is_listening or time.monotonic() - self._failed_at < RETRY_SECONDS:
            return
        try:
            self._connection.send_command("SUBSCRIBE", self._channel)
            self._connection.read_response()
            self._is_listening = self._may_have_missed = True
        except (RedisError, OSError):
            self.close()
            self._failed_at = time.monotonic()

    def heard(self) -> bool:
        """Whether there was news since the last call."""
        heard, self._may_have_missed = self._may_have_missed, False
        try:
            while self._is_listening and self._connection.can_read(0):
                sender, *pipes = self._connection.read_response()[2].split(b" ")
                heard |= sender != self._own_name and not self._pipes.isdisjoint(pipes)
        except (RedisError, OSError):
            self.close()
            return True
        return heard

    def news_socket(self) -> int | None:
        # redis-py has no public way to wait on a connection together with another socket.
        wire = getattr(self._connection, "_sock", None) if self._is_listening else None
        return wire.fileno() if wire else None

    def close(self) -> None:
        self._connection.disconnect()
        self._is_listening = False
