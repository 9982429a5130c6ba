"""Telling psycopg's errors apart: which may pass, and what to do about the others."""

import re

import psycopg
from psycopg import errors

from duto.brokers.stores.postgres.address import Address
from duto.errors import BrokerError, BrokerUnavailable, DutoError, UsageError

_PASSING_STATES = (
    *("08", "40", "53", "57", "58"),  # Connection, conflict, resources, shutdown, input and output.
    *("55P03", "55006"),  # A lock, or an object in use.
    "25006",  # A standby that may yet be promoted.
    *("25P03", "25P04"),  # idle_in_transaction_session_timeout and transaction_timeout.
    "72000",  # old_snapshot_threshold.
)
# These have no code of their own: a full quota, and two limits that the server's upkeep lifts.
_PASSING_TEXTS = (
    *("could not write", "could not extend"),
    *("database is not accepting commands", "too many notifications"),
)
_TIMEOUT_REMEDY = (
    " If this repeats, a commit needs longer than the server allows: "
    "raise {} for Duto's user with ALTER ROLE."
)
_REMEDIES = {
    "25P04": _TIMEOUT_REMEDY.format("transaction_timeout"),
    "57014": _TIMEOUT_REMEDY.format("statement_timeout"),
    "53100": " Free space on the server's disk: even removing messages needs some.",
}

# libpq gives no error code for a refused connection, only text.
_REFUSALS = {
    r"authentication failed|no password supplied|role .* does not exist|no such user"
    r"|not permitted to log in": "Check the user and password in the URL.",
    r"database .* does not exist|no such database": "Create the database, or correct the URL.",
    r"permission denied for database": "Grant the user CONNECT on the database.",
    r"pg_hba\.conf": "Allow this host and user in pg_hba.conf, or check sslmode in the URL.",
    r"certificate|private key|does not support SSL|SSL required": (
        "Check sslmode, sslrootcert, sslcert and sslkey in the URL."
    ),
    r"invalid \w+ value|invalid port number|bad value for|unrecognized configuration parameter"
    r"|invalid value for parameter|unsupported startup parameter": "Correct the URL's options.",
}


def explain_refusal(error: psycopg.Error, address: Address) -> DutoError:
    """For an error while connecting."""
    for pattern, remedy in _REFUSALS.items():
        for line in str(error).splitlines():
            if re.search(pattern, line):
                return UsageError(f"Cannot connect to {address.shown}: {_cause(line)}. {remedy}")
    return BrokerUnavailable(f"Cannot reach {address.shown}: {_cause(str(error))}.")


def explain(error: psycopg.Error, address: Address) -> DutoError:
    """For an error on an open connection."""
    cause = _cause(error.diag.message_primary or str(error))
    # Whatever ended the session, connecting again shows whether it lasts.
    has_ended = error.diag.severity_nonlocalized in ("FATAL", "PANIC")
    if (has_ended or cause.startswith(_PASSING_TEXTS)) or (
        error.sqlstate.startswith(_PASSING_STATES)
        if error.sqlstate
        else isinstance(error, psycopg.OperationalError)
    ):
        remedy = _REMEDIES.get(error.sqlstate or "", "")
        return BrokerUnavailable(f"{address.shown} is unavailable: {cause}.{remedy}")
    if isinstance(error, errors.InsufficientPrivilege):
        return UsageError(
            f"{address.shown} refused: {cause}. The user needs CREATE on the database, or to be "
            f"the owner of the schema {address.namespace!r} and its tables."
        )
    if isinstance(error, errors.InvalidSchemaName | errors.UndefinedTable):
        return BrokerError(
            f"The store at {address.shown} has been dropped or altered ({cause}). Restore it, "
            f"or start again with no schema {address.namespace!r} to get an empty one."
        )
    return BrokerError(f"{address.shown} refused: {cause}. The server's log has the details.")


def explain_for_caller(error: psycopg.Error, address: Address, *, is_closed: bool) -> DutoError:
    """For an error in a caller's own transaction, which only the caller can repeat."""
    if isinstance(error, errors.InvalidSchemaName | errors.UndefinedFunction):
        return wrong_database(address)
    cause = _cause(error.diag.message_primary or str(error))
    if isinstance(error, errors.FeatureNotSupported):
        return UsageError(f"Cannot send to {address.shown}: {cause}.")
    if isinstance(error, errors.InsufficientPrivilege):
        return UsageError(
            f"Cannot send on the given connection: {cause}. Its user needs USAGE on the schema "
            f"{address.namespace!r}, SELECT and INSERT on its table messages, SELECT on seen, "
            "and to submit, INSERT on jobs."
        )
    remedy = "Connect again, and repeat the send" if is_closed else "Roll its transaction back"
    return BrokerError(f"Cannot send on the given connection: {cause}. {remedy}.")


def wrong_database(address: Address) -> UsageError:
    return UsageError(
        f"connection= is not connected to the database of this pipe, {address.shown}. "
        "Connect to that one, or leave connection= out."
    )


def _cause(text: str) -> str:
    first_line = text.partition("\n")[0]
    return " ".join(first_line.rpartition(" failed: ")[2].removeprefix("FATAL:").split()).strip(".")
