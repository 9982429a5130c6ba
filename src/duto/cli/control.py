"""`duto scale`, `pause` and `resume`."""

from collections.abc import Callable
from typing import Annotated

import typer

from duto.brokers.interface import Queue
from duto.cli.options import FilterName, Url, connect
from duto.cli.terminal import say
from duto.control.catalog import Catalog
from duto.errors import UsageError
from duto.model.checks import check_whole
from duto.model.plan import MAX_WORKERS
from duto.model.text import counted


def scale(
    name: FilterName, workers: Annotated[str, typer.Argument(metavar="N|auto")], url: Url = None
) -> None:
    """Set a filter's workers in each runner, whatever its code says."""
    if workers == "auto":
        _change(url, name, lambda catalog, pipe: catalog.set_scale(pipe, None))
        say(f"{name} follows its code and the allocator again.")
        return
    if workers == "0":
        raise UsageError(f"A filter keeps at least one worker. To stop it: `duto pause {name}`.")
    count = worker_count(workers)
    _change(url, name, lambda catalog, pipe: catalog.set_scale(pipe, count))
    say(f"{name} has {counted(count, 'worker')} in each runner, until `duto scale {name} auto`.")


def pause(name: FilterName, url: Url = None) -> None:
    """Stop a filter from starting calls. Running ones finish."""
    _change(url, name, lambda catalog, pipe: catalog.set_paused(pipe, True))
    say(f"{name} is paused, until `duto resume {name}`.")


def resume(name: FilterName, url: Url = None) -> None:
    """Undo a pause."""
    _change(url, name, lambda catalog, pipe: catalog.set_paused(pipe, False))
    say(f"{name} is resumed.")


def worker_count(text: str) -> int:
    check_whole(
        "Workers", int(text) if text.isdecimal() and len(text) < 9 else text, 1, MAX_WORKERS
    )
    return int(text)


def _change(url: str | None, name: str, change: Callable[[Catalog, str], None]) -> None:
    def apply(broker: Queue) -> None:
        catalog = Catalog(broker)
        change(catalog, catalog.pipe_of(name))

    connect(url).call(apply)
