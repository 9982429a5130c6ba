"""The signals that Duto relies on, whatever users' code has done with them."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_STOPS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGBREAK")]
"""The last is Ctrl-Break on Windows, which reaches every process of a console."""

_in_forks: dict[int, Any] = {}
"""The handlers that a child of a worker gets back."""


@contextmanager
def stopping_by(request_stop: Callable[[], None]) -> Iterator[None]:
    """For a runner. Python lets only the main thread handle signals."""
    handlers: dict[int, Any] = dict.fromkeys(_STOPS, lambda *_: request_stop())
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            if sys.platform != "win32":
                # Otherwise a dead worker's exit code is lost, or a write to it ends the runner.
                handlers |= {signal.SIGCHLD: signal.SIG_DFL, signal.SIGPIPE: signal.SIG_IGN}
            for number, handler in handlers.items():
                # None stands for a handler that C code set, which Python cannot put back.
                undo.callback(
                    signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL
                )
            if sys.platform != "win32":
                mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
                undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def leave_stops_to_parent() -> None:
    """For a worker, since a service manager signals every process."""
    if not _in_forks and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_restore)
    for number in _STOPS:
        if (before := signal.signal(number, _ignore)) is not _ignore:
            _in_forks[number] = before or signal.SIG_DFL


def _ignore(*_: object) -> None:
    """A handler, unlike SIG_IGN, ends at exec."""


def _restore() -> None:
    for number, handler in _in_forks.items():
        if signal.getsignal(number) is _ignore:
            signal.signal(number, handler)
