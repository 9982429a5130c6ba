"""Ending a process that users' code has forked, before it does its parent's work a second time."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from duto.system.exiting import exit_now

is_child = False
"""Whether any fork made this process. It is cheaper to read than the process id."""


def end_if_forked_from(pid: int, error: BaseException | None = None) -> None:
    """Exit as a program that had returned, or had raised this error, would."""
    if not is_child or os.getpid() == pid:
        return
    code: object = 1
    try:
        if error is None or isinstance(error, SystemExit):
            code = getattr(error, "code", None)
            if not isinstance(code, int | None):
                print(code, file=sys.stderr)
        else:
            traceback.print_exception(error)
    finally:
        exit_now(code if isinstance(code, int) else int(code is not None))


@contextmanager
def ending_children() -> Iterator[None]:
    """Only the process that entered this block leaves it."""
    pid = os.getpid()
    try:
        yield
    except BaseException as error:
        end_if_forked_from(pid, error)
        raise
    end_if_forked_from(pid)


def _note_fork() -> None:
    global is_child
    is_child = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
