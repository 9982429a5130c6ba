"""What a test holds while it is in a sandbox."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from duto.api import attaching
from duto.api.dead import DeadLetter
from duto.api.pipeline import Pipeline
from duto.brokers.stores.sqlite import SqliteStore
from duto.codecs import BodyError, decode
from duto.errors import MAX_SECONDS, UsageError
from duto.loading.attachments import Attached
from duto.model.checks import check_pipe_name
from duto.model.envelope import Envelope
from duto.model.plan import PipeOptions
from duto.testing.trial import Trial
from duto.worker.caller import Caller
from duto.worker.hop import Hop
from duto.worker.loop import EventLoop

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """What the pipes hold once no work is left."""

    outputs: dict[str, list[Any]]
    """The bodies in each pipe that no filter reads."""
    dead: list[DeadLetter]


class Sandbox:
    """Made by `duto.testing.sandbox`."""

    def __init__(self, app: Pipeline, url: str, undo: ExitStack) -> None:
        self._app, self._url, self._undo = app, url, undo
        # To this one, every delay has passed.
        self._future = SqliteStore(url, create=True, clock=lambda: time.time() + 2 * MAX_SECONDS)
        undo.callback(self._future.close)
        self._future.format()  # Creates the file, for those who only read it.
        self._trial: Trial | None = None
        self._thread: ThreadPoolExecutor | None = None

    def sent(self, pipe: str) -> list[Any]:
        """The bodies that wait in a pipe, delayed ones too, oldest first."""
        self._require_open()
        self._app._locator.collect_committed()
        waiting = sorted(self._future.peek(check_pipe_name(pipe)), key=attrgetter("sent_at"))
        return [self._body(pipe, envelope) for envelope in waiting]

    def drain(self) -> Result:
        """Run the filters until no work is left. Delays and back-offs pass at once."""
        self._require_open()
        if self._trial is None and self._thread is None and _is_loop_running():
            self._thread = self._undo.enter_context(ThreadPoolExecutor(1))
        self._beside_any_loop(self._drain)
        declared = self._app._declared
        unread = sorted({*declared.pipes, *self._future.pipes()} - declared.filters.keys())
        outputs = {p: [self._body(p, each) for each in self._future.peek(p)] for p in unread}
        read = [spec.pipe for spec in declared.filters.values() if not spec.collects]
        return Result(outputs, [letter for pipe in read for letter in self._app.pipe(pipe).dead()])

    def _beside_any_loop(self, work: Callable[[], T]) -> T:
        """Async filters need a loop of their own, so in an async test they get a thread too."""
        if self._thread is None:
            return work()
        return self._thread.submit(copy_context().run, work).result()

    def _drain(self) -> None:
        self._trial = self._trial or self._build()
        self._trial.drain()

    def _build(self) -> Trial:
        declared, locator, hooks = self._app._declared, self._app._locator, self._app._hooks
        plan = locator.plan(list(declared.filters.values()))
        plan.bodies = declared.check()
        plan.bodies.loaded = declared.types
        plan.attachments = attaching.attachments_of(locator, hooks, plan.filters)
        assert plan.attachments is not None
        plan.attachments.is_in_test = True
        database = locator.database
        if database is not None and any(spec.transaction for spec in plan.filters):
            database = database.for_own_loop()
        plan.attachments.loaded = Attached(hooks, database)
        trial, loop = Trial(plan, locator.collect_committed), EventLoop(owns_process=False)
        self._at_end(trial.store.close)
        self._at_end(loop.close)
        if database is not None:
            self._at_end(database.close)
            if database is not locator.database:
                self._at_end(partial(loop.run, database.dispose, copy_context()))
        for spec in plan.filters:
            code = declared.code[spec.name]
            caller = Caller(partial(Hop, plan, spec, code), code, owns_process=False, loop=loop)
            self._at_end(caller.close)
            trial.add(spec, caller)
        return trial

    def _at_end(self, close: Callable[[], object]) -> None:
        self._undo.callback(self._beside_any_loop, close)

    def _require_open(self) -> None:
        if self._app._locator.sandbox != self._url:
            raise UsageError("This sandbox has ended, or another is open. Use it in its own block.")

    def _body(self, pipe: str, envelope: Envelope) -> Any:
        declared = self._app._declared
        format = declared.pipes.get(pipe, PipeOptions()).format
        try:
            decoder = declared.types.decoder(pipe, format)
            return decoder(envelope.body, envelope.content_type, envelope.hint)
        except BodyError:
            return decode(envelope.body, envelope.content_type, format, envelope.hint)


def _is_loop_running() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False
