"""The connection to the server: opening it, calling, listening, and giving up on silence."""

import json
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.abc import PQGen
from psycopg.rows import TupleRow

from duto.brokers.stores.postgres import faults
from duto.brokers.stores.postgres.address import Address
from duto.brokers.stores.postgres.requests import Encoded, Request
from duto.brokers.stores.postgres.schema import Connection, Schema
from duto.errors import Conflict, UsageError

SILENCE_SECONDS = 15.0
"""Longer than the server waits for a lock, so that it can say so itself."""
MAX_DOUBLINGS = 4
TRIES = 10

T = TypeVar("T")


class _Silence(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection[TupleRow]):
    """Gives up on a stalled server, whose kernel still answers TCP's own probes."""

    silences = 0
    """In a row, before this call. A very large commit must get through in the end."""

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        seconds = SILENCE_SECONDS * 2 ** min(self.silences, MAX_DOUBLINGS)
        return super().wait(_until_silence(gen, seconds), *args, **kwargs)


def _until_silence(steps: PQGen[T], seconds: float) -> PQGen[T]:
    # Needs psycopg 3.3: the binary 3.2 reports a silent socket as ready.
    heard_at = time.monotonic()
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > seconds:
                raise _Silence(f"no answer for {seconds:.0f} seconds")
            wanted = steps.send(ready)
    except StopIteration as end:
        result: T = end.value
        return result


class Session:
    def __init__(self, address: Address, *, create: bool) -> None:
        self._address = address
        self._connection: _Connection | None = None
        self._announced: set[tuple[int, str]] = set()
        self._silences = 0
        self.schema = Schema(address, create=create)
        self.is_listening = False

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def run(self, action: Callable[[Connection], T]) -> T:
        """Do what makes one commit, again if it meets another commit or an upgrade."""
        try:
            if self._connection is None:
                self._connection = self._connect()
                self.schema.open(self._connection)
            for tries in range(1, TRIES):
                try:
                    return action(self._connection)
                except (errors.DeadlockDetected, errors.SerializationFailure):
                    time.sleep(random.uniform(0, 0.01 * tries))
                except (errors.FeatureNotSupported, errors.UndefinedFunction):
                    self.schema.follow(self._connection)
            return action(self._connection)
        except errors.RestrictViolation as error:
            raise Conflict(json.loads(error.diag.message_detail or "")) from None
        except BaseException as error:
            self.close()
            self._silences += isinstance(error, _Silence)
            if isinstance(error, psycopg.Error):
                raise faults.explain(error, self._address) from error
            raise

    def call(self, operation: str, encode: Callable[[Request], Encoded]) -> tuple[str, bytes]:
        """Run a routine in a commit of its own. Gives its reply, as JSON, and its payload."""

        def execute(connection: Connection) -> tuple[str, bytes]:
            # Encoded for each try, since the format may have changed.
            arguments = operation, *encode(Request(self.schema.format))
            statement = self.schema.qualify("CALL {schema}.call{version}(%s, %s, %b, NULL, NULL)")
            [(reply, payload)] = connection.execute(statement, arguments, binary=True)
            return reply or "null", payload or b""

        answer = self.run(execute)
        if self._connection is not None:
            self._connection.silences = self._silences = 0
        return answer

    def query(self, statement: str, *arguments: object) -> list[TupleRow]:
        def execute(connection: Connection) -> list[TupleRow]:
            cursor = connection.execute(self.schema.qualify(statement), arguments, binary=True)
            return cursor.fetchall() if cursor.description else []

        return self.run(execute)

    def listen(self) -> None:
        # A pooler reports a process id of its own. Through one, these two would stay with a
        # server connection that goes to other clients.
        if self.query("SELECT pg_backend_pid()") == [(self.run(lambda c: c.info.backend_pid),)]:
            self.query("LISTEN {schema}")
            # The server drops a listener that has stopped reading.
            self.query("SET tcp_user_timeout = '60s'")
        self.is_listening = True

    def announcements(self) -> set[str]:
        """The pipes that other connections have changed since the last call. Does no waiting."""
        if self._connection is None:
            return set()
        wire = self._connection.pgconn
        try:
            own = wire.backend_pid
            wire.consume_input()
        except psycopg.OperationalError:
            self.close()
            return set()
        while notice := wire.notifies():
            self._announced.add((notice.be_pid, notice.extra.decode()))
        pipes = {pipe for sender, pipe in self._announced if sender != own}
        self._announced.clear()
        return pipes

    def news_socket(self) -> int | None:
        if self._connection is None or self._connection.closed:
            return None
        return self._connection.fileno()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        self.is_listening = False
        if connection is not None:
            connection.close()

    def _connect(self) -> _Connection:
        try:
            # No prepared statements: a pooler would lose them, and the routines keep their plans.
            connection = _Connection.connect(
                autocommit=True, prepare_threshold=None, **self._address.options
            )
        except psycopg.Error as error:
            raise faults.explain_refusal(error, self._address) from None
        except UnicodeError as error:
            shown = self._address.shown
            raise UsageError(f"{shown} has no valid host name. Correct the URL.") from error
        connection.silences = self._silences
        # For those that come in the middle of a call.
        announced = self._announced
        connection.add_notify_handler(lambda notice: announced.add((notice.pid, notice.payload)))
        return connection
