"""What a user has declared, checked as it is declared and again as a whole."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypedDict

import msgspec

from duto.codecs import FORMATS, BodyTypes
from duto.errors import UsageError
from duto.loading.signatures import Signature, is_async
from duto.model.checks import Seconds, check_number, check_pipe_name, check_whole, in_seconds
from duto.model.plan import MAX_WORKERS, BodyPlan, FilterSpec, PipeOptions
from duto.model.text import did_you_mean, listed
from duto.model.topology import Topology

MAX_CONCURRENCY = 10_000
MAX_BATCH = 100_000
_SPANS = ("backoff", "timeout", "batch_wait")


class FilterOptions(TypedDict, total=False):
    to: str | Sequence[str] | None
    name: str | None
    attempts: int
    backoff: Seconds
    timeout: Seconds | None
    workers: int | tuple[int, int] | None
    max_calls: int | None
    concurrency: int
    batch: int | None
    batch_wait: Seconds
    rate: float | None
    ordered: bool


class Declarations:
    def __init__(self) -> None:
        self.filters: dict[str, FilterSpec] = {}
        """By pipe."""
        self.code: dict[str, Any] = {}
        """By the filter's name."""
        self.pipes: dict[str, PipeOptions] = {}
        """Every pipe that has options, or that a filter reads or writes."""
        self.types = BodyTypes()
        self.from_cells: set[str] = set()
        """The names of the filters that were declared in a notebook or at the prompt."""
        self._read_typed: dict[str, bool | None] = {}

    def add_filter(
        self, pipe: str, of: str | None, code: Any, options: FilterOptions, *, in_cell: bool
    ) -> None:
        name = options.get("name") or getattr(code, "__name__", None)
        if not isinstance(name, str) or not name.isprintable():
            raise UsageError(f'The filter on {pipe!r} needs a name. Give it name="...".')
        try:
            spec = _spec(name, pipe, of, code, options)
        except UsageError as error:
            raise UsageError(f"Filter {name!r}: {error}") from None
        if in_cell:  # Running a cell again replaces its filter.
            for old in [s for s in self.filters.values() if pipe == s.pipe or name == s.name]:
                del self.filters[old.pipe], self.code[old.name]
            self.from_cells.add(name)
        if pipe in self.filters:
            raise UsageError(
                f"Pipe {pipe!r} has two filters, {self.filters[pipe].name!r} and {name!r}, but is "
                'read by one. To give both every message, send to two pipes with to=["a", "b"].'
            )
        if name in self.code:
            raise UsageError(f'Two filters are named {name!r}. Give one another name="...".')
        self.filters[pipe], self.code[name] = spec, code
        self._read_typed.clear()
        for touched in (pipe, *spec.to):
            self.pipes.setdefault(touched, PipeOptions())

    def add_pipe(self, name: str, options: PipeOptions, *, in_cell: bool) -> None:
        if options.capacity is not None:
            check_whole("capacity", options.capacity, 1, 10**12)
        if options.format is not None and options.format not in FORMATS:
            raise UsageError(f"format must be one of {listed(FORMATS)}, not {options.format!r}.")
        if not isinstance(options.url, str | None):
            raise UsageError(f"The url of pipe {name!r} must be text.")
        merged = msgspec.to_builtins(self.pipes.get(name, PipeOptions()))
        if in_cell:
            merged |= msgspec.to_builtins(options)
        for option, value in msgspec.to_builtins(options).items():
            if merged.setdefault(option, value) != value:
                raise UsageError(
                    f"Pipe {name!r} is declared twice, with another {option} each time. "
                    f"Give its options once, and elsewhere write app.pipe({name!r})."
                )
        self.pipes[name] = PipeOptions(**merged)

    def check(self) -> BodyPlan:
        """Left until the start, when every filter and every annotated type exists."""
        if not self.filters:
            raise UsageError('The pipeline has no filters. Add one with @app.filter("PIPE").')
        Topology(self.filters.values()).check_joins()
        for pipe in self.types.pipes:
            self.types.decoder(pipe, None)
        read_typed = [pipe for spec in self.filters.values() for pipe in self._models_read(spec)]
        codecs = [codec.name for codec in self.types.codecs.by_class.values()]
        return BodyPlan(codecs, list(self.types.pipes), read_typed)

    def is_read_typed(self, pipe: str) -> bool | None:
        """Whether the pipe's filter asks for a model. `None` if that is not known here."""
        if pipe in self.filters and pipe not in self._read_typed:
            self._read_typed[pipe] = None
            readers = [spec for spec in self.filters.values() if pipe in (spec.pipe, spec.of)]
            with suppress(UsageError):  # A run reports it.
                self._read_typed[pipe] = any(pipe in self._models_read(spec) for spec in readers)
        return self._read_typed.get(pipe)

    def _models_read(self, spec: FilterSpec) -> list[str]:
        """The pipes from whose bodies a filter wants models."""
        pipes = defaultdict(PipeOptions, self.pipes)
        signature = Signature(spec, self.code[spec.name], pipes, self.types, self.types.pipes)
        parameters = {spec.pipe: signature.input, spec.of or "": signature.original}
        return [pipe for pipe, each in parameters.items() if each and each.decode.wants_model]


