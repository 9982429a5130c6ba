"""Which broker a pipe is on, and with what options."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from duto import loading
from duto.blobs import BlobStore, blob_store_of, with_body
from duto.blobs.sweeping import sweeping_after
from duto.brokers import resolve_url, traits_of
from duto.brokers.interface import Queue
from duto.codecs import BodyTypes
from duto.control.catalog import Catalog
from duto.control.connections import Connections
from duto.errors import UsageError
from duto.model.envelope import Envelope
from duto.model.plan import FilterSpec, PipeOptions, Plan
from duto.model.topology import Topology

if TYPE_CHECKING:
    from duto.database.base import Database
    from duto.database.uncommitted import Uncommitted

T = TypeVar("T")

CATALOG_SECONDS = 1.0

sandboxed: dict[tuple[str, str | None], str] = {}
"""In a worker that was started inside a sandbox: its URL, by the key of `url_overrides`."""


class Location(NamedTuple):
    pipe: str
    url: str
    options: PipeOptions
    connections: Connections

    def call(self, job: Callable[[Queue], T]) -> T:
        return self.connections.call(self.url, job)

    def call_and_sweep(self, job: Callable[[Queue], T]) -> T:
        """For a job that may remove messages, and so free their blobs."""
        with (
            self.connections.borrow(self.url) as broker,
            sweeping_after(self.blob_store, broker, self.pipe),
        ):
            return self.call(job)

    def with_body(self, envelope: Envelope) -> Envelope:
        if envelope.blob is not None and self.blob_store is None:
            # Not `MissingBlob`: the fault is this program's, and the message is sound.
            raise UsageError(
                f"A message in {self.pipe!r} has its body in a blob. "
                "Give this pipeline the same blobs= location as the sender's."
            )
        return with_body(envelope, self.blob_store)

    @property
    def blob_store(self) -> BlobStore | None:
        return blob_store_of(self.pipe, self.url, self.options)


class Locator:
    """The code's own declarations decide. For other pipes, the records of runners do."""

    def __init__(
        self,
        name: str,
        url: str | None,
        pipes: Mapping[str, PipeOptions],
        *,
        filters: Mapping[str, FilterSpec] | None = None,
        blobs: str | None = None,
        create: bool = True,
        types: BodyTypes | None = None,
        is_read_typed: Callable[[str], bool | None] = lambda pipe: None,
        database: "Database | None" = None,
    ) -> None:
        self.database = database
        self.types = types or BodyTypes()
        self.is_read_typed = is_read_typed
        self.filters = {} if filters is None else filters
        """The declared ones, by pipe."""
        self.name = name
        self.declared_url = url
        self.connections = Connections(create=create)
        self._sandbox: str | None = None
        self._uncommitted: Uncommitted | None = None
        self._declared = pipes
        self._blobs = blobs
        self._catalog: tuple[float, Catalog | None] = (-math.inf, None)

    def __getstate__(self) -> dict[str, object]:
        """A filter from a notebook may use its pipeline."""
        fresh = {"_own_url": self._own_url, "_catalog": (-math.inf, None), "_uncommitted": None}
        return vars(self) | fresh

    @property
    def sandbox(self) -> str | None:
        """While set, every pipe is on this broker, with no capacity."""
        return self._sandbox or sandboxed.get((self.name, self.declared_url))

    @sandbox.setter
    def sandbox(self, url: str | None) -> None:
        self._sandbox, self._uncommitted, self._catalog = url, None, (-math.inf, None)

    @contextmanager
    def in_sandbox(self, url: str) -> Iterator[None]:
        outer = self._sandbox, self._uncommitted
        self.sandbox = url
        try:
            yield
        finally:
            if self._uncommitted is not None:
                self._uncommitted.close()
            (self._sandbox, self._uncommitted), self._catalog = outer, (-math.inf, None)

    @property
    def uncommitted(self) -> "Uncommitted":
        """In a sandbox: what was sent with `connection=`."""
        if self._uncommitted is None:
            from duto.database.uncommitted import Uncommitted

            url = self.url
            self._uncommitted = Uncommitted(
                lambda messages: self.connections.call(url, lambda store: store.send(messages))
            )
        return self._uncommitted

    def collect_committed(self) -> None:
        """In a sandbox: deliver the messages whose transactions have committed."""
        if self._uncommitted is not None:
            self._uncommitted.collect()

    @property
    def url(self) -> str:
        override = loading.url_overrides.get((self.name, self.declared_url))
        return self.sandbox or override or self._own_url

    @cached_property
    def _own_url(self) -> str:
        # Kept, so that a later change of folder cannot move a SQLite file.
        return resolve_url(self.declared_url)

    @property
    def pipes(self) -> dict[str, PipeOptions]:
        """The declared ones. Each has a `url` only if it is on another broker."""
        return {pipe: self._placed(options) for pipe, options in self._declared.items()}

    @property
    def urls(self) -> list[str]:
        """Its own, and those of the declared pipes."""
        return list(dict.fromkeys([self.url, *(o.url for o in self.pipes.values() if o.url)]))

    def call(self, job: Callable[[Queue], T]) -> T:
        self.collect_committed()
        return self.connections.call(self.url, job)

    def catalog(self) -> Catalog:
        read_at, catalog = self._catalog
        if catalog is None or time.monotonic() - read_at > CATALOG_SECONDS:
            catalog = self.call(Catalog)
            self._catalog = time.monotonic(), catalog
        return catalog

    def locate(self, pipe: str) -> Location:
        self.collect_committed()
        if pipe in self._declared or self.sandbox:
            options = self._placed(self._declared.get(pipe, PipeOptions()))
        else:
            options = self._placed(self.catalog().options(pipe))
        return Location(pipe, options.url or self.url, options, self.connections)

    def with_batches(self, pipe: str) -> list[Location]:
        """A pipe as users see it: if it is collected, its batches are in it too."""
        spec, is_known = self.filters.get(pipe), pipe in self._declared or self.sandbox
        # Not the cached catalog, since a runner may have only just recorded its collector.
        if spec is None and not is_known and (recorded := self.call(Catalog).filters.get(pipe)):
            spec = recorded.spec
        return list(map(self.locate, [pipe, *(spec.to if spec and spec.seals else ())]))

    def locate_on(self, url: str, pipe: str) -> Location | None:
        """If it is on that broker."""
        if pipe not in self._declared and self.catalog().pipes.get(pipe, PipeOptions()).url:
            return None
        return location if (location := self.locate(pipe)).url == url else None

    def topology(self, *, reaching: tuple[str, str | None] | None = None) -> Topology:
        """Of the recorded and the declared filters.

        Only of the latter, with no call, if they lead from the one pipe to the other.
        """
        declared = Topology(self.filters.values())
        start, end = reaching or ("", None)
        if start in declared.readers and end in {None, *declared.downstream(start)}:
            return declared
        records = self.catalog().filters.values()
        others = [r.spec for r in records if r.pipeline != self.name or not self.filters]
        return Topology([*others, *self.filters.values()])

    def plan(self, filters: list[FilterSpec]) -> Plan:
        return Plan(
            name=self.name,
            url=self.url,
            declared_url=self.declared_url,
            filters=filters,
            pipes=self.pipes,
            traits={url: traits_of(url) for url in self.urls},
        )

    def _placed(self, options: PipeOptions) -> PipeOptions:
        if self.sandbox:
            return PipeOptions(format=options.format)
        url = resolve_url(options.url) if options.url else self.url
        return PipeOptions(
            options.capacity,
            options.format or traits_of(url).default_format,
            None if url == self.url else url,
            self._blobs or options.blobs,
        )
