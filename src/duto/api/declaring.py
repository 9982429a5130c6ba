"""What a user has declared, checked as it is declared and again as a whole."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import blake2b
from typing import Any, TypedDict

import msgspec
from msgspec.structs import replace

from duto.api.sources import pipe_of_source
from duto.codecs import FORMATS, BodyTypes
from duto.codecs.annotations import shape_of
from duto.errors import UsageError
from duto.loading import portable_name
from duto.loading.signatures import Parameter, Signature, is_async
from duto.model.batches import NAME_SUFFIX, PIPE_SUFFIX
from duto.model.checks import (
    MAX_PIPE_NAME,
    Seconds,
    check_number,
    check_pipe_name,
    check_whole,
    in_seconds,
)
from duto.model.plan import MAX_WORKERS, BodyPlan, FilterSpec, PipeOptions
from duto.model.sources import SourceSpec
from duto.model.text import did_you_mean, listed, storable
from duto.model.topology import Topology

MAX_CONCURRENCY = 10_000
MAX_BATCH = 100_000
MAX_BACKOFFS = 1000
_SPANS = ("timeout", "batch_wait")
_WHOLE_OPTIONS = {"max_calls": 10**12, "batch": MAX_BATCH, "limit": 10**6, "limit_per_key": 10**6}
_NOT_FOR_SOURCES = ("batch", "ordered", "fair", "limit_per_key", "rate_per_key")

Exceptions = type[BaseException] | Sequence[type[BaseException]]


class FilterOptions(TypedDict, total=False):
    """The keywords that `filter`, `join`, `collect`, `source` and `watch` take."""

    to: str | Sequence[str] | None
    """The pipe, or the pipes, that its outputs go to."""
    name: str | None
    """Its name in commands and logs. The default is that of the function or class."""
    attempts: int
    """How many times a message is tried before it is a dead letter. The default is 5."""
    backoff: Seconds | Sequence[Seconds]
    """The wait before the first retry, which then doubles, or a list of all the waits."""
    retry_on: Exceptions | None
    """Any other exception makes a dead letter at once."""
    pause_on: Exceptions | None
    """The exceptions which mean that a dependency is down, so that the filter should hold."""
    dead_to: str | None
    """The pipe that gets a copy of each dead letter."""
    timeout: Seconds | None
    """The longest that one call may take."""
    workers: int | tuple[int, int] | None
    """Its processes in each runner, or their least and most. The default is automatic."""
    env: Sequence[Mapping[str, str]] | None
    """Environment variables, with one entry for each worker."""
    max_calls: int | None
    """A worker is replaced after this many calls."""
    concurrency: int
    """Calls at once in each worker, as tasks or threads."""
    batch: int | None
    """It takes a list of up to this many bodies, and returns a list of the same length."""
    batch_wait: Seconds
    """How long to wait for a `batch` to fill."""
    rate: float | None
    """Messages a second, across all runners."""
    ordered: bool
    """Messages with the same key run one at a time, in their order of arrival."""
    limit: int | None
    """Calls at once, across all runners."""
    fair: bool
    """Keys take turns."""
    limit_per_key: int | None
    """Calls at once for each key."""
    rate_per_key: float | None
    """Messages a second for each key."""
    transaction: bool
    """Each call is a transaction of the pipeline's database, whose writes happen once."""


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
        name = _name(code, options, f"The filter on {pipe!r}")
        with _naming(f"Filter {name!r}"):
            spec = _spec(name, pipe, of, code, options)
        self._add([spec], code, in_cell)

    def add_source(
        self, source: SourceSpec, code: Any, options: FilterOptions, *, in_cell: bool
    ) -> None:
        name = _name(code, options, "A source")
        with _naming(f"Source {name!r}"):
            source.schedule.check()
            _refuse(options, _NOT_FOR_SOURCES, "a source is called for one tick at a time")
            spec = _spec(name, pipe_of_source(name), None, code, options)
        self._add([replace(spec, source=source, limit=1)], code, in_cell)

    def add_collect(
        self,
        pipe: str,
        size: int,
        wait: float,
        by_key: bool,
        code: Any,
        options: FilterOptions,
        *,
        in_cell: bool,
    ) -> None:
        name = _name(code, options, f"The filter on {pipe!r}")
        with _naming(f"Filter {name!r}"):
            check_whole("size", size, 1, MAX_BATCH)
            check_number("wait", wait, zero=True)
            _refuse(options, ("batch", "batch_wait"), "collect has size= and wait=")
            _refuse(options, ("ordered",), "several runners may each fill a batch of one key")
            batches = pipe + PIPE_SUFFIX
            if len(batches) > MAX_PIPE_NAME:
                raise UsageError(f"the name of its pipe leaves no room for {PIPE_SUFFIX!r}.")
            spec = replace(_spec(name, batches, None, code, options), collects=pipe)
            if spec.fair and not by_key:
                raise UsageError("only a batch of one key can take turns, so add by_key=True.")
        sealer = FilterSpec(
            name=name + NAME_SUFFIX,
            pipe=pipe,
            to=(batches,),
            batch=size,
            batch_wait=wait,
            seals="by_key" if by_key else "any",
            dead_to=spec.dead_to,
            fair=spec.fair,
        )
        self._add([sealer, spec], code, in_cell)

    def _add(self, specs: list[FilterSpec], code: Any, in_cell: bool) -> None:
        pipe, name = specs[0].pipe, specs[-1].name
        if specs[0].dead_to == pipe:
            raise UsageError(f"Filter {name!r} has its own pipe as dead_to. Name another.")
        if in_cell:  # Running a cell again replaces its filter.
            for old in list(self.filters.values()):
                if old.declared_pipe == pipe or old.declared_name == name:
                    del self.filters[old.pipe], self.code[old.name]
            self.from_cells.update(spec.name for spec in specs)
        for spec in specs:
            if (other := self.filters.get(spec.pipe)) and not spec.source:
                raise UsageError(
                    f"Pipe {spec.pipe!r} has two filters, {other.declared_name!r} and {name!r}, "
                    "but is read by one. To give both every message, send to two pipes with "
                    'to=["a", "b"].'
                )
            if spec.name in self.code or spec.pipe in self.filters:
                raise UsageError(f'Two filters are named {name!r}. Give one another name="...".')
        self._read_typed.clear()
        for spec in specs:
            self.filters[spec.pipe], self.code[spec.name] = spec, code
            for touched in (spec.pipe, *spec.written_pipes):
                self.pipes.setdefault(touched, PipeOptions())
        self._place_batches(pipe)

    def _place_batches(self, pipe: str) -> None:
        """Beside the pipe that is collected, with room for about as many messages."""
        if (spec := self.filters.get(pipe)) and spec.seals and spec.batch:
            capacity, url = self.pipes[pipe].capacity, self.pipes[pipe].url
            self.pipes[spec.to[0]] = PipeOptions(capacity and capacity // spec.batch + 1, url=url)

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
        self._place_batches(name)

    def check(self) -> BodyPlan:
        """Left until the start, when every filter and every annotated type exists."""
        if not self.filters:
            raise UsageError('The pipeline has no filters. Add one with @app.filter("PIPE").')
        Topology(self.filters.values()).check_joins()
        for pipe in self.types.pipes:
            self.types.decoder(pipe, None)
        read = {pipe: self._parameters(spec) for pipe, spec in self.filters.items()}
        read_typed = [p for each in read.values() for p in each if each[p].decode.wants_model]
        shapes = {pipe: _digest(parameters.values()) for pipe, parameters in read.items()}
        codecs = [codec.name for codec in self.types.codecs.by_class.values()]
        return BodyPlan(codecs, list(self.types.pipes), read_typed, shapes)

    def is_read_typed(self, pipe: str) -> bool | None:
        """Whether the pipe's filter asks for a model. `None` if that is not known here."""
        if pipe in self.filters and pipe not in self._read_typed:
            self._read_typed[pipe] = None
            readers = [spec for spec in self.filters.values() if pipe in (spec.pipe, spec.of)]
            with suppress(UsageError):  # A run reports it.
                found = [self._parameters(spec).get(pipe) for spec in readers]
                self._read_typed[pipe] = any(each and each.decode.wants_model for each in found)
        return self._read_typed.get(pipe)

    def _parameters(self, spec: FilterSpec) -> dict[str, Parameter]:
        """By the pipe whose bodies each reads."""
        pipes = ChainMap(self.pipes, {spec.of or "": PipeOptions()})
        signature = Signature(spec, self.code[spec.name], pipes, self.types, self.types.pipes)
        parameters = {spec.pipe: signature.input, spec.of or "": signature.original}
        return {pipe: each for pipe, each in parameters.items() if each}


def _digest(parameters: Iterable[Parameter]) -> str:
    shapes = " ".join(shape_of(each.decode.annotation) for each in parameters)
    return blake2b(shapes.encode(errors="replace"), digest_size=6).hexdigest()


def _name(code: Any, options: FilterOptions, who: str) -> str:
    name = options.get("name") or getattr(code, "__name__", None)
    if not isinstance(name, str) or not name.isprintable():
        raise UsageError(f'{who} needs a name. Give it name="...".')
    return name


@contextmanager
def _naming(who: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{who}: {error}") from None


def _refuse(options: Mapping[str, object], unfit: Iterable[str], reason: str) -> None:
    for option in unfit:
        if options.get(option):
            raise UsageError(f"{reason}, so remove {option}=.")


def _spec(name: str, pipe: str, of: str | None, code: Any, options: FilterOptions) -> FilterSpec:
    known = FilterOptions.__annotations__
    for option in options:
        if option not in known:
            hint = did_you_mean(option, known) or f" The options are {', '.join(known)}."
            raise UsageError(f"there is no option {option!r}.{hint}")
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    given |= {key: in_seconds(given[key]) for key in given.keys() & _SPANS}
    if "env" in given:
        given["env"] = _environments(given["env"])
        given.setdefault("workers", len(given["env"]))
    if "workers" in given:
        given["least_workers"], given["most_workers"] = _workers(given.pop("workers"))
    if isinstance(backoff := given.get("backoff"), list | tuple | range):
        given["backoffs"] = _backoffs(given.pop("backoff"))
    elif backoff is not None:
        given["backoff"] = in_seconds(backoff)
    given |= {key: _exceptions(key, given[key]) for key in given.keys() & {"retry_on", "pause_on"}}
    if given.keys() & {"limit_per_key", "rate_per_key"}:
        given["fair"] = True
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


def _backoffs(waits: Sequence[Any]) -> tuple[float, ...]:
    if not 0 < len(waits) <= MAX_BACKOFFS:
        raise UsageError(f"backoff takes a number, or a list of 1 to {MAX_BACKOFFS:,} of them.")
    for wait in waits:
        check_number("backoff", in_seconds(wait), zero=True)
    return tuple(float(in_seconds(wait)) for wait in waits)


def _exceptions(option: str, given: Any) -> tuple[str, ...]:
    classes = given if isinstance(given, list | tuple | set | frozenset) else [given]
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            raise UsageError(
                f"{option} takes exception classes, such as (ConnectionError, TimeoutError), "
                f"not {each!r:.100}."
            )
    return tuple(map(portable_name, classes))


def _environments(entries: Any) -> tuple[tuple[tuple[str, str], ...], ...]:
    if not (isinstance(entries, list | tuple) and entries) or not all(
        isinstance(entry, Mapping) for entry in entries
    ):
        raise UsageError('env takes a dict for each worker, such as [{"GPU": "0"}, {"GPU": "1"}].')
    for name, value in (pair for entry in entries for pair in entry.items()):
        if not (isinstance(name, str) and name and name.isprintable()) or "=" in name:
            raise UsageError(f"env has {name!r:.100}, which cannot name a variable.")
        if not isinstance(value, str) or storable(value, len(value)) != value:
            raise UsageError(f"env's {name} must be text with no NUL. Convert it with str().")
    return tuple(tuple(entry.items()) for entry in entries)


def _workers(workers: Any) -> tuple[int, int]:
    is_range = isinstance(workers, tuple | list) and len(workers) == 2
    least, most = workers if is_range else (workers, workers)
    check_whole("workers", least, 0 if is_range else 1, MAX_WORKERS)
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
    for option in ("rate", "rate_per_key"):
        if (rate := getattr(spec, option)) is not None:
            check_number(option, rate, zero=False, unit="messages a second")
    for option, most in _WHOLE_OPTIONS.items():
        if (value := getattr(spec, option)) is not None:
            check_whole(option, value, 1, most)
    for option in ("ordered", "fair", "transaction"):
        if not isinstance(value := getattr(spec, option), bool):
            raise UsageError(f"{option} must be True or False, not {value!r:.100}.")
    if spec.env and spec.most_workers > len(spec.env):
        raise UsageError(
            f"workers allows {spec.most_workers}, but env has an entry for only {len(spec.env)}. "
            "Repeat an entry for each worker that may share it."
        )
    if spec.dead_to is not None:
        check_pipe_name(spec.dead_to)