def _spec(name: str, pipe: str, of: str | None, code: Any, options: FilterOptions) -> FilterSpec:
    known = FilterOptions.__annotations__
    for option in options:
        if option not in known:
            hint = did_you_mean(option, known) or f" The options are {', '.join(known)}."
            raise UsageError(f"there is no option {option!r}.{hint}")
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    given |= {key: in_seconds(given[key]) for key in given.keys() & _SPANS}
    if "workers" in given:
        given["least_workers"], given["most_workers"] = _workers(given.pop("workers"))
    given |= {"name": name, "to": _outputs(given.get("to", ()))}
    spec = FilterSpec(pipe=pipe, of=of, is_async=is_async(code), **given)
    _check_values(spec)
    if "batch_wait" in given and spec.batch is None:
        raise UsageError("batch_wait has no effect without batch=. Add that, or remove it.")
    if of is not None and spec.batch is not None:
        raise UsageError("a join is called for one group at a time, so remove batch=.")
    return spec


def _outputs(to: object) -> tuple[str, ...]:
    names = [check_pipe_name(name) for name in (to if isinstance(to, list | tuple) else [to])]
    if len(set(names)) < len(names):
        raise UsageError(f"`to` names a pipe twice ({listed(names)}). Name each once.")
    return tuple(names)


def _workers(workers: Any) -> tuple[int, int]:
    is_range = isinstance(workers, tuple | list) and len(workers) == 2
    least, most = workers if is_range else (workers, workers)
    check_whole("workers", least, 1, MAX_WORKERS)
    check_whole("workers", most, 1, MAX_WORKERS)
    if least > most:
        raise UsageError(f"workers={workers!r} is backwards. Write it as (least, most).")
    return least, most


def _check_values(spec: FilterSpec) -> None:
    check_whole("attempts", spec.attempts, 1, 10**9)
    check_whole("concurrency", spec.concurrency, 1, MAX_CONCURRENCY)
    check_number("backoff", spec.backoff, zero=True)
    check_number("batch_wait", spec.batch_wait, zero=True)
    if spec.timeout is not None:
        check_number("timeout", spec.timeout, zero=False)
    if spec.rate is not None:
        check_number("rate", spec.rate, zero=False, unit="messages a second")
    if spec.max_calls is not None:
        check_whole("max_calls", spec.max_calls, 1, 10**12)
    if spec.batch is not None:
        check_whole("batch", spec.batch, 1, MAX_BATCH)
    if not isinstance(spec.ordered, bool):
        raise UsageError(f"ordered must be True or False, not {spec.ordered!r:.100}.")
