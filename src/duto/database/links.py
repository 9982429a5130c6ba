"""One way to run a statement, on any driver's connection."""

import inspect
import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from operator import add
from typing import Any, TypeVar

from duto.database.sql import (
    MYSQL,
    SQLITE,
    Answer,
    Dialect,
    Query,
    dialect_named,
    driver_of,
    in_style,
)
from duto.errors import UsageError

T = TypeVar("T")

Steps = Generator[Query | Callable[[], Any], Any, T]
"""Work that is written once for sync and async callers. It yields queries and blocking calls."""


class Link:
    """A connection of any DB-API driver."""

    def __init__(self, connection: Any, dialect: Dialect, paramstyle: str | None = None) -> None:
        self.connection = connection
        self.dialect = dialect
        self.paramstyle = paramstyle or ("qmark" if dialect is SQLITE else "format")

    @property
    def session(self) -> object:
        """What stays the same for as long as the server's session does."""
        return self.connection

    def execute(self, query: Query) -> Answer:
        with closing(self._cursor()) as cursor:
            cursor.execute(*self._for_driver(query))
            rows = cursor.fetchall() if cursor.description else []
            return Answer(list(map(_as_tuple, rows)), cursor.rowcount)

    async def aexecute(self, query: Query) -> Answer:
        return self.execute(query)  # A sync connection may belong to this thread.

    def _cursor(self) -> Any:
        return self.connection.cursor()

    def _for_driver(self, query: Query) -> tuple[str, tuple[Any, ...]]:
        sql, values = query
        if self.dialect is MYSQL:  # aiomysql 0.3 cannot pass bytes since PyMySQL 1.2.
            first, *rest = sql.split("?")
            marks = ["UNHEX(?)" if isinstance(value, bytes) else "?" for value in values]
            sql = first + "".join(map(add, marks, rest))
            values = [value.hex() if isinstance(value, bytes) else value for value in values]
        return in_style(sql, self.paramstyle), tuple(values)


class SqliteLink(Link):
    def _cursor(self) -> Any:
        cursor = self.connection.cursor()
        cursor.row_factory = None
        return cursor


class PsycopgLink(Link):
    """It prepares no statement, since a pooler would lose it."""

    def execute(self, query: Query) -> Answer:
        with self._cursor() as cursor:
            cursor.execute(*self._for_driver(query), prepare=False)
            return Answer(cursor.fetchall() if cursor.description else [], cursor.rowcount)

    def _cursor(self) -> Any:
        """Of Duto's own making, whatever the connection's factories."""
        import psycopg

        is_async = isinstance(self.connection, psycopg.AsyncConnection)
        cursor: Any = psycopg.AsyncCursor if is_async else psycopg.Cursor
        return cursor(self.connection, row_factory=psycopg.rows.tuple_row)


class AsyncPsycopgLink(PsycopgLink):
    async def aexecute(self, query: Query) -> Answer:
        async with self._cursor() as cursor:
            await cursor.execute(*self._for_driver(query), prepare=False)
            return Answer(await cursor.fetchall() if cursor.description else [], cursor.rowcount)


class AsyncpgLink(Link):
    async def aexecute(self, query: Query) -> Answer:
        """It gives no count, so every statement whose count matters returns its rows."""
        rows = await self.connection.fetch(in_style(query.sql, "numeric_dollar"), *query.values)
        return Answer(list(map(tuple, rows)), len(rows))


def driver_link(connection: object) -> Link | None:
    if (driver := driver_of(connection)) is None or not hasattr(connection, "cursor"):
        return None
    is_async = inspect.iscoroutinefunction(getattr(connection, "commit", None))
    kinds = {
        "sqlite3": SqliteLink,
        "psycopg": AsyncPsycopgLink if is_async else PsycopgLink,
        "asyncpg": AsyncpgLink,
    }
    return kinds.get(driver, Link)(connection, dialect_named(driver))


def is_django(connection: object) -> bool:
    if "django.db" not in sys.modules:
        return False
    from duto.database.on_django import is_connection

    return is_connection(connection)


def link_to(connection: object) -> Link:
    """For what `connection=` was given in a call that is not async."""
    link = _any_link(connection)
    if link is None or isinstance(link, AsyncPsycopgLink | AsyncpgLink):
        raise UsageError(
            f"connection= is an async {type(connection).__name__}. "
            "Use `await pipe.asend(...)` or `await pipe.asubmit(...)` with it."
        )
    return link


async def alink_to(connection: object) -> Link:
    if link := _any_link(connection):
        return link
    from duto.database.on_sqlalchemy import async_link

    return await async_link(connection)


def _any_link(connection: object) -> Link | None:
    """`None` for SQLAlchemy's async ones, which must be awaited first."""
    if link := driver_link(connection):
        return link
    if is_django(connection):
        from duto.database.on_django import DjangoLink

        return DjangoLink(connection)
    if "sqlalchemy" in sys.modules:
        from duto.database import on_sqlalchemy

        if on_sqlalchemy.is_async(connection):
            return None
        if link := on_sqlalchemy.sync_link(connection):
            return link
    kind = type(connection)
    raise UsageError(
        "connection= takes a SQLAlchemy session or connection, Django's connection, or one of "
        f"psycopg, asyncpg, sqlite3 or PyMySQL, not a {kind.__module__}.{kind.__qualname__}. "
        "It also needs a pipe on PostgreSQL, or Pipeline(database=...)."
    )


def perform(steps: Steps[T], link: Link) -> T:
    resume: Callable[[Any], Any] = steps.send
    given: Any = None
    while True:
        try:
            step = resume(given)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, given = steps.send, link.execute(step) if isinstance(step, Query) else step()
        except Exception as error:
            resume, given = steps.throw, error


async def aperform(steps: Steps[T], link: Link) -> T:
    """The caller's own task runs each query, so none can outlive its cancellation."""
    import asyncio

    resume: Callable[[Any], Any] = steps.send
    given: Any = None
    while True:
        try:
            step = resume(given)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            doing = link.aexecute(step) if isinstance(step, Query) else asyncio.to_thread(step)
            resume, given = steps.send, await doing
        except Exception as error:
            resume, given = steps.throw, error


def _as_tuple(row: Any) -> tuple[Any, ...]:
    return tuple(row.values() if isinstance(row, Mapping) else row)
