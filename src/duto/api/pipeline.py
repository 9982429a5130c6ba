"""The object on which a user declares filters, and which runs them."""

import inspect
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import tzinfo
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Never, TypeVar, Unpack, overload

from duto import loading
from duto.api import attaching
from duto.api.declaring import Declarations, FilterOptions
from duto.api.job import Job, reply_reader
from duto.api.pipe import Pipe
from duto.api.sources import watch_source
from duto.blobs import location_of
from duto.codecs import Codec, Encoder
from duto.control import actions, jobs
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.loading import body_types as type_loading
from duto.loading import interactive
from duto.loading.attachments import PICKLED, Attached
from duto.loading.signatures import signature_of
from duto.model.checks import Seconds, check_pipe_name, in_seconds
from duto.model.plan import (
    DEFAULT_GRACE_SECONDS,
    DEFAULT_LEASE_SECONDS,
    CodeRef,
    PipeOptions,
    Plan,
    RunOptions,
)
from duto.model.reports import RunReport
from duto.model.schedules import Schedule
from duto.model.sources import MAX_CURSOR_BYTES, Cursor, SourceSpec

if TYPE_CHECKING:
    from duto.control.explanation import Explanation
    from duto.control.status import Status
    from duto.control.trace import Trace
    from duto.database.base import Database
    from duto.runner.background import BackgroundRun

T = TypeVar("T")
Code = TypeVar("Code", bound=Callable[..., Any])


