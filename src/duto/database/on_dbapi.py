"""A database that a function connects to, with a plain driver."""

import inspect
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from duto.database.base import Database, Transaction
from duto.database.links import AsyncpgLink, AsyncPsycopgLink, Link, driver_link
from duto.database.sql import SQLITE, Query
from duto.errors import UsageError


class DriverDatabase(Database):
    def __init__(self, connect: Callable[[], Any]) -> None:
        super().__init__()
        if inspect.iscoroutinefunction(connect):
            raise _not_dbapi("is async")
        self._connect = connect
        self._idle = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return DriverDatabase, (self._connect,)

    def begin(self, *, is_async: bool) -> Transaction:
        link = vars(self._idle).pop("link", None) or self._open()
        return _Transaction(link, lambda: setattr(self._idle, "link", link))

    def open_own(self, closing: ExitStack) -> Link:
        link = self._open()
        closing.callback(link.connection.close)
        return link

    def close(self) -> None:
        if link := vars(self._idle).pop("link", None):
            with suppress(Exception):
                link.connection.close()
        super().close()

    def _open(self) -> Link:
        connection = self._connect()
        link = driver_link(connection)
        if link is None or isinstance(link, AsyncPsycopgLink | AsyncpgLink):
            if inspect.iscoroutine(connection):
                connection.close()
            raise _not_dbapi(f"gave a {type(connection).__name__}")
        return link


def _not_dbapi(fault: str) -> UsageError:
    return UsageError(
        f"The function in database= {fault}. It must return a new connection of psycopg, sqlite3 "
        "or PyMySQL. For an async driver, give database= an async SQLAlchemy engine."
    )


def _autocommits(link: Link) -> bool:
    connection = link.connection
    if link.dialect is SQLITE:
        return not connection.in_transaction
    if hasattr(connection, "get_autocommit"):
        return bool(connection.get_autocommit())
    return bool(connection.autocommit)


class _Transaction(Transaction):
    commits_plainly = True

    def __init__(self, link: Link, give_back: Callable[[], None]) -> None:
        super().__init__()
        self.link, self.db = link, link.connection
        self._give_back: Callable[[], None] | None = give_back
        try:
            self._is_explicit = _autocommits(link)
            if self._is_explicit:
                link.execute(Query("BEGIN"))
        except BaseException:
            self._discard()
            raise
        if isinstance(self.db, sqlite3.Connection):
            # Its methods cannot be replaced, and `with db:` commits without them.
            self.db.set_authorizer(self._authorize)
        elif hasattr(self.db, "__dict__"):
            self.guard(self.db, "commit")

    def unguard(self) -> None:
        super().unguard()
        if isinstance(self.db, sqlite3.Connection):
            self.db.set_authorizer(None)

    def _authorize(self, action: int, operation: str | None, *_: object) -> int:
        if action == sqlite3.SQLITE_TRANSACTION and operation == "COMMIT":
            self.was_denied_commit = True
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    def commit(self) -> None:
        self._end("commit")

    def rollback(self) -> None:
        if self._give_back is None:
            return
        try:
            self.unguard()
            self._end("rollback")
        except Exception:
            self._discard()

    def _end(self, how: str) -> None:
        if self._give_back is not None:
            getattr(self.db, how)()
            if self._is_explicit and self._is_still_open():
                self.link.execute(Query(how))
            give_back, self._give_back = self._give_back, None
            give_back()

    def _is_still_open(self) -> bool:
        """In autocommit mode, the methods of sqlite3 and psycopg2 do nothing."""
        if self.link.dialect is SQLITE:
            return bool(self.db.in_transaction)
        return bool(getattr(getattr(self.db, "info", None), "transaction_status", 0))

    def _discard(self) -> None:
        self._give_back = None
        with suppress(Exception):
            self.db.close()
