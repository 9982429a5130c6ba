"""Ending a process in which users' code has left threads or child processes running."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn

from duto.system import clock

SERVICE_SECONDS = 1.0
"""The wait for threads that were started as the code loaded, which seldom mean to end."""
TASK_SECONDS = 8.0
"""The wait for all others. It is within the time that a runner gives a worker to close."""


def exit_now(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(code)


def exit_soon(code: int, services: Collection[threading.Thread]) -> NoReturn:
    """Exit as Python does, `atexit` handlers included, but with a bound on its waiting."""
    if _awaited_threads():
        finish = _finisher(code)
        # Not a daemon, so that Python cannot begin to run the handlers at the same time.
        threading.Thread(target=_outwait, args=(services, finish), name="duto-exit").start()
    if (children := sys.modules.get("multiprocessing.process")) and children.active_children():
        # The exit handler of multiprocessing would join them for ever.
        timer = threading.Timer(
            TASK_SECONDS, lambda: [p.kill() for p in children.active_children()]
        )
        timer.daemon = True
        timer.start()
    sys.exit(code)


def _awaited_threads() -> list[threading.Thread]:
    ours = (threading.main_thread(), threading.current_thread())
    return [thread for thread in threading.enumerate() if not thread.daemon and thread not in ours]


def _outwait(services: Collection[threading.Thread], finish: Callable[[], None]) -> None:
    began = clock.now()
    while threads := _awaited_threads():
        patience = max(SERVICE_SECONDS if t in services else TASK_SECONDS for t in threads)
        if clock.now() - began > patience:
            return finish()
        with suppress(RuntimeError):  # It is still starting.
            threads[0].join(0.02)
    return None


def _finisher(code: int) -> Callable[[], None]:
    """A function by which another thread runs the exit handlers and ends the process."""
    once = threading.Lock()

    def finish(*_: object) -> None:
        if once.acquire(blocking=False):
            atexit._run_exitfuncs()
            exit_now(code)

    if sys.platform == "win32":
        return finish
    else:  # noqa: RET505 - for the type checker.
        # Handlers expect the main thread, and only a signal can end its wait for the others.
        signal.signal(signal.SIGURG, finish)

        def interrupt_main_thread() -> None:
            os.kill(os.getpid(), signal.SIGURG)  # Not to a thread's id, which gevent makes up.
            threading.Event().wait(SERVICE_SECONDS)
            finish()

        return interrupt_main_thread
