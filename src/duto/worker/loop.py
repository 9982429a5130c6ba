"""A filter's event loop. It is made when first needed, and then runs whenever its thread waits."""

import threading
import warnings
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from duto.system.imports import standard_modules

T = TypeVar("T")
Job = Callable[[], Awaitable[T]]
Then = Callable[[Any, BaseException | None], None]
"""Takes what a job returned, and what it raised."""

CANCEL_SECONDS = 2.0
"""How long a task has to give way to its cancellation."""


class EventLoop:
    """It keeps no task of its own, so a filter may cancel them all, or stop the loop."""

    def __init__(self, *, owns_process: bool) -> None:
        self._owns_process = owns_process
        self._owner = threading.get_ident()
        self._loop: Any = None
        self._making = threading.Lock()
        self._news = threading.Event()
        self._tasks: set[Any] = set()  # The loop itself holds tasks only weakly.
        self._helper: Any = None

    @property
    def exists(self) -> bool:
        return self._loop is not None and not self._loop.is_closed()

    def get(self) -> Any:
        with self._making:
            if not self.exists:
                self._loop = self._make()
                self._news.set()
            return self._loop

    def run(self, job: Job[T], context: Context) -> T:
        """Await a job in a task. In any thread but the owner's, the owner must be in `wait`."""
        loop, ending = self.get(), _Ending()
        if threading.get_ident() == self._owner:

            def stop(value: Any, error: BaseException | None) -> None:
                ending(value, error)
                loop.stop()

            self.start(job, context, stop)
            self._spin(ending)
        else:
            has_ended = threading.Event()

            def wake(value: Any, error: BaseException | None) -> None:
                ending(value, error)
                has_ended.set()

            loop.call_soon_threadsafe(self.start, job, context, wake)
            has_ended.wait()
        result: T = ending.result()
        return result

    def run_all(self, jobs: Sequence[Job[T]], context: Context, at_once: int) -> list[T]:
        """In the owner's thread. Each job gets a copy of the context."""
        loop, ending = self.get(), _Ending()
        unstarted = iter(enumerate(jobs))
        results: dict[int, T] = {}

        def start(count: int) -> None:
            for index, job in islice(unstarted, count):
                self.start(job, context.copy(), partial(note, index))

        def note(index: int, value: T, error: BaseException | None) -> None:
            results[index] = value
            if error is not None or len(results) == len(jobs):
                ending(None, error)
                loop.stop()
            elif not ending:
                start(1)

        start(at_once)
        self._spin(ending)
        ending.result()
        return [results[index] for index in range(len(jobs))]

    def start(self, job: Job[Any], context: Context, then: Then) -> None:
        """In the owner's thread."""
        has_begun = False

        async def work() -> None:
            nonlocal has_begun
            has_begun = True
            try:
                value = await job()
            except BaseException as error:
                then(None, error)
            else:
                then(value, None)

        def forget(task: Any) -> None:
            self._tasks.discard(task)
            if not has_begun:  # Other code cancelled it.
                self.start(job, context, then)

        task = self._loop.create_task(work(), context=context)
        self._tasks.add(task)
        task.add_done_callback(forget)

    def wait(self, blocking: Callable[[], T]) -> T:
        """Call a function in another thread, and run the loop meanwhile, once there is one."""
        if self._helper is None:
            self._helper = thread_pool(1)
        ending = _Ending()

        def stop(future: Any) -> None:
            ending(future, None)
            self._loop.stop()

        def announce(future: Any) -> None:
            with self._making:
                if self.exists:
                    self._loop.call_soon_threadsafe(stop, future)
                else:
                    ending(future, None)
                    self._news.set()

        self._helper.submit(blocking).add_done_callback(announce)
        while not (ending or self.exists):
            self._news.wait()
            self._news.clear()
        self._spin(ending)
        result: T = ending.result().result()
        return result

    def close(self) -> None:
        if self._helper is not None:
            self._helper.shutdown(wait=False)
        if self.exists:
            try:
                self.run(_end_other_tasks, Context())
            finally:
                self._loop.close()

    def _spin(self, ending: "_Ending") -> None:
        while not ending:
            try:
                self._loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                # A task raised it, and whoever awaits that task gets it too.
                if isinstance(error, KeyboardInterrupt) and not self._owns_process:
                    raise

    def _make(self) -> Any:
        with standard_modules():
            import asyncio  # Slow to import, and most workers never need it.
            import concurrent.futures.thread  # noqa: F401 - asyncio would import it later.

        if not self._owns_process or threading.get_ident() != self._owner:
            return asyncio.new_event_loop()
        # The user's file may have set a loop, and bound clients or tasks to it.
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
            if not (loop := asyncio.get_event_loop()).is_closed() and not loop.is_running():
                return loop
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        return loop


class _Ending(list[tuple[Any, BaseException | None]]):
    """Empty until a job has ended."""

    def __call__(self, value: Any, error: BaseException | None) -> None:
        self.append((value, error))

    def result(self) -> Any:
        value, error = self[0]
        if error is not None:
            raise error
        return value


def thread_pool(size: int) -> Any:
    with standard_modules():
        from concurrent.futures import ThreadPoolExecutor  # Slow to import.

    return ThreadPoolExecutor(size)


async def _end_other_tasks() -> None:
    import asyncio

    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=CANCEL_SECONDS)
    await asyncio.get_running_loop().shutdown_asyncgens()
