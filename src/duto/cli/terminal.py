"""Writing to people and to other programs. Users' text stays text."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from duto.model.text import printable
from duto.system import clock
from duto.telemetry.logs import write_line

PLAIN_PROGRESS_SECONDS = 10.0

Advance = Callable[[int, int | None, str], None]
"""Takes how much is done, of how much, and a remark."""


def say(text: str) -> None:
    write_line(printable(text))


def is_watched() -> bool:
    """Whether standard error is a terminal. A pipeline's file may have closed or replaced it."""
    with suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False


def emit(line: str | bytes) -> None:
    """A line of data: as it is for a program, and made harmless for a terminal."""
    data = line.encode(errors="backslashreplace") if isinstance(line, str) else line
    if sys.stdout.isatty():
        # Not every terminal takes every character, and Windows counts NUL as a terminal.
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        print(printable(data.decode(errors="backslashreplace")), flush=True)
    else:
        sys.stdout.buffer.write(data + b"\n")
        sys.stdout.buffer.flush()


def table(rows: Iterable[Sequence[str]], *, left: int = 1) -> list[str]:
    """Columns of figures after `left` columns of names. Nothing is cut to fit a narrow screen."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


@contextmanager
def progress(title: str) -> Iterator[Advance]:
    """A bar on a terminal, and otherwise a plain line now and then."""
    if not is_watched():
        yield _PlainProgress(title)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = (
        title,
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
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
            say(f"{self._title} {done:,}{f' of {total:,}' if total else ''} {remark}".rstrip())
