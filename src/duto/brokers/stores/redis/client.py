"""The connection that carries commands, and the running of the script on it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from redis import exceptions as redis

from duto.brokers.stores.redis.address import Address
from duto.brokers.stores.redis.faults import explain
from duto.brokers.stores.redis.scripts import Access, script
from duto.model.envelope import MIB

Result = TypeVar("Result")

ARGUMENT_BYTES = 128 * MIB
"""A longer request goes as several arguments, since the server limits each."""


class Argument:
    """A large value that goes beside the request, which spares the script a copy of it."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class Client:
    def __init__(self, address: Address, *, create: bool) -> None:
        self.name = os.urandom(8).hex()
        self.address = address
        self._create = create
        self._connection: Any = address.connection()
        self._is_new = True

    def run(
        self, access: Access, command: str, result_type: type[Result], request: dict[str, Any]
    ) -> tuple[Result, list[bytes]]:
        """Run one of the script's commands. Gives its result and its attachments."""
        source, digest = script(access)
        with self._connected():
            client = {
                "name": self.name,
                "namespace": self.address.namespace,
                "channel": self.address.channel,
                "create": self._create,
                "is_new": self._is_new,
            }
            arguments = _arguments((client, command, request))
            try:
                result, attachments = self._call("EVALSHA", digest, 0, *arguments)
            except redis.NoScriptError:
                result, attachments = self._call("EVAL", source, 0, *arguments)
            self._is_new = False
        return msgspec.msgpack.decode(result, type=result_type), attachments

    def read(
        self, command: str, result_type: type[Result], **request: object
    ) -> tuple[Result, list[bytes]]:
        return self.run(Access.READ, command, result_type, request)

    def change(self, command: str, result_type: type[Result], **request: object) -> Result:
        """Run a command that adds little, and so is taken even by a full server."""
        return self.run(Access.DRAIN, command, result_type, request)[0]

    def ask(self, *command: str) -> Any:
        """A command's answer, or `None` if the server keeps that command from this user."""
        with self._connected():
            self._connection.connect()
            try:
                return self._call(*command)
            except redis.ResponseError as error:
                if str(error).startswith("BUSY "):
                    raise
                return None

    def close(self) -> None:
        self._connection.disconnect()
        self._is_new = True

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            if not self._is_new and self._was_dropped():
                self.close()
            yield
        except (redis.RedisError, OSError) as error:
            # A new connection also finds the new primary after a failover.
            self.close()
            raise explain(error, self.address) from None
        except BaseException:
            # An interrupted call leaves an answer behind, which the next would take for its own.
            self.close()
            raise

    def _was_dropped(self) -> bool:
        """Servers and proxies close idle connections, which need not fail the next call."""
        try:
            return bool(self._connection.can_read(0))
        except redis.ConnectionError:
            return True

    def _call(self, *command: object) -> Any:
        packed = self._connection.pack_command(*command)
        # The timeout is for each write, so in slices a large body may take as long as it needs.
        self._connection.send_packed_command([part for p in packed for part in _slices(p, MIB)])
        return self._connection.read_response()


def _arguments(request: object) -> list[object]:
    """Where the request starts, the values that it names by their position, and then itself."""
    large: list[bytes] = []

    def set_aside(value: Argument) -> int:
        large.append(value.data)
        return len(large) + 1

    packed = msgspec.msgpack.encode(request, enc_hook=set_aside)
    return [len(large) + 2, *large, *_slices(packed, ARGUMENT_BYTES)]


def _slices(data: bytes, size: int) -> list[bytes | memoryview]:
    # redis-py gives each memoryview a write of its own.
    if len(data) <= size:
        return [data]
    return [memoryview(data)[at : at + size] for at in range(0, len(data), size)]
