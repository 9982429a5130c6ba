"""What a redis:// or rediss:// URL says."""

import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis.connection import Connection, parse_url

from duto.brokers import redact
from duto.errors import UsageError

DEFAULT_NAMESPACE = "duto"
_DEFAULTS = {"socket_timeout": 10.0, "socket_connect_timeout": 5.0, "socket_keepalive": True}
# Others, such as redis-py's retries and decoding, would change what the store relies on.
_OPTIONS = ("namespace", "db", "username", "password", "client_name", *_DEFAULTS)
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_ca_path",
    "ssl_cert_reqs",
    "ssl_check_hostname",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_password",
    "ssl_ciphers",
)


class Address:
    def __init__(self, url: str) -> None:
        self.shown = redact(url)
        options = self._parse(url)
        self.namespace: str = options.pop("namespace", DEFAULT_NAMESPACE)
        # With no colon, one namespace's keys are never another's.
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,80}", self.namespace):
            raise self._unusable("its namespace must be 1 to 80 of a-z A-Z 0-9 _ . -")
        # Channels are shared by all of a server's databases.
        self.channel = f"{self.namespace}:news:{options.get('db', 0)}"
        self._connection_class: type[Connection] = options.pop("connection_class", Connection)
        self._options = {**_DEFAULTS, **options, "protocol": 2}
        if not all(0 < self._options[name] < 1e6 for name in _DEFAULTS if "timeout" in name):
            raise self._unusable("a timeout must be a number of seconds above 0")
        if url.startswith("rediss:"):
            verifying = options.get("ssl_cert_reqs", "required")
            if verifying not in ("required", "optional", "none"):
                raise self._unusable("ssl_cert_reqs must be required, optional or none")
            # Off by default before redis-py 6.
            self._options.setdefault("ssl_check_hostname", verifying != "none")

    def connection(self, **overrides: Any) -> Connection:
        """Not yet connected. Unlike a redis-py client, a bare connection never resends."""
        return self._connection_class(**{**self._options, **overrides})

    def _parse(self, url: str) -> dict[str, Any]:
        # A parser's own complaint may quote the password, so none is passed on.
        malformed = self._unusable(
            "write redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE NUMBER], "
            "with any of @ / ? # [ ] in the password percent-encoded"
        )
        try:
            parts = urlsplit(url)
            parts.port  # noqa: B018  Reading it checks it.
            (parts.hostname or "").encode("idna")
        except ValueError:
            raise malformed from None
        if not re.fullmatch(r"/?[0-9]*/?", parts.path) or "@" in parts.query or "#" in url:
            raise malformed
        known = _OPTIONS + _TLS_OPTIONS if parts.scheme == "rediss" else _OPTIONS
        for name, values in parse_qs(parts.query, keep_blank_values=True).items():
            if name in _TLS_OPTIONS and name not in known:
                raise self._unusable(f"{name} needs TLS, so start the URL with rediss://")
            if name not in known:
                raise self._unusable(f"it has no option {name!r}; choose from {', '.join(known)}")
            if not values[0]:
                raise self._unusable(f"give {name} a value, or leave it out")
        try:
            options: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
        except ValueError:
            raise self._unusable("db and the timeouts must be numbers") from None
        return options

    def _unusable(self, problem: str) -> UsageError:
        return UsageError(f"Cannot use the URL {self.shown}: {problem}.")
