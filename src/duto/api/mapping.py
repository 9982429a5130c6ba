"""`Pipeline.map`: a job for each input, with a bounded number under way."""

import atexit
import os
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sized
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, Literal

from duto.api.map_inputs import MapInputs
from duto.api.map_runner import MapRunner
from duto.api.sending import Submitter
from duto.blobs import BlobStore
from duto.control import jobs
from duto.control.locator import Locator
from duto.control.outcomes import OutcomeReader, Outcomes, size_of
from duto.errors import DutoError, JobFailed, UsageError
from duto.model.checks import check_pipe_name, check_whole
from duto.model.envelope import MIB, Envelope
from duto.model.jobs import DEFAULT_KEEP_SECONDS, JobRecord, group_of
from duto.model.plan import MAX_WORKERS, Plan
from duto.model.text import counted
from duto.system import clock
from duto.telemetry.progress import progress

NAMED_KEEP_SECONDS = 7 * 24 * 3600
LEAST_AHEAD = 200
MOST_AHEAD = 10_000
"""Inputs that were read, and whose results were not given yet."""
MOST_BUFFERED_BYTES = 64 * MIB
"""Of results that wait for an earlier one."""
FORGET_TOGETHER = 1000
TEND_SECONDS = 0.25


@dataclass(frozen=True)
class MapOptions:
    reply: str | None
    ordered: bool = True
    many: bool = False
    errors: Literal["raise", "return"] = "raise"
    workers: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if self.errors not in ("raise", "return"):
            raise UsageError(f'errors must be "raise" or "return", not {self.errors!r:.100}.')
        if self.workers is not None:
            check_whole("workers", self.workers, 1, MAX_WORKERS)
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise UsageError(f'name must be text such as "tuesday", not {self.name!r:.100}.')


