"""Setting up and upgrading a store's schema."""

from importlib.resources import files
from typing import Any

import psycopg
from psycopg import errors, sql

from duto.brokers.interface import DEDUPE_SECONDS, RATE_BURST_SECONDS, RECEIPT_SECONDS
from duto.brokers.stores.postgres.address import Address
from duto.brokers.stores.postgres.requests import MAX_COMMIT_BYTES
from duto.errors import UsageError
from duto.model.records import CLAIM_BYTES

OLDEST_SERVER = 14
RESEND_SECONDS = 15 * 60

# Routines and constants are installed with a migration, so changing one takes a new format too.
FORMAT = 1
_ROUTINES = (
    "basics",
    "locks",
    "turns",
    "seen",
    "groups",
    "sending",
    "arrivals",
    "reading",
    "removing",
    "claims",
    "leases",
    "bookkeeping",
    "rounds",
)
_CONSTANTS = {
    "claim_bytes": CLAIM_BYTES,
    "dedupe_seconds": DEDUPE_SECONDS,
    "group_bytes": MAX_COMMIT_BYTES,
    "rate_burst_seconds": RATE_BURST_SECONDS,
    "receipt_seconds": RECEIPT_SECONDS,
    "resend_seconds": RESEND_SECONDS,
}
_LOST_THE_RACE = (
    errors.UniqueViolation,
    errors.DuplicateSchema,
    errors.DuplicateTable,
    errors.DuplicateObject,
)


def prepare(connection: psycopg.Connection[Any], address: Address, *, create: bool) -> None:
    """Bring the schema to this release's format, or say why not."""
    _check_server(connection, address)
    found = _stored_format(connection, address)
    if not found and not create:
        raise UsageError(
            f"There is no Duto store in the schema {address.namespace!r} at {address.shown}. "
            "Check --url or DUTO_URL; `duto send` and `duto run` create one."
        )
    while found != FORMAT:
        try:
            # One message and one transaction, so that a client that freezes holds no lock.
            connection.execute(_upgrade(address.namespace, found))
            return
        except _LOST_THE_RACE:
            before, found = found, _stored_format(connection, address)
            if found == before:
                raise


def _check_server(connection: psycopg.Connection[Any], address: Address) -> None:
    if (major := connection.info.server_version // 10000) < OLDEST_SERVER:
        raise UsageError(
            f"{address.shown} runs PostgreSQL {major}. Duto needs {OLDEST_SERVER} or later."
        )
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise UsageError(
            f"The database at {address.shown} is in {encoding}, which cannot hold every key or "
            "error text. Use one created with ENCODING 'UTF8'."
        )


def _stored_format(connection: psycopg.Connection[Any], address: Address) -> int | None:
    """0 for an empty schema, and None for a missing one."""
    found = connection.execute(
        "SELECT ARRAY(SELECT relname::text FROM pg_class WHERE relnamespace = n.oid) "
        "FROM pg_namespace AS n WHERE nspname = %s",
        (address.namespace,),
    ).fetchone()
    if found is None:
        return None
    if not found[0]:
        return 0
    if "duto_format" not in found[0]:
        raise UsageError(
            f"The schema {address.namespace!r} at {address.shown} has tables that are not Duto's, "
            "so it was left as it is. Give Duto its own with ?namespace= in the URL."
        )
    table = sql.Identifier(address.namespace, "duto_format")
    [(version,)] = connection.execute(sql.SQL("SELECT max(version) FROM {}").format(table))
    if version > FORMAT:
        raise UsageError(
            f"The store at {address.shown} was written by a newer Duto (format {version}; this "
            f"one reads up to {FORMAT}). Upgrade Duto to open it."
        )
    return int(version)


def _upgrade(namespace: str, found: int | None) -> sql.Composed:
    """Its first write collides with that of anyone who races to do the same."""
    schema = sql.Identifier(namespace)
    steps: list[sql.Composable] = [sql.SQL("SET LOCAL synchronous_commit = on")]
    if found is None:
        steps.append(sql.SQL("CREATE SCHEMA {}").format(schema))
    steps.append(sql.SQL("SET LOCAL search_path = {}, pg_temp").format(schema))
    if not found:
        steps.append(sql.SQL("CREATE TABLE duto_format (version integer PRIMARY KEY)"))
    for version in range((found or 0) + 1, FORMAT + 1):
        steps.append(sql.SQL("INSERT INTO duto_format VALUES ({})").format(version))
        steps.append(_script(f"format_{version}"))
    constant = sql.SQL(
        "CREATE OR REPLACE FUNCTION {}() RETURNS float8 LANGUAGE sql IMMUTABLE RETURN {}"
    )
    steps += [constant.format(sql.Identifier(name), value) for name, value in _CONSTANTS.items()]
    steps += [_script(name) for name in _ROUTINES]
    steps.append(_script("entry").format(schema=schema))
    return sql.SQL(";\n").join(steps)


def _script(name: str) -> sql.SQL:
    return sql.SQL(
        (files("duto.brokers.stores.postgres") / "sql" / f"{name}.sql").read_text("utf-8")
    )
