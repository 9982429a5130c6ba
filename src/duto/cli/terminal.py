"""Writing to people and to other programs. Users' text stays text."""

import sys
from collections.abc import Iterable, Sequence

from duto.model.text import printable
from duto.telemetry.logs import write_line


def say(text: str) -> None:
    write_line(printable(text))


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
