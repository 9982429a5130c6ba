"""What runners record in a store, so that commands need no code."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Struct

from duto.brokers import redact
from duto.brokers.interface import Queue, Store
from duto.control.holds import holds_in
from duto.errors import UsageError
from duto.model.envelope import new_id
from duto.model.holds import PREFIX as HOLD_PREFIX
from duto.model.plan import FilterSpec, PipeOptions, Plan
from duto.model.profiles import REQUEST_PREFIX
from duto.model.records import Value, Write
from duto.model.text import did_you_mean, listed
from duto.model.topology import Topology

T = TypeVar("T")

_PUBLISHED = "published"
_PROMPT_SECONDS = 60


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
    shapes: dict[str, str] = {}
    """By pipe: a digest of what its filter's annotations accept."""
    edited_files: list[str] = []
    """Those of which its workers have imported more than one version."""


class Controls:
    """What can change while runners work. It is cheap to read, however many filters there are."""

    prefixes: tuple[str, ...] = (
        "paused/",
        "scaled/",
        "prompt/",
        REQUEST_PREFIX,
        HOLD_PREFIX,
        _PUBLISHED,
    )

    def __init__(self, broker: Queue) -> None:
        self._broker = broker
        self._values = broker.values(self.prefixes)
        self.paused = set(self._read("paused", bool))
        self.scaled = self._read("scaled", int)
        self.prompts = self._read("prompt", str)
        """By the pipe of a source: an id that changes when an operator gives it work."""
        self.profiles: dict[str, dict[str, float]] = {}
        """By pipe: the seconds that each request for a profile asks for."""
        for name, seconds in self._read("profile", float).items():
            pipe, _, id = name.partition("/")
            self.profiles.setdefault(pipe, {})[id] = seconds
        self.holds = holds_in(self._values)
        self.edition = self._values.get(_PUBLISHED, Value()).data
        """Changes whenever the records of filters and pipes may have."""

    def _read(self, kind: str, type: type[T]) -> dict[str, T]:
        decode = msgspec.json.Decoder(type).decode
        return {
            name.removeprefix(f"{kind}/"): decode(value.data)
            for name, value in self._values.items()
            if name.startswith(f"{kind}/")
        }


class Catalog(Controls):
    """One reading. Each is JSON, in the named value `KIND/PIPE`; fields are only ever added."""

    prefixes = ("filter/", "pipe/", *Controls.prefixes)

    def __init__(self, broker: Queue) -> None:
        super().__init__(broker)
        self.filters = self._read("filter", RecordedFilter)
        self.pipes = self._read("pipe", PipeOptions)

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
        plain = Counter(recorded.spec.name for recorded in self.filters.values())
        return {
            pipe: r.spec.name if plain[r.spec.name] == 1 else f"{r.pipeline}/{r.spec.name}"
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
            without_env = msgspec.structs.replace(spec, env=((),) * len(spec.env))
            changes[f"filter/{spec.pipe}"] = RecordedFilter(plan.name, without_env)
        for pipe, options in plan.pipes.items():
            url = options.url and redact(options.url)
            blobs = options.blobs and redact_blobs(options.blobs)
            changes[f"pipe/{pipe}"] = msgspec.structs.replace(options, url=url, blobs=blobs)
        if isinstance(self._broker, Store):
            changes[_PUBLISHED] = new_id()
        self._write(changes)

    def _write(self, changes: dict[str, object]) -> None:
        self._broker.write(
            [
                Write(name, delete=True) if new is None else Write(name, msgspec.json.encode(new))
                for name, new in changes.items()
            ]
        )


def prompt(broker: Queue, pipe: str) -> None:
    """Tell runners that a source has work, since one that sleeps is seldom looked at."""
    broker.write([Write(f"prompt/{pipe}", msgspec.json.encode(new_id()), keep=_PROMPT_SECONDS)])


def live_runners(broker: Queue) -> list[RunnerNote]:
    """A plain queue knows of none."""
    notes = broker.runners().values() if isinstance(broker, Store) else ()
    return [msgspec.json.decode(note, type=RunnerNote) for note in notes]
