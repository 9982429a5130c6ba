"""A run that owns its process's signals, and says what it does."""

import logging
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack

from duto import logs
from duto.plan import Plan, RunOptions
from duto.runner.runner import Result, Runner

log = logging.getLogger("duto")


def run(plan: Plan, options: RunOptions) -> Result:
    return supervise(Runner(plan, options), options.log_format)


def supervise(
    runner: Runner, log_format: str, on_start: Callable[[], None] = lambda: None
) -> Result:
    with ExitStack() as undo:
        if handler := logs.show(log, log_format):
            undo.callback(log.removeHandler, handler)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                before = signal.signal(number, lambda *_: runner.request_stop())
                undo.callback(signal.signal, number, before)
        return runner.run(on_start)
