"""The application's own database. Nothing here is imported until a pipeline uses one."""

import sys

from duto.database.base import Database
from duto.errors import UsageError


def database_of(source: object) -> Database:
    """For what `Pipeline(database=)` was given. It opens no connection."""
    if isinstance(source, str):
        kind, has_alias, alias = source.partition(":")
        if kind == "django" and (alias or not has_alias):
            from duto.database.on_django import DjangoDatabase

            return DjangoDatabase(alias or "default")
    elif "sqlalchemy" in sys.modules and _is_engine(source):
        from duto.database.on_sqlalchemy import AlchemyDatabase

        return AlchemyDatabase(source)
    elif callable(source) and not (hasattr(source, "commit") or hasattr(source, "begin")):
        from duto.database.on_dbapi import DriverDatabase

        return DriverDatabase(source)
    # Never the value itself, which may be a URL with a password.
    raise UsageError(
        'database= takes a SQLAlchemy engine, "django", "django:ALIAS", or a function that opens '
        f"a connection, such as `lambda: psycopg.connect(URL)`. It was given a "
        f"{type(source).__name__}."
    )


def _is_engine(source: object) -> bool:
    from sqlalchemy import Engine

    is_connection = hasattr(source, "commit")
    return isinstance(getattr(source, "sync_engine", source), Engine) and not is_connection
