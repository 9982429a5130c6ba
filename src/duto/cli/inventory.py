"""`duto runners` and `duto keys`."""

import msgspec

from duto.brokers import traits_of
from duto.cli.options import AsJson, PipeName, Url, connect
from duto.cli.terminal import emit, say, table
from duto.control.fleet import read_fleet
from duto.control.inventory import count_keys
from duto.errors import UsageError
from duto.model.checks import check_pipe_name
from duto.model.text import counted, one_line


def runners(as_json: AsJson = False, url: Url = None) -> None:
    """List the live runners, and their workers."""
    locator = connect(url)
    if not (traits := traits_of(locator.url)).is_store:
        raise UsageError(
            f"{traits.title} keeps no word of runners. That needs SQLite, PostgreSQL or Redis."
        )
    live = locator.call(read_fleet).runners
    if as_json:
        for runner in live:
            emit(msgspec.json.encode(runner))
    elif live:
        rows = [
            [r.pipeline, r.host, str(r.pid), ", ".join(f"{f}={n}" for f, n in r.workers.items())]
            for r in live
        ]
        emit("\n".join(table([["pipeline", "host", "process", "workers"], *rows], left=4)))
    else:
        say("No runner is running.")


def keys(pipe: PipeName, as_json: AsJson = False, url: Url = None) -> None:
    """Show the keys that have the most ready messages in a pipe."""
    *_, found = count_keys(connect(url), check_pipe_name(pipe))
    if as_json:
        for key in found.keys:
            emit(msgspec.json.encode(key))
    elif found.keys:
        rows = [[one_line(key.key), f"{key.waiting:,}"] for key in found.keys]
        emit("\n".join(table([["key", "waiting"], *rows])))
    else:
        say(f"{pipe!r} has {counted(found.read, 'ready message')}, and none has a key.")
