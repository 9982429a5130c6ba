"""`duto tick` and `duto reset`."""

from typing import Annotated

import msgspec
from typer import Argument, Option

from duto.cli.options import Url, connect
from duto.cli.terminal import emit, say
from duto.control import actions
from duto.errors import UsageError
from duto.model.sources import Cursor

SourceName = Annotated[str, Argument(metavar="SOURCE")]


def tick(name: SourceName, url: Url = None) -> None:
    """Have a source called now, besides its schedule, and print the id of that tick."""
    emit(actions.request_tick(connect(url), name))


def reset(
    name: SourceName,
    cursor: Annotated[
        str, Option(metavar="JSON", help="The new cursor. Default: none, as at first.")
    ] = "null",
    url: Url = None,
) -> None:
    """Set a source's cursor. A watched folder's files are then all sent again."""
    try:
        body = msgspec.json.format(cursor.encode(), indent=-1)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise UsageError(
            f"""--cursor takes JSON, such as 1200 or '"2031-05-01"', not {cursor!r:.100}."""
        ) from None
    actions.reset_cursor(connect(url), name, Cursor(body))
    say(f"{name} has the new cursor from its next tick. `duto tick {name}` runs one now.")
