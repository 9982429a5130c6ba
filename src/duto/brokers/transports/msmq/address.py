"""What an msmq:// URL says."""

import re
import socket
from typing import NamedTuple, Self

from duto.brokers import redact
from duto.errors import UsageError

_URL = re.compile(r"msmq://([\w.-]+(?::\d+)?)/?(?:\?transactional=(true|false))?", re.ASCII)


class Address(NamedTuple):
    host: str
    transactional: bool

    @classmethod
    def parse(cls, url: str) -> Self:
        if (match := _URL.fullmatch(url)) is None:
            raise UsageError(
                f"{redact(url)!r} is not an MSMQ URL. Write msmq://HOST, or msmq://. for this "
                "machine. Its one option is ?transactional=true."
            )
        return cls(match[1], match[2] == "true")

    @property
    def is_local(self) -> bool:
        return self.host.lower() in (".", "localhost", "127.0.0.1", socket.gethostname().lower())

    def path(self, name: str) -> str:
        if self.is_local:
            return rf".\private$\{name}"
        # Only a format name reaches a private queue on another machine.
        protocol = "TCP" if re.fullmatch(r"[\d.]+", self.host) else "OS"
        return rf"FormatName:DIRECT={protocol}:{self.host}\private$\{name}"
