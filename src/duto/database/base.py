"""What Duto needs of a database, whichever library reaches it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, TypeVar

from duto.database import tables
from duto.database.links import Link
from duto.database.sql import SQLITE, Dialect, Query
from duto.errors import Reject

T = TypeVar("T")


class OwnCommit(Reject):
    """A `Reject`, since every attempt would do the same."""


def refuse_commit(*_: object, **__: object) -> NoReturn:
    raise OwnCommit(
        "The filter has transaction=True, but begins or commits a transaction itself. Remove "
        "that: Duto commits when the call ends. To undo a part of the call, use a savepoint."
    )


class Transaction(ABC):
    """That of one call. Its methods block, or run in `Database.step`."""

    db: Any
    """What the filter is given."""
    link: Link
    commits_plainly = False
    """Its commit writes nothing more, so a statement may carry a COMMIT ahead of it."""
    was_denied_commit = False
    """The filter tried to commit, and got an error of the driver's that does not say why."""

    def __init__(self) -> None:
        self._guarded: list[tuple[dict[str, Any], str]] = []

    def guard(self, owner: object, method: str, stand_in: Any = refuse_commit) -> None:
        """Keep the filter from committing, by replacing a method on this one object."""
        (attributes := vars(owner))[method] = stand_in
        self._guarded.append((attributes, method))

    def unguard(self) -> None:
        while self._guarded:
            attributes, method = self._guarded.pop()
            del attributes[method]

    def flush(self) -> None:
        """The call has ended well. Send what it has left unsent."""
        self.unguard()

    def reraise(self, error: Exception) -> NoReturn:
        """A driver's error, as the library would have raised it, for hooks and `retry_on`."""
        raise error

    @property
    def is_abandoned(self) -> bool:
        """The library knows that the filter has rolled it back."""
        return False

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None:
        """Never raises, and does nothing after a commit."""


class Database(ABC):
    django_name: str | None = None
    """For Django's, what `database=` takes to mean it."""
    is_async = False
    """Its connections work only inside an event loop."""

    def __init__(self) -> None:
        self._own: dict[int, _OwnConnection] = {}
        self._identity: tuple[Dialect, str] | None = None
        self.has_tables = self.has_functions = False

    @abstractmethod
    def begin(self, *, is_async: bool) -> Transaction: ...

    @abstractmethod
    def open_own(self, closing: ExitStack) -> Link:
        """A new DB-API connection, which takes none from the application."""

    def refusal(self, *, is_async: bool, concurrency: int) -> str | None:
        """Why a filter of this kind cannot have `transaction=True`."""
        if is_async and concurrency > 1 and not self.is_async:
            return (
                "its calls would block each other in one event loop. Give database= an async "
                "SQLAlchemy engine, or remove `async` or concurrency="
            )
        return None

    async def step(self, work: Callable[[], T]) -> T:
        """Use a `Transaction` from async code."""
        return work()

    def for_own_loop(self) -> "Database":
        """For filters that run in the application's process, but not in its event loop."""
        return self

    async def dispose(self) -> None:
        """Close the pool of one that `for_own_loop` has made."""
        return

    def close(self) -> None:
        """Any later call opens what it needs."""
        if own := self._own.pop(os.getpid(), None):
            own.end()

    def aside(self, work: Callable[[Link], T], *, keep: bool = False) -> T:
        """Work on Duto's own connection, and commit. With `keep`, the connection stays open."""
        pid = os.getpid()
        own = self._own.get(pid) or self._own.setdefault(pid, _OwnConnection(self))
        try:
            return own.run(work, keep)
        except Exception:
            self.has_tables = False  # They may have been dropped.
            raise

    def identity(self) -> tuple[Dialect, str]:
        """Also sets up the tables, but not on SQLite, where the caller may hold the only lock."""
        if self._identity is None or not self.has_tables:
            self.aside(lambda link: self._inspect(link, create=link.dialect is not SQLITE))
        assert self._identity is not None
        return self._identity

    def ensure_tables(self) -> None:
        if not self.has_tables:
            self.aside(lambda link: self._inspect(link, create=True))

    def _inspect(self, link: Link, *, create: bool) -> None:
        self._identity = link.dialect, link.execute(Query(link.dialect.own_name)).rows[0][0]
        if not (found := tables.exist(link)) and create:
            tables.create(link)
        self.has_functions = tables.have_functions(link)
        self.has_tables = found or create


class _OwnConnection:
    """It has a thread, since drivers tie a connection to a thread or to an event loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, "duto-database")
        self._link: Link | None = None
        self._closing = ExitStack()
        self._loop: Any = None

    def run(self, work: Callable[[Link], T], keep: bool) -> T:
        return self._thread.submit(self._enter, lambda: self._run(work, keep)).result()

    def end(self) -> None:
        with suppress(RuntimeError):  # Python is exiting.
            self._thread.submit(self._enter, self._close)
        self._thread.shutdown()

    def _enter(self, work: Callable[[], T]) -> T:
        if not self._database.is_async:
            return work()
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        try:
            result: T = self._loop.run_until_complete(self._database.step(work))
            return result
        finally:
            if self._link is None:
                self._loop.close()
                self._loop = None

    def _run(self, work: Callable[[Link], T], keep: bool) -> T:
        keep |= self._link is not None
        try:
            self._link = link = self._link or self._database.open_own(self._closing)
            result = work(link)
            link.connection.commit()
        except BaseException:
            keep = False
            raise
        finally:
            if not keep:
                self._close()
        return result

    def _close(self) -> None:
        self._link = None
        with suppress(Exception):
            self._closing.close()
