"""`duto scale`, `pause` and `resume`."""

from typing import Annotated

import typer

from duto.cli.options import FilterName, Url, connect
from duto.cli.terminal import say
from duto.control import actions
from duto.model.checks import check_whole
from duto.model.plan import MAX_WORKERS
from duto.model.text import counted


def scale(
    name: FilterName, workers: Annotated[str, typer.Argument(metavar="N|auto")], url: Url = None
) -> None:
    """Set a filter's workers in each runner, whatever its code says."""
    if workers == "auto":
        actions.set_scale(connect(url), name, None)
        say(f"{name} follows its code and the allocator again.")
        return
    count = 0 if workers == "0" else worker_count(workers)
    actions.set_scale(connect(url), name, count)
    say(f"{name} has {counted(count, 'worker')} in each runner, until `duto scale {name} auto`.")


def pause(name: FilterName, url: Url = None) -> None:
    """Stop a filter from starting calls. Running ones finish."""
    actions.set_paused(connect(url), name, True)
    say(f"{name} is paused, until `duto resume {name}`.")


def resume(name: FilterName, url: Url = None) -> None:
    """Undo a pause."""
    actions.set_paused(connect(url), name, False)
    say(f"{name} is resumed.")


def worker_count(text: str) -> int:
    check_whole(
        "Workers", int(text) if text.isdecimal() and len(text) < 9 else text, 1, MAX_WORKERS
    )
    return int(text)
