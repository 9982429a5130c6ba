"""Receipts: rows that commit with a call's writes, and hold what the call gave.

A receipt is inserted before the call, so a rival for the same message waits for it. It gets its
outcome just before the commit. One that has none was thus committed by the filter itself.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from duto.database.base import Transaction
from duto.database.links import Link
from duto.database.sql import (
    MYSQL,
    PAGE,
    POSTGRESQL,
    Answer,
    Dialect,
    Query,
    delete_by_id,
    digest,
    marks,
    pages,
    sqlstate,
)
from duto.model.envelope import Envelope, fingerprint

INLINE_BYTES = 32 * 1024
_COLUMNS = "duto_receipts (id, owner, seen_at, outcome)"
_IDLE, _FATAL_ERROR = 0, 7
"""libpq's PQTRANS_IDLE and PGRES_FATAL_ERROR."""
_DEFAULTS = (None, None, None)
_DIVISION_BY_ZERO, _IN_FAILED_TRANSACTION = "22012", "25P02"


class Ended(Exception):
    """The transaction that began before the call is no longer the present one."""


class Aborted(Exception):
    """A statement of the call failed, after which the database commits nothing."""


def id_of(pipe: str, envelope: Envelope, is_store: bool) -> bytes:
    """On a plain queue, another program may have used one id for several bodies."""
    return digest(pipe, envelope.id, "" if is_store else fingerprint(envelope))


def owner_of(pipeline: str, pipe: str) -> bytes:
    """Whose looks through the pipe may delete a receipt."""
    return digest(pipeline, pipe)


