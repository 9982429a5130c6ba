"""`duto purge`."""

import sys
from typing import Annotated

import typer

from duto.cli.options import Ids, PipeName, Url, connect
from duto.cli.terminal import say
from duto.control import actions
from duto.errors import UsageError
from duto.model.checks import check_pipe_name
from duto.model.text import counted


def purge(
    pipe: PipeName,
    ids: Ids = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    url: Url = None,
) -> None:
    """Remove those waiting messages, or all. Dead letters stay."""
    locator = connect(url)
    location = locator.locate(check_pipe_name(pipe))
    if not (ids or yes):
        depth = location.call(lambda broker: broker.depths([pipe]))[pipe]
        waiting = counted(depth.load - depth.in_flight, "waiting message")
        print(f"Remove {waiting} from {pipe!r}? [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline()
        if not answer:
            raise UsageError("Nothing was removed, as no answer came. Add --yes.")
        if answer.strip().lower() not in ("y", "yes"):
            say("Nothing was removed.")
            raise typer.Exit(1)
    count = actions.purge(locator, pipe, ids or None)
    say(f"Removed {counted(count, 'message')}.")
    if ids and count < len(set(ids)):
        raise UsageError(
            f"{len(set(ids)) - count} of those ids named no waiting message of {pipe!r}. "
            f"`duto receive {pipe} --peek --json` shows the ids."
        )
