"""What an exception from a filter means for its message. No method of it is trusted."""

import traceback
from collections.abc import Iterator
from contextlib import suppress

from duto.codecs import BodyError
from duto.errors import Defer, Pause, Reject, descriptor_shortage
from duto.loading import class_name, is_among_classes, user_traceback
from duto.model.envelope import MAX_ERROR_CHARACTERS
from duto.model.plan import FilterSpec
from duto.model.policy import Failure, Verdict
from duto.model.text import storable

MAX_TRACEBACK_CHARACTERS = 20_000


class Refused(Exception):
    """Duto's own verdict that no retry could help."""


def failure_of(error: BaseException, spec: FilterSpec) -> Failure:
    with suppress(BaseException):
        return _judge(error, spec)
    verdict = Verdict.REJECT if issubclass(type(error), Reject) else Verdict.RETRY
    text = f"{class_name(error)}: <the exception could not be printed>"
    return _failure(verdict, text, user_traceback(error), error)


def _judge(error: BaseException, spec: FilterSpec) -> Failure:
    if isinstance(error, Refused):
        cause = error.args[0]
        verdict = Verdict.UNFIT if isinstance(cause, BodyError) else Verdict.REJECT
        return _failure(verdict, str(error), "", None if isinstance(cause, str) else cause)
    leaves = list(_leaves(error))
    # The other errors of a group cannot save a message that is unfit, nor may a Defer hide them.
    if rejects := [leaf for leaf in leaves if isinstance(leaf, Reject)]:
        text = str(rejects[0]) or "Rejected"
        return _failure(Verdict.REJECT, text, user_traceback(error), rejects[0])
    faults = [leaf for leaf in leaves if not isinstance(leaf, Defer | Pause)]
    if not faults:
        # Checked again, since a subclass can skip the check.
        delay = max(
            Defer(leaf.seconds).seconds for leaf in leaves if isinstance(leaf, Defer | Pause)
        )
        if any(isinstance(leaf, Pause) for leaf in leaves):
            cause = error.__cause__ or error.__context__
            text = f"Pause({delay:g})" + (f" after {_summary(cause)}" if cause else "")
            return Failure(Verdict.PAUSE, storable(text, MAX_ERROR_CHARACTERS), delay=float(delay))
        return Failure(Verdict.DEFER, "Deferred", delay=float(delay))
    text = _summary(error) if faults[0] is error else f"{_summary(error)}: {_summary(faults[0])}"
    if _is_from_debugger(faults[0]):
        text += (
            "\nA worker has no terminal for breakpoint(). "
            f"Debug it with `duto try APP {spec.declared_name} --dead ID`, or with a BODY."
        )
    if shortage := descriptor_shortage(faults[0]):
        text += f"\n{shortage}"
    return _failure(_verdict(faults, spec), text, user_traceback(error), error)


def _is_from_debugger(error: BaseException) -> bool:
    """With no input it quits: by `BdbQuit`, or from Python 3.14 by `SystemExit`."""
    if class_name(error) not in ("bdb.BdbQuit", "SystemExit"):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") in ("bdb", "pdb") for frame, _ in frames)


def _verdict(faults: list[BaseException], spec: FilterSpec) -> Verdict:
    others = [fault for fault in faults if not is_among_classes(fault, spec.pause_on)]
    if not others:
        return Verdict.OUTAGE
    if spec.retry_on is None or all(is_among_classes(fault, spec.retry_on) for fault in others):
        return Verdict.RETRY
    return Verdict.REJECT


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _leaves(member)
    else:
        yield error


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _failure(verdict: Verdict, text: str, trace: str, error: BaseException | None) -> Failure:
    return Failure(
        verdict,
        storable(text, MAX_ERROR_CHARACTERS),
        storable(trace, MAX_TRACEBACK_CHARACTERS),
        kind="" if error is None else storable(class_name(error), MAX_ERROR_CHARACTERS),
    )
