"""Where the dashboard listens, and whether it may."""

import os
import re
import socket
from ipaddress import ip_address
from typing import NamedTuple

from duto.errors import UsageError

TOKEN_VARIABLE = "DUTO_DASHBOARD_TOKEN"

_ADDRESS = re.compile(r"(?:(\[[0-9A-Fa-f:.]+\]|[\w.-]+):)?([0-9]{1,5})")


class Listener(NamedTuple):
    socket: socket.socket
    host: str
    token: str | None

    @property
    def link(self) -> str:
        return f"http://{self.host}:{self.socket.getsockname()[1]}/"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(address: str) -> Listener:
    parts = _ADDRESS.fullmatch(address)
    if parts is None or int(parts[2]) > 65535:
        raise UsageError(
            f"The dashboard's address is [HOST:]PORT, like 8000 or [::1]:8000, not {address!r:.80}."
        )
    host, token = parts[1] or "127.0.0.1", os.environ.get(TOKEN_VARIABLE, "").strip() or None
    try:
        found = socket.getaddrinfo(host.strip("[]"), parts[2], type=socket.SOCK_STREAM)
        family, _, _, _, place = min(found, key=lambda info: info[0] != socket.AF_INET)
        if token is None and not is_loopback(str(place[0])):
            raise UsageError(
                f"On {host} other machines could read and delete messages through the dashboard. "
                f"Set {TOKEN_VARIABLE} to a long secret, or give only a port."
            )
        return Listener(socket.create_server(place, family=family), host.lower(), token)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"The dashboard cannot listen on {host}:{parts[2]}: {cause}. Choose another address."
        ) from None
