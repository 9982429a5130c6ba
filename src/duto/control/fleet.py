"""The live runners, and what the code declares of each filter."""

from msgspec import Struct

from duto.brokers.interface import Queue
from duto.control.catalog import Catalog, live_runners
from duto.model.plan import MAX_WORKERS


class Declared(Struct):
    pipeline: str
    least_workers: int
    most_workers: int | None
    """`None` if only the allocator limits them."""
    dead_to: str | None


class LiveRunner(Struct):
    pipeline: str
    host: str
    pid: int
    workers: dict[str, int]
    """By filter."""
    is_loading: bool


class Fleet(Struct):
    filters: dict[str, Declared]
    runners: list[LiveRunner]


def read_fleet(broker: Queue) -> Fleet:
    catalog = Catalog(broker)
    names = catalog.names()
    shown = {
        pipe: recorded for pipe, recorded in catalog.filters.items() if not recorded.spec.seals
    }
    filters = {
        names[pipe]: Declared(
            recorded.pipeline,
            recorded.spec.least_workers,
            None if recorded.spec.most_workers == MAX_WORKERS else recorded.spec.most_workers,
            recorded.spec.dead_to,
        )
        for pipe, recorded in shown.items()
    }
    runners = [
        LiveRunner(
            *(note.pipeline, note.host, note.pid),
            {names[pipe]: count for pipe, count in note.workers.items() if pipe in shown},
            note.is_loading,
        )
        for note in live_runners(broker)
    ]
    return Fleet(filters, sorted(runners, key=lambda r: (r.pipeline, r.host, r.pid)))
