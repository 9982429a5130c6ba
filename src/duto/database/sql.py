"""Statements, what differs between kinds of database, and telling drivers' errors apart."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import count
from typing import Any, NamedTuple, TypeVar

from duto.errors import UsageError

T = TypeVar("T")

PAGE = 500
"""The most rows that one statement names."""


class Query(NamedTuple):
    sql: str
    """With `?` for each value, and no other question mark or percent sign."""
    values: Sequence[Any] = ()


class Answer(NamedTuple):
    rows: list[tuple[Any, ...]]
    changed: int


class Dialect(NamedTuple):
    title: str
    now: str
    """Seconds since 1970, on the database's clock."""
    own_name: str
    """A query for what tells this database from the others of its server."""
    has_table: str
    insert_new: str
    """A template for an insert that skips rows whose key is taken."""


POSTGRESQL = Dialect(
    "PostgreSQL",
    "date_part('epoch', clock_timestamp())",
    "SELECT current_database()",
    "SELECT 1 WHERE to_regclass(?) IS NOT NULL",
    "INSERT INTO {} ON CONFLICT DO NOTHING RETURNING txid_current()",
)
SQLITE = Dialect(
    "SQLite",
    "((julianday('now') - 2440587.5) * 86400)",
    "SELECT file FROM pragma_database_list WHERE name = 'main'",
    "SELECT 1 FROM sqlite_master WHERE name = ?",
    "INSERT OR IGNORE INTO {}",
)
MYSQL = Dialect(
    "MySQL",
    "UNIX_TIMESTAMP(NOW(6))",
    "SELECT DATABASE()",
    "SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = ?",
    "INSERT IGNORE INTO {}",
)
_DIALECTS = {
    **dict.fromkeys(("postgresql", "psycopg", "psycopg2", "asyncpg"), POSTGRESQL),
    **dict.fromkeys(("sqlite", "sqlite3"), SQLITE),
    **dict.fromkeys(("mysql", "mariadb", "pymysql", "MySQLdb"), MYSQL),
}


def dialect_named(name: str) -> Dialect:
    """By the name that SQLAlchemy or Django has for it."""
    if name not in _DIALECTS:
        raise UsageError(
            f"Duto cannot keep its tables in a database of the kind {name!r}. "
            "Use PostgreSQL, SQLite, MySQL or MariaDB."
        )
    return _DIALECTS[name]


def driver_of(connection: object) -> str | None:
    """The package that a connection comes from, if it is one of those known."""
    packages = (cls.__module__.partition(".")[0] for cls in type(connection).__mro__)
    return next((package for package in packages if package in _DIALECTS), None)


@lru_cache(256)
def in_style(sql: str, paramstyle: str) -> str:
    if paramstyle == "qmark":
        return sql
    if paramstyle == "numeric_dollar":
        numbers = count(1)
        return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    return sql.replace("?", "%s")


def marks(quantity: int, each: str = "?") -> str:
    return ", ".join([each] * quantity)


def pages(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + PAGE] for start in range(0, len(items), PAGE))


def delete_by_id(dialect: Dialect, table: str, ids: Sequence[object]) -> Query:
    if dialect is not MYSQL:
        return Query(f"DELETE FROM {table} WHERE id IN ({marks(len(ids))})", ids)
    # Given a list, MySQL may scan the table, and so wait for the rows of open transactions.
    given = " UNION ALL ".join(["SELECT ? AS id"] * len(ids))
    join = f"STRAIGHT_JOIN {table} AS t FORCE INDEX (PRIMARY) ON t.id = given.id"
    return Query(f"DELETE t FROM ({given}) AS given {join}", ids)


def digest(*texts: str) -> bytes:
    """A key of one size for any text, which no collation can confuse with another."""
    return blake2b("\0".join(texts).encode(errors="backslashreplace"), digest_size=16).digest()


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """SQLAlchemy and Django wrap a driver's errors in their own."""
    while error is not None:
        yield error
        error = error.__cause__


def sqlstate(error: BaseException) -> str:
    codes = (getattr(e, "sqlstate", None) or getattr(e, "pgcode", None) for e in causes(error))
    return next(filter(None, codes), "")


def is_outage(error: BaseException) -> bool:
    """Whether the database is out of reach, locked or out of connections."""
    names = {cls.__name__ for each in causes(error) for cls in type(each).__mro__}
    passing = {"OperationalError", "InterfaceError", "OSError", "TimeoutError"}
    return bool(names & passing) or sqlstate(error).startswith(("08", "40", "53", "55", "57"))


def summary(error: BaseException) -> str:
    """The driver's own words. A wrapper's would repeat the statement's values."""
    inner = getattr(error, "orig", None) or error
    return " ".join(str(inner).partition("\n")[0].split()).rstrip(".") or type(inner).__name__
