"""The object on which a user declares filters, and which runs them."""

import sys
from collections.abc import Callable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from duto import loading
from duto.api.declaring import Declarations, FilterOptions
from duto.api.pipe import Pipe
from duto.blobs import location_of
from duto.codecs import Codec
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.loading import body_types as type_loading
from duto.model.checks import check_pipe_name
from duto.model.plan import (
    DEFAULT_GRACE_SECONDS,
    DEFAULT_LEASE_SECONDS,
    PipeOptions,
    Plan,
    RunOptions,
)

if TYPE_CHECKING:
    from duto.control.status import Status
    from duto.control.trace import Trace
    from duto.runner.background import BackgroundRun

T = TypeVar("T")
Code = TypeVar("Code", bound=Callable[..., Any])


class Pipeline:
    """Filters, and the pipes between them. No connection is opened until one is needed.

    `url` defaults to `$DUTO_URL`, and then to `sqlite:///duto.db`. `blobs` is a folder or an
    fsspec URL that holds large bodies.
    """

    def __init__(
        self,
        *,
        name: str = "default",
        url: str | None = None,
        blobs: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise UsageError(f"A pipeline's name must be a line of text, not {name!r:.100}.")
        if not isinstance(url, str | None):
            raise UsageError(f'url must be text such as "sqlite:///duto.db", not {url!r:.100}.')
        self._declared = Declarations()
        self._declaring_modules: dict[str, None] = {}
        self._locator = Locator(
            name,
            url,
            self._declared.pipes,
            blobs=location_of(blobs),
            types=self._declared.types,
            is_read_typed=self._declared.is_read_typed,
        )

    def filter(self, pipe: str, **options: Unpack[FilterOptions]) -> Callable[[Code], Code]:
        """Register a function or class as the reader of `pipe`, and return it unchanged."""
        return self._registrar(pipe, None, options)

    def join(
        self, pipe: str, *, of: str, **options: Unpack[FilterOptions]
    ) -> Callable[[Code], Code]:
        """Register a filter that is called once for each message of `of`, with all its parts."""
        return self._registrar(pipe, check_pipe_name(of), options)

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
            self._declared.add_pipe(name, options)
        if type is not None:
            self._declared.types.add_pipe(name, type)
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
        lease: float = DEFAULT_LEASE_SECONDS,
        grace: float = DEFAULT_GRACE_SECONDS,
    ) -> None:
        """Run the filters until SIGTERM or Ctrl-C or, with `drain`, until no work is left."""
        from duto.runner.foreground import run  # Senders and workers never need the runner.

        loading.refuse_while_importing("app.run()")
        run(self._plan(), RunOptions(drain, _names(only), workers, lease, grace))

    def start(
        self,
        *,
        drain: bool = False,
        only: str | Sequence[str] = (),
        workers: int | None = None,
        lease: float = DEFAULT_LEASE_SECONDS,
        grace: float = DEFAULT_GRACE_SECONDS,
    ) -> "BackgroundRun":
        """As `run`, in a child process. Returns once every filter has loaded."""
        from duto.runner.background import BackgroundRun

        loading.refuse_while_importing("app.start()")
        return BackgroundRun(self._plan(), RunOptions(drain, _names(only), workers, lease, grace))

    def status(self) -> "Status":
        """What `duto status --json` prints."""
        from duto.control.status import read_status

        return read_status(self._locator, self._declared.filters.values())

    def trace(self, message_id: str) -> "Trace":
        """What `duto trace --json` prints. Takes a `dedupe` key too."""
        from duto.control.trace import read_trace

        return self._locator.call(lambda broker: read_trace(broker, message_id))

    def _registrar(
        self, pipe: str, of: str | None, options: FilterOptions
    ) -> Callable[[Code], Code]:
        if callable(pipe):
            raise UsageError('A filter needs the pipe that it reads: @app.filter("PIPE").')
        check_pipe_name(pipe)

        def register(code: Code) -> Code:
            self._declared.add_filter(pipe, of, code, options)
            return code

        return register

    def _note_declaring_module(self) -> None:
        """Workers import it too, although it may hold no filter."""
        caller = sys._getframe(2)
        if caller.f_code.co_name == "<module>":
            self._declaring_modules[caller.f_globals.get("__name__", "")] = None

    def _plan(self) -> Plan:
        bodies = self._declared.check()
        type_loading.locate(bodies, self, self._declaring_modules)
        plan = self._locator.plan(list(self._declared.filters.values()))
        plan.bodies = bodies
        plan.code = {
            name: loading.locate(code, self, name) for name, code in self._declared.code.items()
        }
        return plan


def _names(only: str | Sequence[str]) -> list[str]:
    return [only] if isinstance(only, str) else list(only)
