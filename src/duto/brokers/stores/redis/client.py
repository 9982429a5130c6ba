"""The connection that carries commands, and the running of the script on it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from redis import exceptions as redis

from duto.brokers.stores.redis.address import Address
from duto.brokers.stores.redis.blobs import to_pieces
from duto.brokers.stores.redis.faults import explain
from duto.brokers.stores.redis.scripts import Access, script
from duto.model.envelope import MIB

Result = TypeVar("Result")

_encode = msgspec.msgpack.Encoder().encode


class Client:
    def __init__(self, address: Address, *, create: bool) -> None:
        self.name = os.urandom(8).hex()
        self._address = address
        self._create = create
        self._connection: Any = address.connection()
        self._is_new = True

    def run(
        self,
        access: Access,
        command: str,
        request: object,
        result_type: type[Result],
        blobs: list[bytes] | None = None,
    ) -> tuple[Result, list[bytes]]:
        """Run one of the script's commands. Gives its result, and the pieces of its blobs."""
        source, digest = script(access)
        with self._connected():
            client = {
                "name": self.name,
                "channel": self._address.channel,
                "create": self._create,
                "is_new": self._is_new,
            }
            arguments = [0, command, f"{self._address.namespace}:", _encode(client)]
            arguments += [_encode(request), *to_pieces(blobs or [])]
            try:
                result, *pieces = self._call("EVALSHA", digest, *arguments)
            except redis.NoScriptError:
                result, *pieces = self._call("EVAL", source, *arguments)
            self._is_new = False
        return msgspec.msgpack.decode(result, type=result_type), pieces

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
            raise explain(error, self._address) from None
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
        self._connection.send_packed_command(
            [memoryview(p)[at : at + MIB] for p in packed for at in range(0, len(p), MIB)]
        )
        return self._connection.read_response()
