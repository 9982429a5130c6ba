"""Splits a table's text into rows of cells, in little more memory than a row's own size."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import Self, TextIO

import msgspec

from duto.codecs.files.csv_layout import Layout
from duto.codecs.files.record import Fault, too_large
from duto.codecs.files.text import PIECE, pieces
from duto.model.envelope import MAX_BODY_BYTES, MIB

SAMPLE_LINES = 200
SAMPLE_SIZE = 4 * MIB
_QUOTED = re.compile(r'(?:[^"]++|"")*+')


class _LongCell(str):
    """The start of a cell, which stands for the whole until the row is encoded."""

    json: bytearray

    @classmethod
    def of(cls, json: bytearray, start: str) -> Self:
        cell = cls(start)
        cell.json = json
        return cell


encode_row = msgspec.json.Encoder(enc_hook=lambda cell: msgspec.Raw(cell.json)).encode


class _LongRow(Exception):
    """Stops the `csv` module, which takes at least six bytes for each character of a row."""


def first_lines(text: TextIO) -> list[str]:
    """The lines from which to tell the layout. Comments at the top do not count."""
    csv.field_size_limit(MAX_BODY_BYTES)
    lines: list[str] = []
    room, count = SAMPLE_SIZE, 0
    while count < SAMPLE_LINES and (line := text.readline(room)):
        if not (room := room - len(line)):
            if any(map(str.strip, lines)):
                break
            raise _long_header(len(lines) + 1)
        lines.append(line)
        count += bool(count) or not line.startswith("#")
    return lines


def filled_rows(text: TextIO, layout: Layout) -> Iterator[tuple[int, list[str], bool]]:
    """From the header on."""
    source = pieces(text)
    line = 1
    while line < layout.header.line:
        line += next(source).endswith(("\r", "\n"))
    return split_rows(source, line, layout)


def split_rows(
    source: Iterator[str], line: int, layout: Layout
) -> Iterator[tuple[int, list[str], bool]]:
    """Each filled row's line, its cells, and whether a blank row is above it."""
    spaced = layout.header.spaces_follow(layout.separator)
    held: list[str] = []
    size = 0

    def short_rows() -> Iterator[str]:
        nonlocal size
        for piece in source:
            held.append(piece)
            if (size := size + len(piece)) >= PIECE:
                raise _LongRow
            yield piece

    is_set_apart = False
    reader = None
    while True:
        reader = reader or csv.reader(
            short_rows(), delimiter=layout.separator, skipinitialspace=spaced, strict=True
        )
        try:
            cells, height = next(reader, None), len(held)
        except csv.Error:
            raise _open_quote(line) from None
        except _LongRow:
            cells, height = _LongRowReader(line, layout, spaced).read(chain(held, source))
            reader = None
        if cells is None:
            return
        is_filled = any(map(str.strip, cells))
        if is_filled:
            yield line, cells, is_set_apart
        line, size, is_set_apart = line + height, 0, not is_filled
        held.clear()


class _LongRowReader:
    """Reads one row by the rules of the `csv` module, writing each cell as JSON as it comes."""

    def __init__(self, line: int, layout: Layout, spaced: bool) -> None:
        self._line = line
        self._layout = layout
        self._spaced = spaced
        self._cells: list[str] = []
        self._json = bytearray(b'"')
        self._start = ""
        self._size = 0

    def read(self, source: Iterator[str]) -> tuple[list[str], int]:
        """The cells, and the number of lines that they take."""
        separator = self._layout.separator
        unquoted = re.compile(f"[^{re.escape(separator)}\r\n]*")
        state, height = "start", 0
        for piece in source:
            height += piece.endswith(("\r", "\n"))
            at = 0
            while at < len(piece):
                mark = piece[at]
                if state == "quoted":
                    at = self._add(_QUOTED, piece, at)
                    if at < len(piece):
                        state, at = "closed", at + 1
                elif mark in "\r\n":
                    self._end_cell()
                    return self._cells, height
                elif mark == '"' and state != "unquoted":
                    if state == "closed":  # A piece ended between two quotes.
                        self._write('"')
                    state, at = "quoted", at + 1
                elif mark == " " and state == "start" and self._spaced:
                    at += 1
                elif mark == separator:
                    self._end_cell()
                    state, at = "start", at + 1
                elif state == "closed":
                    raise _open_quote(self._line)
                else:
                    state, at = "unquoted", self._add(unquoted, piece, at)
        if state == "quoted":
            raise _open_quote(self._line)
        self._end_cell()
        return self._cells, height

    def _add(self, run: re.Pattern[str], piece: str, at: int) -> int:
        found = run.match(piece, at)
        text = found[0] if found else ""
        self._write(text.replace('""', '"') if run is _QUOTED else text)
        return at + len(text)

    def _write(self, text: str) -> None:
        self._start = self._start or text.strip()[:100]
        self._json += encode_row(text)[1:-1]
        if self._size + len(self._json) > MAX_BODY_BYTES:
            raise too_large(self._line, " If a quote in it is not closed, close it.")

    def _end_cell(self) -> None:
        json, header = self._json, self._layout.header
        json += b'"'
        is_long = len(json) > PIECE
        if is_long and self._line == header.line:
            raise _long_header(self._line)
        self._cells.append(
            _LongCell.of(json, self._start) if is_long else msgspec.json.decode(json)
        )
        self._json, self._start, self._size = bytearray(b'"'), "", self._size + len(json)
        if len(self._cells) > max(self._layout.row_lengths) + PIECE:
            raise Fault(
                self._line,
                f"this row has far more cells than the {header.width} of the header on line "
                f"{header.line}. Quote any cell that holds {self._layout.separator!r}.",
            )


def _long_header(line: int) -> Fault:
    return Fault(
        line,
        f"this header is over the limit of {SAMPLE_SIZE // MIB} MiB, or a name in it is over "
        f"{PIECE // 1024} KiB. Use fewer columns or, if this is no table, another --file-format.",
    )


def _open_quote(line: int) -> Fault:
    return Fault(
        line,
        "a quote in this row is not closed at the end of its cell. "
        'Close it, and write a quote inside a quoted cell as "".',
    )
