"""What runners record in a store, so that commands need no code."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Struct

from duto.brokers import redact
from duto.brokers.interface import Queue, Store
from duto.errors import UsageError
from duto.model.plan import FilterSpec, PipeOptions, Plan
from duto.model.records import Write
from duto.model.text import did_you_mean, listed
from duto.model.topology import Topology

T = TypeVar("T")


class RecordedFilter(Struct):
    pipeline: str
    spec: FilterSpec


class RunnerNote(Struct):
    """What a live runner says of itself."""

    id: str
    """As in its samples."""
    pipeline: str
    host: str
    pid: int
    workers: dict[str, int]
    """By the pipe of each filter that it serves."""
    start_errors: dict[str, str] = {}
    """By pipe, for the filters whose new workers fail to start."""
    is_loading: bool = False
    """Its first workers are still loading the filters."""


class Catalog:
    """One reading. Each is JSON, in the named value `KIND/PIPE`; fields are only ever added."""

    def __init__(self, broker: Queue) -> None:
        self._broker = broker
        self._values = broker.values(["filter/", "pipe/", "paused/", "scaled/"])
        self.filters = self._read("filter", RecordedFilter)
        self.pipes = self._read("pipe", PipeOptions)
        self.paused = set(self._read("paused", bool))
        self.scaled = self._read("scaled", int)

    def _read(self, kind: str, type: type[T]) -> dict[str, T]:
        return {
            name.removeprefix(f"{kind}/"): msgspec.json.decode(value.data, type=type)
            for name, value in self._values.items()
            if name.startswith(f"{kind}/")
        }

    @property
    def topology(self) -> Topology:
        return Topology(recorded.spec for recorded in self.filters.values())

    def options(self, pipe: str) -> PipeOptions:
        """A pipe's recorded options, if the pipe is on this broker."""
        options = self.pipes.get(pipe, PipeOptions())
        if options.url is not None:
            raise UsageError(
                f"Pipe {pipe!r} is on another broker, {options.url}. "
                "Give that URL, with its credentials, as --url or url=."
            )
        return options

    def names(self) -> dict[str, str]:
        """Each filter's name by its pipe, with the pipeline's in front if two share one."""
        plain = [recorded.spec.name for recorded in self.filters.values()]
        return {
            pipe: r.spec.name if plain.count(r.spec.name) == 1 else f"{r.pipeline}/{r.spec.name}"
            for pipe, r in self.filters.items()
        }

    def pipe_of(self, filter_name: str) -> str:
        pipes = {name: pipe for pipe, name in self.names().items()}
        if filter_name not in pipes:
            raise UsageError(
                f"No runner has recorded a filter named {filter_name!r} (known: {listed(pipes)})."
                + did_you_mean(filter_name, pipes)
            )
        return pipes[filter_name]

    def set_paused(self, pipe: str, paused: bool) -> None:
        self._write({f"paused/{pipe}": True if paused else None})

    def set_scale(self, pipe: str, workers: int | None) -> None:
        self._write({f"scaled/{pipe}": workers})

    def publish(
        self, plan: Plan, still_served: set[str], redact_blobs: Callable[[str], str] = redact
    ) -> None:
        """Replace this pipeline's records, but for filters that an older runner still serves."""
        changes: dict[str, object] = {}
        for pipe, recorded in self.filters.items():
            if recorded.pipeline == plan.name and pipe not in still_served:
                changes[f"filter/{pipe}"] = None
        for spec in plan.filters:
            changes[f"filter/{spec.pipe}"] = RecordedFilter(plan.name, spec)
        for pipe, options in plan.pipes.items():
            url = options.url and redact(options.url)
            blobs = options.blobs and redact_blobs(options.blobs)
            changes[f"pipe/{pipe}"] = msgspec.structs.replace(options, url=url, blobs=blobs)
        self._write(changes)

    def _write(self, changes: dict[str, object]) -> None:
        self._broker.write(
            [
                Write(name, delete=True) if new is None else Write(name, msgspec.json.encode(new))
                for name, new in changes.items()
            ]
        )


def live_runners(broker: Queue) -> list[RunnerNote]:
    """A plain queue knows of none."""
    notes = broker.runners().values() if isinstance(broker, Store) else ()
    return [msgspec.json.decode(note, type=RunnerNote) for note in notes]
