"""SQLAlchemy's engines, sessions and connections, sync and async."""

import copy
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, scoped_session

from duto.database.base import Database, Transaction, refuse_commit
from duto.database.links import Link
from duto.database.sql import SQLITE, Answer, Query, dialect_named
from duto.errors import UsageError

T = TypeVar("T")


class AlchemyLink(Link):
    def __init__(self, connection: Connection, orm_session: Session | None = None) -> None:
        dialect = connection.dialect
        super().__init__(connection, dialect_named(dialect.name), dialect.paramstyle)
        self.orm_session = orm_session

    @property
    def session(self) -> object:
        return self.connection.connection.driver_connection

    def execute(self, query: Query) -> Answer:
        result = self.connection.exec_driver_sql(*self._for_driver(query))
        count = result.rowcount
        rows = list(map(tuple, result)) if result.returns_rows else []
        return Answer(rows, len(rows) or count)


class _AsyncLink(AlchemyLink):
    async def aexecute(self, query: Query) -> Answer:
        return await _in_greenlet(lambda: self.execute(query))


async def _in_greenlet(work: Callable[[], T]) -> T:
    """There, SQLAlchemy's sync interface awaits an async driver."""
    from sqlalchemy.util import greenlet_spawn

    return await greenlet_spawn(work)


def is_async(connection: object) -> bool:
    module = sys.modules.get("sqlalchemy.ext.asyncio")
    return module is not None and isinstance(
        connection, module.AsyncSession | module.AsyncConnection | module.async_scoped_session
    )


def sync_link(connection: object) -> Link | None:
    if isinstance(connection, scoped_session):
        connection = connection()
    if isinstance(connection, Session):
        return AlchemyLink(connection.connection(), connection)
    return AlchemyLink(connection) if isinstance(connection, Connection) else None


async def async_link(connection: Any) -> Link:
    if callable(connection):  # A scoped session.
        connection = connection()
    if session := getattr(connection, "sync_session", None):
        return _AsyncLink((await connection.connection()).sync_connection, session)
    if connection.sync_connection is None:
        await connection.start()
    return _AsyncLink(connection.sync_connection)


class AlchemyDatabase(Database):
    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._given = engine
        self._engine: Engine = getattr(engine, "sync_engine", engine)
        self._dialect = dialect_named(self._engine.dialect.name)
        self.is_async = self._engine is not engine

    def __reduce__(self) -> NoReturn:
        raise UsageError("an engine cannot travel, as a function in database= can")

    def begin(self, *, is_async: bool) -> Transaction:
        if is_async and self.is_async:
            from sqlalchemy.ext.asyncio import AsyncSession

            db = AsyncSession(self._given)
            return _Transaction(db, db.sync_session)
        session = Session(self._engine)
        return _Transaction(session, session)

    def open_own(self, closing: ExitStack) -> Link:
        pool = self._engine.pool.recreate()
        closing.callback(pool.dispose)
        connection = pool.connect()
        closing.callback(connection.close)
        return Link(connection, self._dialect, self._engine.dialect.paramstyle)

    def for_own_loop(self) -> Database:
        """A pooled connection of a network driver works only in the loop that opened it."""
        if not self.is_async or self._dialect is SQLITE or "pool" not in vars(self._engine):
            return self
        engine = copy.copy(self._engine)  # With the application's listeners and options.
        engine.pool = engine.pool.recreate()
        return AlchemyDatabase(type(self._given)(engine))

    async def dispose(self) -> None:
        await self.step(self._engine.dispose)

    async def step(self, work: Callable[[], T]) -> T:
        return await _in_greenlet(work) if self.is_async else work()


class _Transaction(Transaction):
    def __init__(self, db: Any, session: Session) -> None:
        super().__init__()
        self.db, self._session = db, session
        try:
            self._connection = connection = session.connection()
            self.link = AlchemyLink(connection)
            self._require_transactions(connection)
        except BaseException:
            self.rollback()
            raise
        begin = session.begin

        def begin_only_nested(nested: bool = False) -> Any:
            return begin(nested=True) if nested else refuse_commit()

        self.guard(session, "begin", begin_only_nested)
        self.guard(session, "commit")
        self.guard(connection, "commit")

    def _require_transactions(self, connection: Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if self.link.dialect is SQLITE:
            if not driver.in_transaction:  # sqlite3 would not begin one for a savepoint.
                connection.exec_driver_sql("BEGIN")
        elif connection.dialect.detect_autocommit_setting(connection.connection):
            raise UsageError(
                "transaction=True needs transactions, but the engine in database= has the "
                "isolation level AUTOCOMMIT. Give it an engine without that."
            )

    def flush(self) -> None:
        session = self._session
        if not self.is_abandoned:
            session.flush()
            listeners = session.dispatch.before_commit, self._connection.dispatch.commit
            has_more = session.new or session.dirty or session.deleted
            self.commits_plainly = not (
                has_more or session.in_nested_transaction() or any(listeners)
            )
        super().flush()

    def reraise(self, error: Exception) -> NoReturn:
        if isinstance(error, base := self._connection.dialect.loaded_dbapi.Error):
            raise DBAPIError.instance(None, None, error, base) from error
        raise error

    @property
    def is_abandoned(self) -> bool:
        return self._connection.closed or not self._session.is_active

    def commit(self) -> None:
        self._session.commit()
        self._session.close()

    def rollback(self) -> None:
        self.unguard()
        try:
            self._session.close()
        except Exception:
            with suppress(Exception):
                self._session.invalidate()
