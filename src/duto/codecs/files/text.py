"""Reads a file as lines of text."""

import io
from collections.abc import Iterator
from functools import partial
from typing import TextIO

from duto.codecs.files.record import Notify, Record, too_large
from duto.model.envelope import MAX_BODY_BYTES, TEXT

PIECE = 256 * 1024
"""Longer text is gathered as UTF-8, since a `str` may take four bytes for every character."""


def pieces(text: TextIO) -> Iterator[str]:
    """Lines with their ends. A long line comes in several pieces."""
    return iter(partial(text.readline, PIECE), "")


def encoded_lines(text: TextIO) -> Iterator[bytes]:
    """Lines without their ends, and empty if blank. `text` must translate line ends."""
    for number, piece in enumerate(pieces(text), 1):
        if len(piece) < PIECE:
            yield b"" if piece.isspace() else piece.removesuffix("\n").encode()
        else:
            yield _long_line(number, piece, text)


def _long_line(number: int, piece: str, text: TextIO) -> bytes:
    line, is_blank = io.BytesIO(), True
    while piece:
        line.write(piece.removesuffix("\n").encode())
        if line.tell() > MAX_BODY_BYTES:
            raise too_large(number)
        is_blank = is_blank and piece.isspace()
        piece = "" if piece.endswith("\n") else text.readline(PIECE)
    return b"" if is_blank else line.getvalue()


def read_lines(text: TextIO, notify: Notify) -> Iterator[Record]:
    blanks = 0
    for number, line in enumerate(encoded_lines(text), 1):
        if line:
            yield Record(number, line, TEXT)
        else:
            blanks += 1
    if blanks:
        notify(f"passed over {blanks} blank line{'s' if blanks > 1 else ''}.")
