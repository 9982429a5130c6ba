"""Throwaway brokers for tests and benchmarks. Each module here defines one `Server` subclass."""

import importlib
import pkgutil
import socket


class MissingBinary(Exception):
    """Says what to install."""


class Server:
    """A broker with its data in `folder`, on a free loopback port that survives restarts."""

    scheme: str

    def __init__(self, folder):
        self.folder = folder

    def start(self):
        """Start, or start again on the same data, and return once it answers."""

    def stop(self):
        """End it, in whatever state it is."""

    def new_url(self):
        """The URL of an empty broker that no other test sees."""
        raise NotImplementedError


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def server_classes():
    """Every kind of server, by the name of its module."""
    found = {}
    for module in pkgutil.iter_modules(__path__):
        members = vars(importlib.import_module(f"{__name__}.{module.name}")).values()
        for member in members:
            if (
                isinstance(member, type)
                and issubclass(member, Server)
                and member.__module__ == f"{__name__}.{module.name}"
                and hasattr(member, "scheme")
            ):
                found[module.name] = member
    return found
