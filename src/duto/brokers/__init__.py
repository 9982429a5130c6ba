"""Finding the broker that a URL names. Client libraries are imported only when used."""

import importlib
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from duto.brokers.interface import Queue
from duto.errors import UsageError
from duto.model.plan import Traits

DEFAULT_URL = "sqlite:///duto.db"
SQLITE_PREFIX = "sqlite:///"


class _Driver(NamedTuple):
    module: str
    class_name: str
    extra: str | None = None


_SQLITE = _Driver("stores.sqlite", "SqliteStore")
_POSTGRES = _Driver("stores.postgres", "PostgresStore", "postgres")
_REDIS = _Driver("stores.redis", "RedisStore", "redis")
_RABBITMQ = _Driver("transports.rabbitmq", "RabbitQueue", "rabbitmq")
_AZURE = _Driver("transports.azure", "AzureQueue", "azure")
_MSMQ = _Driver("transports.msmq", "MsmqQueue", "msmq")
_DRIVERS = {
    "sqlite": _SQLITE,
    "postgresql": _POSTGRES,
    "postgres": _POSTGRES,
    "redis": _REDIS,
    "rediss": _REDIS,
    "amqp": _RABBITMQ,
    "amqps": _RABBITMQ,
    "azurequeue": _AZURE,
    "msmq": _MSMQ,
}


def resolve_url(url: str | None) -> str:
    """The URL in force, with a SQLite path made absolute so that every process agrees on it."""
    url = url or os.environ.get("DUTO_URL") or DEFAULT_URL
    if url.startswith(SQLITE_PREFIX) and (path := url.removeprefix(SQLITE_PREFIX)):
        return SQLITE_PREFIX + str(Path(path).expanduser().absolute())
    return url


def redact(url: str) -> str:
    """A URL without its credentials, fit for logs and records."""
    if url.startswith((SQLITE_PREFIX, "file://")):
        return url
    url = re.sub(r"(?i)(\w*password\w*\s*=\s*)[^&]*", r"\1***", url)
    # Greedy, because people leave @ and / in passwords unescaped.
    return re.sub(r"(?s)^(\w+://)?.*@", r"\1", url)


def broker_class(url: str) -> type[Queue]:
    scheme, separator, _ = url.partition("://")
    driver = _DRIVERS.get(scheme) if separator else None
    if driver is None:
        schemes = ", ".join(f"{scheme}://" for scheme in _DRIVERS)
        raise UsageError(
            f"{redact(url)!r} is not a broker URL. It must start with one of {schemes}; "
            f"a local file is written {DEFAULT_URL}"
        )
    try:
        module = importlib.import_module(f"duto.brokers.{driver.module}")
    except ImportError as error:
        if driver.extra is None:
            raise
        raise UsageError(
            f"{scheme}:// needs Duto's {driver.extra} extra ({error}). "
            f'In your clone of Duto, run: pip install ".[{driver.extra}]"'
        ) from error
    found: type[Queue] = getattr(module, driver.class_name)
    return found


def open_broker(url: str, *, create: bool = True) -> Queue:
    return broker_class(url)(url, create=create)


@cache
def traits_of(url: str) -> Traits:
    broker = broker_class(url)
    features = frozenset(map(str, broker.features))
    return Traits(broker.title, features, broker.max_body_bytes, broker.default_format)
