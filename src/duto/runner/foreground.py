"""A run that owns its process's signals, and says what it does."""

import gc
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack

from duto.errors import explaining_shortage
from duto.model.plan import Plan, RunOptions
from duto.system.descriptors import fill_standard_descriptors
from duto.system.imports import standard_modules
from duto.system.signals import stopping_by
from duto.telemetry import logs

with standard_modules():  # `app.run()` imports this after the user's own modules.
    from duto.runner.runner import Result, Runner

log = logging.getLogger("duto")

SWITCH_SECONDS = 0.001
COLLECT_AFTER_OBJECTS = 50_000
LEAST_RECURSION_LIMIT = 1000


def run(
    plan: Plan,
    options: RunOptions,
    give_stop: Callable[[Callable[[], None]], object] = lambda _: None,
) -> Result:
    """`give_stop` is handed a function that does what a signal would."""
    with explaining_shortage():
        fill_standard_descriptors()
        runner = Runner(plan, options)
        give_stop(runner.request_stop)
        return supervise(runner, options)


def supervise(
    runner: Runner, options: RunOptions, on_start: Callable[[], object] = lambda: None
) -> Result:
    with ExitStack() as undo:
        undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(max(sys.getrecursionlimit(), LEAST_RECURSION_LIMIT))
        logs.shield(log)
        if handler := logs.show(log, options.log_format):
            undo.callback(log.removeHandler, handler)
            handler.setLevel(logging.WARNING if options.is_quiet else logging.NOTSET)
        undo.enter_context(stopping_by(runner.request_stop))
        # The broker's thread gives up the GIL at each statement, and must not wait long for it.
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)
        # A round's many lists hold no cycles, and looking for some would take a tenth of the time.
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(COLLECT_AFTER_OBJECTS)
        return runner.run(on_start)
