"""A trial call, of which nothing reaches the pipeline's store or its blobs."""

import bdb
import os
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import duto
from duto.api.pipeline import Pipeline
from duto.brokers import SQLITE_PREFIX
from duto.brokers.stores.sqlite import SqliteStore
from duto.cli.terminal import say
from duto.cli.trying.showing import show_outcomes
from duto.errors import UsageError
from duto.loading import user_traceback
from duto.model.plan import FilterSpec, Plan
from duto.model.policy import Failure, Verdict
from duto.model.records import Delivery
from duto.model.text import counted, duration
from duto.worker.caller import Caller
from duto.worker.hop import Hop
from duto.worker.results import Outcome

_OWN_CODE = str(Path(duto.__file__).parent) + os.sep


class _KeepingHop(Hop):
    """It keeps the exception of each failure, for the debugger."""

    def __init__(self, errors: dict[int, BaseException], *arguments: Any) -> None:
        self._errors = errors
        super().__init__(*arguments)

    def _failed(self, error: BaseException) -> Outcome:
        outcome = super()._failed(error)
        self._errors[id(outcome.failure)] = error
        return outcome


def call(
    app: Pipeline,
    plan: Plan,
    spec: FilterSpec,
    deliveries: list[Delivery],
    *,
    post_mortem: bool,
    is_text: bool,
) -> bool:
    """Whether it succeeded."""
    locator, code = app._locator, app._declared.code[spec.name]
    errors: dict[int, BaseException] = {}
    spec = replace(spec, timeout=None)  # It would run out at a breakpoint.
    os.environ.update(spec.env[0] if spec.env else ())
    plan.bodies.loaded = app._declared.types
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="duto-")))
        plan.pipes = {
            pipe: replace(options, blobs=options.blobs and str(folder / "blobs"))
            for pipe, options in plan.pipes.items()
        }
        undo.callback(_tell_of_sends, folder / "duto.db")
        undo.callback(locator.connections.close)
        undo.enter_context(locator.in_sandbox(f"{SQLITE_PREFIX}{folder / 'duto.db'}"))
        try:
            caller = Caller(
                partial(_KeepingHop, errors, plan, spec, code), code, owns_process=False
            )
            with closing(caller):
                outcomes = caller.call(deliveries)
                show_outcomes(plan, spec, outcomes)
                failures = {id(o.failure): o.failure for o in outcomes if o.failure}
                for key, failure in failures.items():
                    _show_failure(spec, failure, errors.get(key), post_mortem, is_text)
        except (KeyboardInterrupt, BrokenPipeError):
            raise
        except BaseException as error:  # From the filter's `__init__` or `close`.
            if isinstance(error, UsageError):
                raise
            _show_error(error, post_mortem)
            return False
    return all(failure.verdict in (Verdict.DEFER, Verdict.PAUSE) for failure in failures.values())


def _show_failure(
    spec: FilterSpec,
    failure: Failure,
    error: BaseException | None,
    post_mortem: bool,
    is_text: bool,
) -> None:
    if failure.verdict in (Verdict.DEFER, Verdict.PAUSE):
        what = "defers its message" if failure.verdict is Verdict.DEFER else "pauses"
        say(f"{spec.name} {what} for {duration(failure.delay)}.")
    elif error is not None and failure.traceback:
        _show_error(error, post_mortem)
    else:
        say(failure.error)
        if is_text and failure.verdict is Verdict.UNFIT and not (spec.of or spec.collects):
            say("BODY was taken as text. Add --json if it is JSON.")


def _show_error(error: BaseException, post_mortem: bool) -> None:
    if isinstance(error, bdb.BdbQuit):
        say("The debugger ended the call.")
        return
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
        frames = frames.tb_next
    say(user_traceback(error.with_traceback(frames)))
    if post_mortem and frames:
        import pdb

        pdb.post_mortem(frames)


def _tell_of_sends(store: Path) -> None:
    if store.exists():
        with closing(SqliteStore(f"{SQLITE_PREFIX}{store}", create=False)) as broker:
            for pipe, depth in broker.depths(broker.pipes()).items():
                if count := depth.ready + depth.delayed:
                    say(f"Discarded {counted(count, 'message')} that it sent to {pipe!r} itself.")
