"""A PostgreSQL URL: libpq's own options, and Duto's `namespace`."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from duto.brokers import redact
from duto.errors import UsageError

DEFAULT_NAMESPACE = "duto"
_NAMESPACE = re.compile(r"(?!pg_)[A-Za-z0-9_.-]{1,63}")
_DEFAULTS = {"connect_timeout": 10, "fallback_application_name": "duto"}
_FORM = (
    "Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
    "with @ as %40, / as %2F, a space as %20 and % as %25 inside any of them."
)


@dataclass(frozen=True)
class Address:
    shown: str
    namespace: str
    options: dict[str, Any] = field(repr=False)


def parse(url: str) -> Address:
    shown = redact(url)
    scheme, _, rest = url.partition("://")
    credentials, at, location = rest.rpartition("@")
    # libpq would take the rest of such a password for a host, and name it in its errors.
    if "@" in credentials or "/" in credentials:
        raise UsageError(f"The URL of {shown} has a stray @ or /. {_FORM}")
    location, _, query = location.partition("?")
    namespace = DEFAULT_NAMESPACE
    others = []
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if name == "namespace":
            namespace = unquote(value)
        else:
            others.append(option)
    if not _NAMESPACE.fullmatch(namespace):
        raise UsageError(
            f"namespace={namespace!r} cannot name a schema. Use 1 to 63 of a-z A-Z 0-9 _ . - "
            "and do not start with pg_."
        )
    try:
        options = conninfo_to_dict(f"{scheme}://{credentials}{at}{location}?{'&'.join(others)}")
    except (psycopg.Error, UnicodeError) as error:
        # The rest of libpq's text may quote the password.
        if unknown := re.search(r'invalid URI query parameter: ("\w+")', str(error)):
            raise UsageError(
                f"{shown} has the unknown option {unknown[1]}. "
                "Use namespace or one of libpq's, such as sslmode."
            ) from None
        raise UsageError(f"{shown} is not a well-formed URL. {_FORM}") from None
    return Address(shown, namespace, {**_DEFAULTS, **options, "client_encoding": "UTF8"})
