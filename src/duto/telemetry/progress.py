"""Showing how far a long task has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from duto.model.text import printable
from duto.system import clock
from duto.telemetry.logs import write_line

NOTEBOOK_SECONDS = 0.5
PLAIN_PROGRESS_SECONDS = 10.0

Advance = Callable[[int, int | None, str], None]
"""Takes how much is done, of how much, and a remark."""


def is_watched() -> bool:
    """Whether standard error is a terminal. A pipeline's file may have closed or replaced it."""
    with suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False


@contextmanager
def progress(title: str, *, may_log: bool = True) -> Iterator[Advance]:
    """A bar on a terminal, a line in a notebook, and otherwise a line in the log now and then."""
    if _is_notebook():
        yield _NotebookProgress(title)
        return
    if not is_watched():
        yield _PlainProgress(title) if may_log else lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = (
        title,
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # What is printed to the same terminal meanwhile goes above the bar.
    console = Console(stderr=True, soft_wrap=True)
    is_shared = sys.stdout is not None and sys.stdout.isatty()
    with Progress(*columns, console=console, transient=True, redirect_stdout=is_shared) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, remark: bar.update(
            task, completed=done, total=total, description=printable(remark)
        )


class _PlainProgress:
    def __init__(self, title: str) -> None:
        self._title = title
        self._said_at = clock.now()

    def __call__(self, done: int, total: int | None, remark: str) -> None:
        if clock.now() - self._said_at > PLAIN_PROGRESS_SECONDS:
            self._said_at = clock.now()
            write_line(_line(self._title, done, total, remark))


class _NotebookProgress:
    """Plain text that replaces itself, so that no widget need be installed."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._shown_at = clock.now()
        self._handle: Any = None

    def __call__(self, done: int, total: int | None, remark: str) -> None:
        if clock.now() - self._shown_at > NOTEBOOK_SECONDS or done == total:
            self._shown_at = clock.now()
            text = {"text/plain": _line(self._title, done, total, remark)}
            if self._handle is None:
                self._handle = sys.modules["IPython.display"].display(
                    text, raw=True, display_id=True
                )
            else:
                self._handle.update(text, raw=True)


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    has_kernel = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return has_kernel and "IPython.display" in sys.modules


def _line(title: str, done: int, total: int | None, remark: str) -> str:
    return printable(f"{title} {done:,}{f' of {total:,}' if total else ''} {remark}".rstrip())
