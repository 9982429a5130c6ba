"""An azurequeue:// URL, and the names of a pipe's queues."""

import os
import re
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import parse_qsl

from duto.errors import UsageError

VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"
_OPTIONS = {
    "bodies": ("envelope|text|base64", "envelope, text or base64"),
    "namespace": ("[a-z0-9]{1,20}", "1 to 20 of a-z 0-9"),
    "endpoint": (r"https://[\w.:/-]+", "the https:// address of the account's queue service"),
}
_LEGAL = re.compile(r"(?=.{3,63}$)[a-z0-9]+(-[a-z0-9]+)*")
_DERIVED = re.compile(r".*-duto[0-9a-f]{16}")


class Queues(NamedTuple):
    main: str
    later: str
    """Delayed messages. Azure can neither count nor remove the hidden ones among others."""
    dead: str


class Address:
    def __init__(self, url: str) -> None:
        # No error quotes the URL, as a connection string may have been pasted into it.
        account, _, query = url.partition("://")[2].partition("?")
        self.account = account.removesuffix("/")
        if not re.fullmatch("([a-z0-9]{3,24})?", self.account):
            raise UsageError(
                f"The Azure URL is malformed. Write azurequeue:// and set {VARIABLE}, or "
                "azurequeue://ACCOUNT, with a storage account's name, to use an Azure identity."
            )
        options = dict(parse_qsl(query, keep_blank_values=True))
        for name, value in options.items():
            if name not in _OPTIONS or (name == "endpoint" and not self.account):
                raise UsageError(
                    "The Azure URL has an unknown option. It takes bodies, namespace and, "
                    "after an account's name, endpoint."
                )
            pattern, wanted = _OPTIONS[name]
            if not re.fullmatch(pattern, value):
                raise UsageError(f"{name}= in an Azure URL must be {wanted}.")
        self.bodies = options.get("bodies", "envelope")
        self.endpoint = options.get("endpoint", f"https://{self.account}.queue.core.windows.net")
        self.connection_string = os.environ.get(VARIABLE, "").strip()
        if not (self.account or self.connection_string):
            raise UsageError(
                f"azurequeue:// takes its account from {VARIABLE}, which is not set. "
                "Set it, or write azurequeue://ACCOUNT to use an Azure identity."
            )
        self._prefix = f"{options['namespace']}-" if "namespace" in options else ""
        self.record_prefix = f"{self._prefix}duto-record-"

    def queues(self, pipe: str) -> Queues:
        main = name = self._prefix + pipe
        # A name that only looks derived is derived too, so that no pipe can take another's queue.
        if not _LEGAL.fullmatch(name) or _DERIVED.fullmatch(name):
            main = _derive(name)
        return Queues(main, _derive(f"{name}/later"), _derive(f"{name}/dead"))

    def record_queue(self, record: str) -> str:
        return _derive(self.record_prefix + record)


def _derive(name: str) -> str:
    readable = re.sub("[^a-z0-9]+", "-", name.lower())[:42].strip("-")
    return f"{readable}-duto{blake2b(name.encode(), digest_size=8).hexdigest()}"