class Pipeline:
    """Filters, and the pipes between them. No connection is opened until one is needed.

    `url` defaults to `$DUTO_URL`, and then to `sqlite:///duto.db`. `blobs` is a folder or an
    fsspec URL that holds large bodies. `database` is the application's own, for `transaction=True`
    and `connection=`: a SQLAlchemy engine, "django", or a function that opens a connection.
    """

    def __init__(
        self,
        *,
        name: str = "default",
        url: str | None = None,
        blobs: str | PathLike[str] | None = None,
        database: object = None,
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise UsageError(f"A pipeline's name must be a line of text, not {name!r:.100}.")
        if not isinstance(url, str | None):
            raise UsageError(f'url must be text such as "sqlite:///duto.db", not {url!r:.100}.')
        self._declared = Declarations()
        self._hooks: list[Callable[..., Any]] = []
        self._declaring_modules: dict[str, None] = {}
        self._locator = Locator(
            name,
            url,
            self._declared.pipes,
            filters=self._declared.filters,
            blobs=location_of(blobs),
            types=self._declared.types,
            is_read_typed=self._declared.is_read_typed,
            database=_database(database),
        )

    def filter(self, pipe: str, **options: Unpack[FilterOptions]) -> Callable[[Code], Code]:
        """Register a function or class as the reader of `pipe`, and return it unchanged."""
        add = partial(self._declared.add_filter, _checked_pipe(pipe, "filter"), None)
        return _decorator(add, options)

    def join(
        self, pipe: str, *, of: str, **options: Unpack[FilterOptions]
    ) -> Callable[[Code], Code]:
        """Register a filter that is called once for each message of `of`, with all its parts."""
        add = partial(self._declared.add_filter, _checked_pipe(pipe, "join"), check_pipe_name(of))
        return _decorator(add, options)

    def collect(
        self,
        pipe: str,
        *,
        size: int = 1000,
        wait: Seconds = 5.0,
        by_key: bool = False,
        **options: Unpack[FilterOptions],
    ) -> Callable[[Code], Code]:
        """Register a filter that is called with a `Batch` of the messages of `pipe`.

        A batch closes at `size` messages, or `wait` seconds after its first. Its members and its
        id are then fixed, and it fails, dies and is retried as one.
        """
        pipe, seconds = _checked_pipe(pipe, "collect"), in_seconds(wait)
        add = partial(self._declared.add_collect, pipe, size, seconds, by_key)
        return _decorator(add, options)

    def source(
        self,
        *misplaced: Never,
        every: Seconds | None = None,
        cron: str | None = None,
        tz: str | tzinfo = "UTC",
        missed: Literal["last", "all", "skip"] = "last",
        **options: Unpack[FilterOptions],
    ) -> Callable[[Code], Code]:
        """Register a filter that is called on a schedule, or with no schedule once.

        It may take a `Tick`, whose cursor is committed together with its outputs. `missed` says
        which of the ticks that were due during downtime are run.
        """
        if misplaced:
            raise UsageError('A source reads no pipe. Write @app.source(to="PIPE", every=60).')
        schedule = Schedule(in_seconds(every), cron, str(tz), missed)
        return _decorator(partial(self._declared.add_source, SourceSpec(schedule)), options)

    def watch(
        self,
        pattern: str | PathLike[str],
        *,
        rows: bool = False,
        settle: Seconds = 2.0,
        file_format: str | None = None,
        encoding: str = "utf-8",
        **options: Unpack[FilterOptions],
    ) -> None:
        """Send the `Path` of each file that matches, or with `rows` its records, to `to`.

        A file is sent once for each size and modification time that it keeps for `settle` seconds.
        """
        from duto.worker.watching import Watcher

        if not options.get("to"):
            raise UsageError('watch needs the pipe that it sends to: to="PIPE".')
        name, source = watch_source(pattern, in_seconds(settle), rows, file_format, encoding)
        options["name"] = options.get("name") or name
        in_cell = interactive.is_cell(sys._getframe(1))
        self._declared.add_source(source, Watcher, options, in_cell=in_cell)

    def around(self, hook: Code) -> Code:
        """Register a generator, sync or async, that is run around every call of every filter.

        It takes the call's `Message`, and yields once. The call's exception is raised there.
        """
        if not (inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook)):
            raise UsageError(
                f"@app.around takes a generator function, and {getattr(hook, '__name__', hook)!r} "
                "is none. Put one `yield` where the call is to run, and use no other decorator."
            )
        try:
            signature_of(hook).bind(None)
        except TypeError:
            raise UsageError(f"Hook {hook.__name__!r} must take one value, the message.") from None
        if interactive.is_cell(sys._getframe(1)):  # Running a cell again replaces its hook.
            self._hooks[:] = [each for each in self._hooks if each.__name__ != hook.__name__]
        self._hooks.append(hook)
        self._note_declaring_module()
        return hook

    @overload
    def pipe(
        self,
        name: str,
        *,
        type: type[T],
        capacity: int | None = None,
        format: str | None = None,
        url: str | None = None,
    ) -> Pipe[T]: ...

    @overload
    def pipe(
        self,
        name: str,
        *,
        type: object = None,
        capacity: int | None = None,
        format: str | None = None,
        url: str | None = None,
    ) -> Pipe[Any]: ...

    def pipe(
        self,
        name: str,
        *,
        type: object = None,
        capacity: int | None = None,
        format: str | None = None,
        url: str | None = None,
    ) -> Pipe[Any]:
        """Declare a pipe's options or, with none, look it up.

        With a `type`, every send is checked against it, and `receive` gives bodies of that type.
        """
        check_pipe_name(name)
        if (options := PipeOptions(capacity, format, url)) != PipeOptions():
            self._declared.add_pipe(name, options, in_cell=interactive.is_cell(sys._getframe(1)))
        if type is not None:
            in_cell = interactive.is_cell(sys._getframe(1))
            self._declared.types.add_pipe(name, type, may_replace=in_cell)
            self._note_declaring_module()
        return Pipe(name, self._locator)

    def codec(
        self, cls: type[T], /, *, encode: Callable[[T], Any], decode: Callable[[Any], T]
    ) -> None:
        """Let a class and its subclasses travel, as the bytes or the value that `encode` gives."""
        self._declared.types.add_codec(Codec(cls, encode, decode))
        self._note_declaring_module()

    def run(
        self,
        *,
        drain: bool = False,
        only: str | Sequence[str] = (),
        workers: int | None = None,
        lease: Seconds = DEFAULT_LEASE_SECONDS,
        grace: Seconds = DEFAULT_GRACE_SECONDS,
    ) -> RunReport:
        """Run the filters until SIGTERM or Ctrl-C or, with `drain`, until no work is left.

        The report's `dead` tells whether any message died.
        """
        from duto.runner.foreground import run  # Senders and workers never need the runner.

        loading.refuse_while_importing("app.run()")
        return run(self._plan(), _run_options(drain, only, workers, lease, grace)).report

    def start(
        self,
        *,
        drain: bool = False,
        only: str | Sequence[str] = (),
        workers: int | None = None,
        lease: Seconds = DEFAULT_LEASE_SECONDS,
        grace: Seconds = DEFAULT_GRACE_SECONDS,
    ) -> "BackgroundRun":
        """As `run`, in a child process. Returns once every filter has loaded."""
        from duto.runner.background import BackgroundRun

        loading.refuse_while_importing("app.start()")
        return BackgroundRun(self._plan(), _run_options(drain, only, workers, lease, grace))

    def map(
        self,
        pipe: str,
        inputs: Iterable[Any],
        *,
        reply: str | None = None,
        ordered: bool = True,
        many: bool = False,
        errors: Literal["raise", "return"] = "raise",
        workers: int | None = None,
        name: str | None = None,
    ) -> Generator[Any, None, None]:
        """Submit each input to `pipe`, and yield its `result()`, or with `many` its `results()`.

        It runs the filters that no live runner serves, on a budget of `workers`. With
        `errors="return"`, a `JobFailed` is yielded and not raised. Leaving the loop cancels the
        rest, unless the map has a `name`: a repeat with that name then redoes no finished input.
        """
        from duto.api.mapping import MapOptions, Mapper

        loading.refuse_while_importing("app.map()")
        options = MapOptions(reply, ordered, many, errors, workers, name)
        mapper = Mapper(self._locator, self._plan, pipe, inputs, options)
        return mapper.results(reply_reader(self._locator, reply or pipe))

    def job(self, id: str) -> Job:
        """The job with this id, whichever process submitted it."""
        return Job(id, jobs.find(self._locator, id))

    def pause(self, name: str) -> None:
        """Stop a filter from starting calls, in every runner. Running ones finish."""
        actions.set_paused(self._locator, name, True)

    def resume(self, name: str) -> None:
        """Undo a pause. A filter that holds for an outage probes at once."""
        actions.set_paused(self._locator, name, False)

    def scale(self, name: str, workers: int | Literal["auto"] | None) -> None:
        """Set a filter's workers in each runner, whatever its code says. "auto" undoes that."""
        actions.set_scale(self._locator, name, None if workers == "auto" else workers)

    def tick(self, name: str) -> str:
        """Have a source called now, besides its schedule. Returns the id of the tick's message."""
        return actions.request_tick(self._locator, name)

    def reset(self, name: str, *, cursor: object = None) -> None:
        """Set a source's cursor. A `watch` then forgets which files it has sent."""
        encode = Encoder(None, MAX_CURSOR_BYTES, self._declared.types.codecs, None, True)
        actions.reset_cursor(self._locator, name, Cursor(*encode(cursor)))

    def explain(self, *, what_if: Mapping[str, int] | None = None) -> "Explanation":
        """What `duto explain --json` prints. `what_if` gives workers by a filter's name."""
        from duto.control.explanation import read_explanation

        return read_explanation(self._locator, what_if or {})

    def close(self) -> None:
        """Close the connections that are not in use. Any later call opens what it needs."""
        from duto.api.waiting import waiter_for

        self._locator.connections.close()
        if self._locator.database is not None:
            self._locator.database.close()
        for url in self._locator.urls:
            waiter_for(url).close()

    def status(self) -> "Status":
        """What `duto status --json` prints."""
        from duto.control.status import read_status

        return read_status(self._locator)

    def trace(self, message_id: str) -> "Trace":
        """What `duto trace --json` prints. Takes a `dedupe` key too."""
        from duto.control.trace import read_trace

        return self._locator.call(lambda broker: read_trace(broker, message_id))

    def _note_declaring_module(self) -> None:
        """Workers import it too, although it may hold no filter."""
        caller = sys._getframe(2)
        if caller.f_code.co_name == "<module>" or interactive.is_cell(caller):
            self._declaring_modules[caller.f_globals.get("__name__", "")] = None

    def _plan(self) -> Plan:
        bodies = self._declared.check()
        plan = self._locator.plan(list(self._declared.filters.values()))
        plan.bodies, unimportable = bodies, {}
        for name, code in self._declared.code.items():
            if found := self._locate(name, code):
                plan.code[name] = found
            else:
                unimportable[name] = code
        if wanted := attaching.attachments_of(self._locator, self._hooks, plan.filters):
            plan.attachments = wanted
            has_code = wanted.hooks or wanted.database == "in code"
            if has_code and self._is_only_in_cells():
                unimportable[PICKLED] = Attached(self._hooks, self._locator.database)
            attaching.locate(plan, wanted, self, self._declaring_modules)
            if wanted.database and not wanted.is_sandboxed:
                attaching.add_relay(plan)
        has_types = bool(bodies.codecs or bodies.typed_pipes)
        types_are_in_cells = (
            has_types and interactive.is_interactive() and ("__main__" in self._declaring_modules)
        )
        if unimportable or types_are_in_cells:
            bodies.pickled = interactive.dump(unimportable, self._declared.types)
        else:
            type_loading.locate(bodies, self, self._declaring_modules)
        return plan

    def _is_only_in_cells(self) -> bool:
        """Whether no worker could import the pipeline with all its hooks."""
        if not interactive.is_interactive():
            return False
        with suppress(UsageError):
            loading.locate(None, self, "")
            return "__main__" in self._declaring_modules
        return True

    def _locate(self, name: str, code: Any) -> CodeRef | None:
        """`None` for a filter that only a notebook or the prompt has."""
        if name in self._declared.from_cells:
            return None
        try:
            return loading.locate(code, self, name)
        except UsageError:
            if interactive.holds(self):
                return None
            raise


def _database(source: object) -> "Database | None":
    if source is None:
        return None
    from duto.database import database_of

    return database_of(source)


def _checked_pipe(pipe: str, method: str) -> str:
    if callable(pipe):
        raise UsageError(f'A filter needs the pipe that it reads: @app.{method}("PIPE").')
    return check_pipe_name(pipe)


def _decorator(add: Callable[..., None], options: FilterOptions) -> Callable[[Code], Code]:
    def register(code: Code) -> Code:
        add(code, options, in_cell=interactive.is_cell(sys._getframe(1)))
        return code

    return register


def _run_options(
    drain: bool, only: str | Sequence[str], workers: int | None, lease: Seconds, grace: Seconds
) -> RunOptions:
    names = [only] if isinstance(only, str) else list(only)
    return RunOptions(drain, names, workers, in_seconds(lease), in_seconds(grace))