class Mapper:
    """It checks all that it can when it is made, and does the rest as it is iterated."""

    def __init__(
        self,
        locator: Locator,
        plan: Callable[[], Plan],
        pipe: str,
        inputs: Iterable[Any],
        options: MapOptions,
    ) -> None:
        if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes | Mapping):
            raise UsageError(
                f"map takes many inputs, not one {type(inputs).__name__}. Put it in a list."
            )
        keep = NAMED_KEEP_SECONDS if options.name else DEFAULT_KEEP_SECONDS
        submitter = Submitter(locator, check_pipe_name(pipe), options.reply, keep)
        self._options = options
        self._owner = os.getpid()
        self._jobs = submitter.jobs
        self._total = len(inputs) if isinstance(inputs, Sized) else None
        name = options.name and f"{pipe} {options.reply} {options.name}"
        self._inputs = MapInputs(submitter, iter(inputs), name)
        self._runner = MapRunner(locator, plan, pipe, options.workers)
        self._blob_store: BlobStore | None = None
        if options.reply is not None:
            self._blob_store = locator.locate(options.reply).blob_store
        self._ungiven: OrderedDict[str, int] = OrderedDict()
        """The position of each input whose result was not given yet, by its job, in order."""
        self._running: dict[str, None] = {}
        self._outcomes: Outcomes = OrderedDict()
        self._buffered_bytes = self._given = self._failed = 0
        self._to_forget: list[str] = []
        self._ended: deque[tuple[float, int]] = deque()
        """When jobs were found to have ended in the last second, and how many."""

    def results(self, read: Callable[[Envelope], Any]) -> Generator[Any, None, None]:
        with ExitStack() as undo:
            # A generator that is still held at exit would be closed too late to reach the store.
            atexit.register(undo.close)
            undo.callback(atexit.unregister, undo.close)
            undo.callback(self._runner.stop)
            undo.callback(self._leave)
            reader = undo.enter_context(closing(OutcomeReader(self._jobs.url)))
            advance = undo.enter_context(progress("Mapping", may_log=False))
            submitted_at = clock.now()
            while self._ungiven or not self._inputs.is_over:
                has_submitted = self._submit()
                if self._running:
                    self._runner.serve_the_unserved(len(self._running))
                if has_submitted:
                    submitted_at = clock.now()
                elif self._running and not self._has_result():
                    reader.wait(submitted_at, clock.now() + TEND_SECONDS)
                self._note(reader.read(self._to_read()) if self._running else {})
                if self._inputs.is_quick:  # So that workers are busy while the caller is.
                    self._submit()
                while self._has_result():
                    yield self._next_result(read)
                advance(self._given, self._total, self._remark())
            advance(self._given, self._given, self._remark())
            self._inputs.raise_its_error()

    def _submit(self) -> bool:
        """As many as keep the workers busy for a second, going by the last."""
        while self._ended and self._ended[0][0] < clock.now() - 1:
            self._ended.popleft()
        wanted = LEAST_AHEAD + 2 * self._runner.slots + sum(count for _, count in self._ended)
        most = max(MOST_AHEAD, 2 * self._runner.slots)
        room = min(wanted - len(self._running), most - len(self._ungiven))
        if (self._running and room < wanted / 8) or self._buffered_bytes > MOST_BUFFERED_BYTES:
            room = 0
        submitted = self._inputs.submit(room, len(self._running))
        self._ungiven |= submitted
        self._running |= dict.fromkeys(submitted)
        return bool(submitted)

    def _to_read(self) -> list[str]:
        is_full = self._buffered_bytes > MOST_BUFFERED_BYTES
        return [next(iter(self._running))] if is_full else list(self._running)

    def _note(self, outcomes: Outcomes) -> None:
        for id in outcomes:
            del self._running[id]
        self._outcomes |= outcomes
        self._buffered_bytes += sum(map(size_of, outcomes.values()))
        self._ended.append((clock.now(), len(outcomes)))

    def _has_result(self) -> bool:
        if self._options.ordered:
            return next(iter(self._ungiven), None) in self._outcomes
        return bool(self._outcomes)

    def _next_result(self, read: Callable[[Envelope], Any]) -> Any:
        id = next(iter(self._ungiven if self._options.ordered else self._outcomes))
        position, record = self._ungiven.pop(id), self._outcomes.pop(id)
        self._buffered_bytes -= size_of(record)
        self._given += 1
        try:
            bodies = list(map(read, jobs.replies_of(id, record)))
            self._release(id, record)
            return bodies if self._options.many else jobs.only_one(id, bodies)
        except DutoError as error:
            error.add_note(f"It came of input {position:,} of the map, counting from 0.")
            if not isinstance(error, JobFailed) or self._options.errors == "raise":
                raise
            self._failed += 1
            return error.with_traceback(None)

    def _release(self, id: str, record: JobRecord | None) -> None:
        """Nobody else knows the jobs of a map with no name."""
        if self._options.name is None and record is not None:
            self._to_forget.append(group_of(id))
            if self._blob_store is not None:
                self._blob_store.delete(reply.blob for reply in record.replies if reply.blob)
            if len(self._to_forget) >= FORGET_TOGETHER:
                self._forget()

    def _forget(self) -> None:
        forgotten, self._to_forget = self._to_forget, []
        if forgotten:
            self._jobs.call(lambda store: store.forget_jobs(forgotten))

    def _leave(self) -> None:
        if os.getpid() != self._owner:
            return
        if self._ungiven or not self._inputs.is_over:
            self._runner.abort()
        if self._options.name is None:
            left = [*self._ungiven, *self._inputs.unconfirmed]
            with suppress(DutoError):  # What is left expires, and must not hide why it was left.
                if left:
                    self._jobs.cancel(left)
                self._to_forget += map(group_of, left)
                self._forget()

    def _remark(self) -> str:
        failures = f"({counted(self._failed, 'failure')})" if self._failed else ""
        return f"{failures} {self._runner.obstacle}".strip()
