"""Building a filter, and calling it from plain code, each time in a context of its own."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from duto.loading.signatures import function_of, is_async
from duto.model.records import Delivery
from duto.system import forks
from duto.worker.current import current_host
from duto.worker.failures import Refused
from duto.worker.hop import Hop
from duto.worker.layers import current_db
from duto.worker.loop import EventLoop, Job, thread_pool
from duto.worker.results import Outcome

_NESTED_LOOP = re.compile("from a running event loop|another loop is running|is already running")


class Caller:
    """With `owns_process`, no Ctrl-C can arrive, and the thread's event loop is the filter's."""

    def __init__(
        self,
        build: Callable[[], Hop],
        code: Any,
        *,
        owns_process: bool,
        loop: EventLoop | None = None,
    ) -> None:
        """Filters that share a process share its `loop`, which is then for its owner to close."""
        self.loop = loop or EventLoop(owns_process=owns_process)
        self._close_loop = self.loop.close if loop is None else lambda: None
        self.context = copy_context()
        """What the import and `__init__` have set. Each call gets a copy."""
        self.on_await: Callable[[], None] = lambda: None
        """Called when a filter that is not declared async turns out to be."""
        build = partial(_build, build)
        try:
            self.hop = self._build_in_loop(build) if _needs_loop(code) else self.context.run(build)
            self.hop.loop = self.loop
            self.context.run(partial(self.hop.attach, is_worker=owns_process))
        except BaseException:
            self._close_loop()
            raise
        self.context.run(current_host.set, self.hop)
        self.hop.run_in_loop = self._run_in_loop
        if owns_process:
            self.hop.interrupts = ()

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.hop.spec.is_async:
            if self.hop.is_in_django_test:
                from duto.worker.django_requests import on_this_thread

                return self.context.copy().run(on_this_thread, self.hop, deliveries)
            return self.loop.run(partial(self.hop.call_async, deliveries), self.context.copy())
        return self.context.copy().run(self.hop.call, deliveries)

    def call_all(self, calls: list[list[Delivery]]) -> list[list[Outcome]]:
        """As many at once as the filter's `concurrency` allows."""
        spec = self.hop.spec
        # A test's connection belongs to its thread, and may have the database's only lock.
        if spec.concurrency == 1 or not calls or spec.transaction or self.hop.is_in_django_test:
            return list(map(self.call, calls))
        if spec.is_async:
            jobs = [partial(self.hop.call_async, deliveries) for deliveries in calls]
            return self.loop.run_all(jobs, self.context, spec.concurrency)
        threads = thread_pool(spec.concurrency)
        try:
            return self.loop.wait(lambda: list(threads.map(self.call, calls)))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        try:
            if inspect.isawaitable(closing := self.context.run(self.hop.close)):
                self.loop.run(lambda: closing, self.context)
        finally:
            self._close_loop()

    def _run_in_loop(self, job: Job[list[Outcome]]) -> list[Outcome]:
        if current_db.get() is not None:
            raise Refused(
                "The filter has transaction=True and gave something to await, but is not declared "
                "async. Write it, and any decorator's wrapper, with `async def`."
            )
        self.on_await()
        return self.loop.run(job, copy_context())

    def _build_in_loop(self, build: Callable[[], Hop]) -> Hop:
        """Async clients expect to be created inside the loop that will use them."""

        async def in_task() -> Hop:
            with _nested_runs_allowed():
                return build()

        try:
            return self.loop.run(in_task, self.context)
        except RuntimeError as error:
            if not _NESTED_LOOP.search(str(error)):
                raise
        return self.context.run(build)  # Its `__init__` runs a loop by some other means.


def _build(build: Callable[[], Hop]) -> Hop:
    with forks.ending_children():
        return build()


def _needs_loop(code: Any) -> bool:
    """Only a call can show whether a plain wrapper of an async method is async itself."""
    return is_async(code) or (inspect.isclass(code) and is_async(inspect.unwrap(function_of(code))))


@contextmanager
def _nested_runs_allowed() -> Iterator[None]:
    """`asyncio.run` refuses a thread whose loop is running, so give it another thread."""
    import asyncio

    run, loop = asyncio.run, asyncio.get_running_loop()

    def run_beside(*arguments: Any, **keywords: Any) -> Any:
        if asyncio._get_running_loop() is not loop:
            return run(*arguments, **keywords)
        with thread_pool(1) as thread:
            return thread.submit(copy_context().run, run, *arguments, **keywords).result()

    asyncio.run = run_beside
    try:
        yield
    finally:
        if asyncio.run is run_beside:
            asyncio.run = run
