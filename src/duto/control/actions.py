"""What an operator does. Python, the terminal and the page all call these."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller

from duto.brokers.interface import Queue
from duto.control import events, sources
from duto.control.catalog import Catalog, prompt
from duto.control.holds import change_hold, probe_now
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.model.checks import check_whole
from duto.model.plan import MAX_WORKERS, FilterSpec
from duto.model.sources import PIPE_PREFIX, Cursor, TickBody

Ids = Sequence[str] | None
"""With `None`, all."""


def retry_dead(locator: Locator, pipe: str, ids: Ids) -> int:
    if (count := _sweep(locator, pipe, ids, "retry_dead")) and pipe.startswith(PIPE_PREFIX):
        locator.call(partial(prompt, pipe=pipe))
    return count


def delete_dead(locator: Locator, pipe: str, ids: Ids) -> int:
    return _sweep(locator, pipe, ids, "delete_dead", "deleted")


def purge(locator: Locator, pipe: str, ids: Ids) -> int:
    return _sweep(locator, pipe, ids, "purge", "purged")


def _sweep(
    locator: Locator, pipe: str, ids: Ids, method: str, how: events.How | None = None
) -> int:
    total = 0
    for location in locator.with_batches(pipe) if ids is None or ids else ():
        total += (count := location.call_and_sweep(methodcaller(method, location.pipe, ids)))
        # A broker gives only a count, so unless that is of them all, which ones went is unknown.
        if how and count and (ids is None or count == len(set(ids))):
            location.call(partial(events.record, events.removal_entries(how, location.pipe, ids)))
    return total


def request_tick(locator: Locator, name: str) -> str:
    pipe = _source(locator, name).pipe
    tick = TickBody(None, "request").addressed_to(pipe)
    [id] = locator.call(lambda broker: broker.send([tick]))
    locator.call(partial(prompt, pipe=pipe))
    return id


def reset_cursor(locator: Locator, name: str, cursor: Cursor) -> None:
    spec = _source(locator, name)
    if spec.source and spec.source.watch and cursor != Cursor():
        raise UsageError(f"{name} watches a folder, so its cursor can be reset but not set.")
    locator.call(partial(sources.reset_cursor, pipe=spec.pipe, cursor=cursor))


def _source(locator: Locator, name: str) -> FilterSpec:
    spec = next((spec for spec in locator.filters.values() if spec.name == name), None)
    if spec is None:
        catalog = locator.call(Catalog)
        spec = catalog.filters[catalog.pipe_of(name)].spec
    if spec.source is None:
        raise UsageError(f"{name} is not a source. It reads the pipe {spec.declared_pipe!r}.")
    return spec


def set_paused(locator: Locator, name: str, paused: bool) -> None:
    def change(catalog: Catalog, pipe: str) -> None:
        catalog.set_paused(pipe, paused)
        if not paused and pipe in catalog.holds:
            locator.call(partial(change_hold, pipe=pipe, change=probe_now))

    _change(locator, name, change)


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