class Receipts:
    """Those of one transaction."""

    def __init__(self, transaction: Transaction, owner: bytes, has_functions: bool) -> None:
        self._transaction = transaction
        self._link = transaction.link
        self._has_functions = has_functions
        self._owner = owner
        self._number: int | None = None
        """PostgreSQL's id of the transaction. Elsewhere a savepoint shows that it lasted."""

    def take(self, ids: Sequence[bytes]) -> bool:
        """False if one exists already. The transaction is then to be rolled back."""
        if self._has_functions and len(ids) == 1:
            take = Query("SELECT duto_take_1(?, ?)", (ids[0], self._owner))
            [(number,)] = self._execute(take).rows
            self._number = number and int(number)
            return number is not None
        for page in pages(sorted(ids)):  # In one order everywhere, or rivals could deadlock.
            values = [value for id in page for value in (id, self._owner)]
            answer = self._execute(Query(_insert(self._link.dialect, len(page)), values))
            if answer.changed < len(page):
                return False
            if self._link.dialect is POSTGRESQL:
                self._number = int(answer.rows[0][0])
        if self._number is None:
            self._link.execute(Query("SAVEPOINT duto_call"))
        return True

    def complete(self, outcomes: Mapping[bytes, bytes]) -> None:
        """May commit too. Raises `Ended` or `Aborted`."""
        check = ""
        try:
            if self._has_functions and len(outcomes) == 1:
                complete = f"SELECT duto_complete_1(?, ?, {self._number})"
                self._execute(Query(complete, *outcomes.items()), may_commit=True)
                return
            if self._number is None:
                self._link.execute(Query("RELEASE SAVEPOINT duto_call"))
            else:  # An error, and not an answer, so that a COMMIT behind it is not run.
                check = f" RETURNING 1 / (txid_current() = {self._number})::int"
            queries = self._updates(outcomes)
            for query in queries:
                checked = query._replace(sql=query.sql + check)
                self._execute(checked, may_commit=query is queries[-1])
        except Exception as error:
            if sqlstate(error) == _IN_FAILED_TRANSACTION:
                raise Aborted from error
            if sqlstate(error) == _DIVISION_BY_ZERO or "duto_call" in str(error.args[:2]):
                raise Ended from error
            self._transaction.reraise(error)

    def _updates(self, outcomes: Mapping[bytes, bytes]) -> list[Query]:
        """Upserts, so that the check has a row to fail on even if the receipt was rolled back."""
        queries, values, size = [], [], 0
        for position, (id, outcome) in enumerate(outcomes.items(), 1):
            values += [id, self._owner, outcome]
            size += len(outcome)
            if size > PAGE * 1024 or len(values) == 3 * PAGE or position == len(outcomes):
                queries.append(Query(_upsert(self._link.dialect, len(values) // 3), values))
                values, size = [], 0
        return queries

    def _execute(self, query: Query, *, may_commit: bool = False) -> Answer:
        session = self._link.session
        if _is_sync_psycopg(type(session)):
            then_commit = may_commit and self._transaction.commits_plainly
            if answer := _in_one_trip(session, query, then_commit):
                return answer
        return self._link.execute(query)


_is_sync_psycopg: Callable[[type], bool] = lru_cache(16)(
    lambda kind: "psycopg" in sys.modules and issubclass(kind, sys.modules["psycopg"].Connection)
)


@lru_cache(64)
def _insert(dialect: Dialect, quantity: int) -> str:
    rows = marks(quantity, f"(?, ?, {dialect.now}, NULL)")
    return dialect.insert_new.format(f"{_COLUMNS} VALUES {rows}")


@lru_cache(64)
def _upsert(dialect: Dialect, quantity: int) -> str:
    change = "ON CONFLICT (id) DO UPDATE SET outcome = excluded.outcome"
    if dialect is MYSQL:
        change = "ON DUPLICATE KEY UPDATE outcome = VALUES(outcome)"
    return f"INSERT INTO {_COLUMNS} VALUES {marks(quantity, '(?, ?, 0, ?)')} {change}"


def _in_one_trip(connection: Any, query: Query, then_commit: bool) -> Answer | None:
    """Send a statement together with the BEGIN before it, or the COMMIT after it.

    A receipt then costs no round trip. Only a query with no parameters can hold two statements,
    so the values, which are all bytes, are written in hexadecimal.
    """
    wire = connection.pgconn
    must_begin = wire.transaction_status == _IDLE
    if sum(map(len, query.values)) > INLINE_BYTES or (
        must_begin
        and (connection.isolation_level, connection.read_only, connection.deferrable) != _DEFAULTS
    ):
        return None
    sql = query.sql.replace("?", r"E'\\x%s'") % tuple(map(bytes.hex, query.values))
    result = wire.exec_(f"{'BEGIN;' * must_begin}{sql}{';COMMIT' * then_commit}".encode())
    if result.status == _FATAL_ERROR:
        import psycopg

        if wire.status == psycopg.pq.ConnStatus.BAD:
            raise psycopg.OperationalError(result.get_error_message())
        raise psycopg.errors.error_from_result(result, connection.info.encoding)
    return Answer([(result.get_value(0, 0),)] if result.ntuples else [], result.ntuples)


def read(link: Link, ids: Sequence[bytes]) -> dict[bytes, bytes | None]:
    found = {}
    for page in pages(ids):
        select = f"SELECT id, outcome FROM duto_receipts WHERE id IN ({marks(len(page))})"
        for id, outcome in link.execute(Query(select, page)).rows:
            found[bytes(id)] = None if outcome is None else bytes(outcome)
    return found


def drop_unfinished(link: Link, ids: Sequence[bytes]) -> None:
    for page in pages(ids):
        delete = f"DELETE FROM duto_receipts WHERE outcome IS NULL AND id IN ({marks(len(page))})"
        link.execute(Query(delete, page))


def renew(link: Link, ids: Sequence[bytes]) -> None:
    """Reads first, so that it never waits for a call under way."""
    for page in pages(list(read(link, ids))):
        update = f"UPDATE duto_receipts SET seen_at = {link.dialect.now}"
        link.execute(Query(f"{update} WHERE id IN ({marks(len(page))})", page))


def drop_older(link: Link, owner: bytes, before: float, after: bytes) -> bytes | None:
    """A page of those whose id is above `after`. Gives the last one's id, if there was any."""
    select = "SELECT id FROM duto_receipts WHERE id > ? AND owner = ? AND seen_at < ? ORDER BY id"
    rows = link.execute(Query(f"{select} LIMIT {PAGE}", [after, owner, before])).rows
    if not (ids := [bytes(id) for (id,) in rows]):
        return None
    link.execute(delete_by_id(link.dialect, "duto_receipts", ids))
    return ids[-1]
