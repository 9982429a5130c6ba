"""Django's connections."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, TypeVar

from duto.database.base import Database, Transaction
from duto.database.links import Link, driver_link
from duto.database.sql import Answer, Query, dialect_named
from duto.errors import UsageError
from duto.model.text import listed

try:
    import django
    from asgiref.sync import sync_to_async
    from django.apps import apps
    from django.conf import settings
    from django.db import connections, transaction
    from django.db.backends.base.base import BaseDatabaseWrapper
    from django.utils.connection import ConnectionProxy
except ImportError as error:
    raise UsageError(
        f'database="django" needs Duto\'s django extra ({error}). '
        'In your clone of Duto, run: pip install ".[django]"'
    ) from error

T = TypeVar("T")


def set_up() -> None:
    if not apps.ready:
        if not (settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
            raise UsageError(
                "This pipeline needs Django's settings. Run it with `manage.py duto run APP`, "
                "or set DJANGO_SETTINGS_MODULE."
            )
        django.setup()


def is_connection(connection: object) -> bool:
    return isinstance(connection, BaseDatabaseWrapper | ConnectionProxy)


async def on_orm_thread(connection: Any, work: Callable[[Any], T]) -> T:
    """Async code has no transaction of its own, but may be inside that of the ORM's thread."""
    return await sync_to_async(lambda: work(connections[connection.alias]))()


class DjangoLink(Link):
    def __init__(self, connection: Any) -> None:
        if isinstance(connection, ConnectionProxy):
            connection = connections[connection.alias]
        super().__init__(connection, dialect_named(connection.vendor), "format")

    @property
    def session(self) -> object:
        self.connection.ensure_connection()
        return self.connection.connection

    def execute(self, query: Query) -> Answer:
        # As the ORM does, so that an error which is caught cannot lead to half a commit.
        with transaction.mark_for_rollback_on_error(self.connection.alias):
            return super().execute(query)


class DjangoDatabase(Database):
    def __init__(self, alias: str) -> None:
        super().__init__()
        self._alias = alias
        self.django_name = f"django:{alias}"

    def __reduce__(self) -> tuple[Any, ...]:
        return DjangoDatabase, (self._alias,)

    def refusal(self, *, is_async: bool, concurrency: int) -> str | None:
        return None  # Each async call has a thread for the ORM.

    def begin(self, *, is_async: bool) -> Transaction:
        return _Transaction(connections[self._checked_alias()])

    def open_own(self, closing: ExitStack) -> Link:
        wrapper = connections.create_connection(self._checked_alias())
        dialect = dialect_named(wrapper.vendor)
        closing.callback(wrapper.close)
        wrapper.ensure_connection()
        return Link(wrapper, dialect, "format")

    async def step(self, work: Callable[[], T]) -> T:
        return await sync_to_async(work)()

    def _checked_alias(self) -> str:
        set_up()
        if self._alias not in connections:
            raise UsageError(
                f"database= names the alias {self._alias!r}, which is not in Django's DATABASES "
                f"(it has: {listed(connections)})."
            )
        return self._alias


class _Transaction(Transaction):
    def __init__(self, connection: Any) -> None:
        super().__init__()
        self.db = connection
        self.commits_plainly = not connection.in_atomic_block
        dialect = dialect_named(connection.vendor)
        self._atomic: Any = transaction.atomic(connection.alias)
        try:
            self._atomic.__enter__()
        except Exception:
            self._drop_if_broken()
            raise
        # The driver's own, which is faster and leaves nothing in the log of queries.
        self.link = driver_link(connection.connection) or Link(connection, dialect, "format")
        self.guard(connection, "commit")

    def reraise(self, error: Exception) -> NoReturn:
        with self.db.wrap_database_errors:
            raise error
        raise error

    @property
    def is_abandoned(self) -> bool:
        return bool(self.db.needs_rollback or self.db.closed_in_transaction)

    def commit(self) -> None:
        atomic, self._atomic = self._atomic, None
        atomic.__exit__(None, None, None)

    def rollback(self) -> None:
        self.unguard()
        if (atomic := self._atomic) is not None:
            self._atomic = None
            with suppress(Exception):
                atomic.__exit__(Exception, None, None)

    def _drop_if_broken(self) -> None:
        if not self.db.in_atomic_block:
            with suppress(Exception):
                self.db.close()
