"""In a sandbox: holding each message back until its transaction has committed.

Tests often run inside a transaction that never commits. So with Django and SQLAlchemy, what counts
is what the library tells of the application's own blocks. A plain driver tells nothing, and there
a row in the outbox is watched from another connection.
"""

import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from duto.database import outbox, tables
from duto.database.base import Database
from duto.database.links import Link, PsycopgLink, Steps, is_django
from duto.database.on_dbapi import DriverDatabase
from duto.database.sql import SQLITE, Query, digest
from duto.errors import UsageError
from duto.model.envelope import Outgoing, new_id

Release = Callable[[], None]


class Uncommitted:
    def __init__(self, deliver: Callable[[Sequence[Outgoing]], object]) -> None:
        self._deliver = deliver
        self._address = outbox.Address(digest(new_id()), digest(new_id()))
        self._lock = threading.RLock()
        self._is_closed = False
        self._taken: set[str] = set()
        self._in_django: list[tuple[Any, Release]] = []
        self._watchers: dict[object, _SessionWatcher | _ConnectionWatcher] = {}
        self._readers: dict[object, Callable[[Callable[[Link], None]], None]] = {}

    def add(
        self, link: Link, database: Database | None, messages: Sequence[Outgoing]
    ) -> Steps[None]:
        held = [*messages]
        release = partial(self._release, held)
        if is_django(link.connection):
            link.connection.on_commit(release)
            self._in_django.append((link.connection, release))
        elif hasattr(link, "orm_session"):
            yield Query("SELECT 1")  # Or a connection would have no transaction to end.
            self._watch(link.orm_session, link.connection, release)
        else:
            yield from self._prepare_reader(link, database)
            yield from outbox.add(link.dialect, self._address, held)

    def collect(self, *, delete: bool = False) -> None:
        """Deliver what has been committed with no notice.

        Its rows stay unless `delete` is given, since the test may hold the database's only lock.
        """
        with self._lock:
            for entry in [*self._in_django]:
                connection, release = entry
                if all(block._from_testcase for block in connection.atomic_blocks):
                    self._in_django.remove(entry)
                    # Outside a TestCase, the commit itself releases it.
                    waiting = connection.run_on_commit if connection.atomic_blocks else ()
                    if any(callback is release for _, callback, _ in waiting):
                        release()
            for read in [*self._readers.values()]:
                read(partial(self._take_rows, delete))

    def close(self) -> None:
        """Leaves no row in the application's database, and no listener on its connections."""
        with suppress(Exception):
            self.collect(delete=True)
        self._is_closed = True
        for watcher in self._watchers.values():
            watcher.stop()

    def _release(self, held: list[Outgoing]) -> None:
        with self._lock:
            if held and not self._is_closed:
                self._deliver([*held])
                held.clear()

    def _watch(self, session: Any, connection: Any, release: Release) -> None:
        autocommits = connection.dialect.detect_autocommit_setting(connection.connection)
        driver = connection.connection.driver_connection
        if autocommits and not getattr(driver, "in_transaction", False):
            return release()
        if (watched := session or connection) not in self._watchers:
            self._watchers[watched] = (_SessionWatcher if session else _ConnectionWatcher)(watched)
        return self._watchers[watched].add(release)

    def _prepare_reader(self, link: Link, database: Database | None) -> Steps[None]:
        name = (yield Query(link.dialect.own_name)).rows[0][0]
        if link.dialect is SQLITE and not name:
            self._readers[link.connection] = partial(_between_transactions, link)
        elif name not in self._readers:
            reader = _reader_of(link, name) or database
            if reader is None:
                raise UsageError(
                    "A sandbox cannot see what this connection commits. "
                    "Give the pipeline a database= that connects to the same database."
                )
            if link.dialect is not SQLITE:
                yield reader.ensure_tables
            self._readers[name] = reader.aside
        for definition in tables.definitions(SQLITE) if link.dialect is SQLITE else ():  # noqa: UP028
            yield definition

    def _take_rows(self, delete: bool, link: Link) -> None:
        after = 0
        if link.execute(Query(link.dialect.has_table, ["duto_outbox"])).rows:
            while rows := outbox.oldest(link, self._address, after=after):
                for message in map(outbox.Row.message, rows):
                    if message.envelope.id not in self._taken:
                        self._taken.add(message.envelope.id)
                        self._deliver([message])
                after = rows[-1].id
                if delete:
                    outbox.remove(link, rows)


def _reader_of(link: Link, name: str) -> Database | None:
    if link.dialect is SQLITE:
        return DriverDatabase(partial(sqlite3.connect, name))
    if isinstance(link, PsycopgLink):
        import psycopg

        info = link.connection.info
        return DriverDatabase(partial(psycopg.connect, info.dsn, password=info.password))
    return None


def _between_transactions(link: Link, work: Callable[[Link], None]) -> None:
    """No other connection can see a database in memory."""
    with suppress(sqlite3.ProgrammingError):  # It is closed.
        if not link.connection.in_transaction:
            work(link)
            link.connection.commit()


class _Watcher:
    def __init__(self, watched: Any, **listeners: Callable[..., object]) -> None:
        from sqlalchemy import event

        self._watched, self._listeners = watched, listeners
        for name, listener in listeners.items():
            event.listen(watched, name, listener)

    def stop(self) -> None:
        from sqlalchemy import event

        for name, listener in self._listeners.items():
            event.remove(self._watched, name, listener)


class _SessionWatcher(_Watcher):
    def __init__(self, session: Any) -> None:
        super().__init__(session, after_commit=self._committed, after_transaction_end=self._ended)
        self._held: dict[object, list[Release]] = {}
        self._has_committed = False

    def add(self, release: Release) -> None:
        present = self._watched.get_nested_transaction() or self._watched.get_transaction()
        self._held.setdefault(present, []).append(release)

    def _committed(self, _: object) -> None:
        self._has_committed = True

    def _ended(self, _: object, transaction: Any) -> None:
        held = self._held.pop(transaction, [])
        has_committed, self._has_committed = self._has_committed, False
        if has_committed and transaction.parent is not None:
            self._held.setdefault(transaction.parent, []).extend(held)
        elif has_committed:
            for release in held:
                release()


class _ConnectionWatcher(_Watcher):
    def __init__(self, connection: Any) -> None:
        super().__init__(
            connection,
            commit=self._commit,
            rollback=lambda *_: self._levels.clear(),
            savepoint=lambda *_: self._levels.append([]),
            rollback_savepoint=lambda *_: self._pop(),
            release_savepoint=lambda *_: self._merge(),
        )
        self._levels: list[list[Release]] = []
        """By savepoint, the innermost last."""

    def add(self, *releases: Release) -> None:
        self._levels = self._levels or [[]]
        self._levels[-1] += releases

    def _pop(self) -> list[Release]:
        return self._levels.pop() if self._levels else []

    def _merge(self) -> None:
        self.add(*self._pop())

    def _commit(self, _: object) -> None:
        levels, self._levels = self._levels, []
        for level in levels:
            for release in level:
                release()
