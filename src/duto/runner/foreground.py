"""A run that owns its process's signals, and says what it does."""

import gc
import logging
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

from duto import logs
from duto.plan import Plan, RunOptions
from duto.runner.runner import Result, Runner

log = logging.getLogger("duto")

SWITCH_SECONDS = 0.001
COLLECT_AFTER_OBJECTS = 50_000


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
        # The broker's thread gives up the GIL at each statement, and must not wait long for it.
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)
        # A round's many lists hold no cycles, and looking for some would take a tenth of the time.
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(COLLECT_AFTER_OBJECTS)
        return runner.run(on_start)
