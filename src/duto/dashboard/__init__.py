"""The web page, /metrics and /healthz. Only the process that serves them imports the extra."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from msgspec import Struct

from duto.control.locator import Locator
from duto.errors import DutoError, UsageError
from duto.system import kill_tree
from duto.system.channel import start_child

log = logging.getLogger("duto")


class Launch(Struct):
    url: str
    address: str


class Started(Struct):
    link: str = ""
    error: str | None = None


def serve(locator: Locator, address: str, more_pipes: Sequence[str] = ()) -> None:
    """Block until SIGTERM or Ctrl-C."""
    _require_extra()
    from duto.dashboard.server import Server

    server = Server(locator.url, address, more_pipes)
    server.run(on_start=lambda: _announce(server.link), check_broker=True)


@contextmanager
def alongside(url: str, address: str) -> Iterator[None]:
    """Serve from a child process, which takes none of the runner's GIL and ends with it."""
    _require_extra()
    child = start_child("duto.dashboard", "dashboard", Started)
    try:
        child.channel.send(Launch(url, address))
        try:
            started: Started = child.channel.next()
        except EOFError:
            raise DutoError("The dashboard died as it started. Its error is above.") from None
        if started.error is not None:
            raise UsageError(started.error)
        _announce(started.link)
        yield
    finally:
        kill_tree(child.process)
        child.process.wait()
        child.release()


def _announce(link: str) -> None:
    log.info("The dashboard is at %s", link)


def _require_extra() -> None:
    if not all(map(find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise UsageError(
            "The dashboard needs Duto's dashboard extra. "
            'In your clone of Duto, run: pip install ".[dashboard]"'
        )
