"""Setting up a store's schema, installing routines in it, and upgrading it."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from importlib.resources import files
from typing import Any

import psycopg
from psycopg import errors, sql

from duto.brokers import interface
from duto.brokers.interface import FORMAT, OLDEST_WRITER, refuse_if_newer
from duto.brokers.stores.postgres.address import Address
from duto.brokers.stores.postgres.requests import MAX_COMMIT_BYTES
from duto.errors import BrokerUnavailable, UsageError
from duto.model import jobs
from duto.model.bundle import MAX_MESSAGES
from duto.model.records import CLAIM_BYTES, SUSPECT_LIMITS

Connection = psycopg.Connection[Any]

OLDEST_SERVER = 14
_FOLDER = files("duto.brokers.stores.postgres")
_CONSTANTS = {
    "bundle_messages": MAX_MESSAGES,
    "claim_bytes": CLAIM_BYTES,
    "dedupe_seconds": interface.DEDUPE_SECONDS,
    "group_bytes": MAX_COMMIT_BYTES,
    "expired_jobs": interface.EXPIRED_JOBS_A_CALL,
    "job_news": jobs.NEWS,
    "job_suffix": jobs.GROUP_SUFFIX,
    "lanes_a_claim": interface.LANES_A_CLAIM,
    "longest_debounce": interface.LONGEST_DEBOUNCE,
    "own_format": FORMAT,
    "rate_burst_seconds": interface.RATE_BURST_SECONDS,
    "receipt_seconds": interface.RECEIPT_SECONDS,
    "resend_seconds": interface.RESEND_SECONDS,
    "suspect_limits": list(SUSPECT_LIMITS),
}
_LOST_THE_RACE = (
    errors.UniqueViolation,
    errors.DuplicateSchema,
    errors.DuplicateTable,
    errors.DuplicateObject,
    errors.DuplicateFunction,
)
_PREAMBLE = """
SET LOCAL transaction_isolation = 'read committed';
SET LOCAL synchronous_commit = on;
SET LOCAL search_path = {schema}, pg_temp;
SELECT set_config(name, '0', true) FROM pg_settings
WHERE name IN ('statement_timeout', 'transaction_timeout')
"""


def routine_source() -> str:
    scripts = sorted((_FOLDER / "routines").iterdir(), key=lambda script: script.name)
    source = "\n".join(script.read_text("utf-8") for script in scripts)
    return re.sub(r"{(?!schema)(\w+)}", lambda name: str(_CONSTANTS[name[1]]), source)


@cache
def routines() -> tuple[str, str]:
    """The suffix that this version's routines have, and the script that installs them."""
    source = routine_source()
    suffix = "_" + blake2b(source.encode(), digest_size=6).hexdigest()
    names = "|".join(re.findall(r"CREATE (?:FUNCTION|PROCEDURE) (\w+)", source))
    return suffix, re.sub(rf"\b({names})\(", rf"\1{suffix}(", source)


class Schema:
    def __init__(self, address: Address, *, create: bool) -> None:
        self._address = address
        self._create = create
        self.format = FORMAT
        """As it was last read."""

    def qualify(self, statement: str) -> str:
        """Fill in `{schema}`, and `{version}` after the name of a routine."""
        name = sql.Identifier(self._address.namespace).as_string()
        version = routines()[0] if self.format > 1 else ""
        return statement.replace("{schema}", name).replace("{version}", version)

    def open(self, connection: Connection) -> None:
        """Find the store or set it up, or say why not. Leaves its format as it is."""
        namespace, shown = self._address.namespace, self._address.shown
        _check_server(connection, shown)
        found = connection.execute(
            "SELECT ARRAY(SELECT relname::text FROM pg_class WHERE relnamespace = n.oid) "
            "FROM pg_namespace AS n WHERE nspname = %s",
            (namespace,),
        ).fetchone()
        if found is None or not found[0]:
            if not self._create:
                raise UsageError(
                    f"There is no Duto store in the schema {namespace!r} at {shown}. "
                    "Check --url or DUTO_URL; `duto send` and `duto run` create one."
                )
            steps = [] if found else ["CREATE SCHEMA {schema}"]
            steps.append("CREATE TABLE duto_format (version integer PRIMARY KEY)")
            self._apply(connection, *steps, *_migrations(after=0))
        elif "duto_format" not in found[0]:
            raise UsageError(
                f"The schema {namespace!r} at {shown} has tables that are not Duto's, "
                "so it was left as it is. Give Duto its own with ?namespace= in the URL."
            )
        self.follow(connection)

    def follow(self, connection: Connection) -> None:
        """Read the format, and see that there are routines for it. Format 1 has its own."""
        suffix, script = routines()
        [(self.format, oldest_writer, has_routines)] = connection.execute(
            self.qualify(
                "SELECT version, (to_jsonb(f) ->> 'oldest_writer')::integer, "
                f"to_regproc('{{schema}}.call{suffix}') IS NOT NULL "
                "FROM {schema}.duto_format AS f ORDER BY version DESC LIMIT 1"
            )
        )
        store = f"The store at {self._address.shown}"
        refuse_if_newer(store, self.format, oldest_writer or self.format)
        if self.format > 1 and not has_routines:
            self._apply(connection, script)

    def upgrade(self, connection: Connection, progress: Callable[[int, int], None]) -> bool:
        def report(notice: errors.Diagnostic) -> None:
            if counts := re.fullmatch(r"upgraded (\d+) of (\d+)", notice.message_primary or ""):
                progress(int(counts[1]), int(counts[2]))

        self.follow(connection)
        if self.format >= FORMAT:
            return True
        # Asked again under the lock. Asking here first spares a live runner the wait for that.
        live = "SELECT FROM {schema}.leases WHERE is_runner AND expires_at >= {schema}.clock()"
        if connection.execute(self.qualify(live)).rowcount:
            return False
        connection.add_notice_handler(report)
        try:
            lock = "SET LOCAL lock_timeout = '10s'; LOCK duto_format"
            self._apply(connection, lock, *_migrations(after=self.format))
        except errors.ObjectInUse:
            return False
        except errors.LockNotAvailable as error:
            raise BrokerUnavailable(
                f"The store at {self._address.shown} cannot be upgraded while a transaction that "
                "has used it is open, such as one that sent with connection=, or a backup."
            ) from error
        finally:
            connection.remove_notice_handler(report)
        self.follow(connection)
        return self.format >= FORMAT

    def _apply(self, connection: Connection, *steps: str) -> None:
        """One message and one transaction, so that a client that freezes holds no lock."""
        # Its first write collides with that of anyone who races to do the same.
        with suppress(*_LOST_THE_RACE):
            connection.execute(self.qualify(";\n".join([_PREAMBLE, *steps])))


def _migrations(after: int) -> list[str]:
    steps = []
    for version in range(after + 1, FORMAT + 1):
        steps.append(f"INSERT INTO duto_format VALUES ({version})")
        steps.append((_FOLDER / "formats" / f"{version}.sql").read_text("utf-8"))
    steps.append(f"UPDATE duto_format SET oldest_writer = {OLDEST_WRITER} WHERE version = {FORMAT}")
    return [*steps, routines()[1]]


def _check_server(connection: Connection, shown: str) -> None:
    if (major := connection.info.server_version // 10000) < OLDEST_SERVER:
        raise UsageError(f"{shown} runs PostgreSQL {major}. Duto needs {OLDEST_SERVER} or later.")
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise UsageError(
            f"The database at {shown} is in {encoding}, which cannot hold every key or "
            "error text. Use one created with ENCODING 'UTF8'."
        )
