"""What an operator does. Python, the terminal and the page all call these."""

from collections.abc import Callable, Sequence

from duto.brokers.interface import Queue
from duto.control.catalog import Catalog
from duto.control.locator import Location, Locator
from duto.errors import UsageError
from duto.model.checks import check_whole
from duto.model.plan import MAX_WORKERS

Ids = Sequence[str] | None
"""With `None`, all."""


def retry_dead(location: Location, ids: Ids) -> int:
    return _sweep(location, ids, lambda broker: broker.retry_dead(location.pipe, ids))


def delete_dead(location: Location, ids: Ids) -> int:
    return _sweep(location, ids, lambda broker: broker.delete_dead(location.pipe, ids))


def purge(location: Location, ids: Ids) -> int:
    return _sweep(location, ids, lambda broker: broker.purge(location.pipe, ids))


def _sweep(location: Location, ids: Ids, action: Callable[[Queue], int]) -> int:
    return location.call_and_sweep(action) if ids is None or ids else 0


def set_paused(locator: Locator, name: str, paused: bool) -> None:
    _change(locator, name, lambda catalog, pipe: catalog.set_paused(pipe, paused))


def set_scale(locator: Locator, name: str, workers: int | None) -> None:
    """With `None`, the filter follows its code and the allocator again."""
    if workers == 0:
        raise UsageError(f"A filter keeps at least one worker. To stop it: `duto pause {name}`.")
    if workers is not None:
        check_whole("Workers", workers, 1, MAX_WORKERS)
    _change(locator, name, lambda catalog, pipe: catalog.set_scale(pipe, workers))


def _change(locator: Locator, name: str, change: Callable[[Catalog, str], None]) -> None:
    declared = {spec.name: pipe for pipe, spec in locator.filters.items()}

    def apply(broker: Queue) -> None:
        catalog = Catalog(broker)
        change(catalog, declared.get(name) or catalog.pipe_of(name))

    locator.call(apply)
