"""Reads a file as lines of text."""

from collections.abc import Iterator
from functools import partial
from typing import TextIO

from duto.envelope import MAX_BODY_BYTES, TEXT
from duto.files.record import Notify, Record, too_large


def bounded_lines(text: TextIO) -> Iterator[str]:
    """Lines with their ends. A file with no line ends must not fill the memory."""
    longest = MAX_BODY_BYTES + len("\r\n")
    for number, line in enumerate(iter(partial(text.readline, longest + 1), ""), 1):
        if len(line) > longest:
            raise too_large(number)
        yield line


def read_lines(text: TextIO, notify: Notify) -> Iterator[Record]:
    blanks = 0
    for number, line in enumerate(bounded_lines(text), 1):
        if line.isspace():
            blanks += 1
        else:
            yield Record(number, line.rstrip("\r\n").encode(), TEXT)
    if blanks:
        notify(f"passed over {blanks} blank line{'s' if blanks > 1 else ''}.")
