"""Reads a table's rows as JSON objects of strings, keyed by the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

import msgspec

from duto.envelope import JSON, MAX_BODY_BYTES, MIB
from duto.files.csv_layout import Layout, Row, find_layout, is_plain_name
from duto.files.record import Fault, Notify, Record, quoted, too_large
from duto.files.text import bounded_lines

_SAMPLE_LINES = 200
_TOTALS = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_encode = msgspec.json.Encoder().encode


def read_csv(text: TextIO, notify: Notify) -> Iterator[Record]:
    csv.field_size_limit(MAX_BODY_BYTES)
    lines = bounded_lines(text)
    sample = _first_lines(lines)
    layout = find_layout(sample)
    header = layout.header
    for title in layout.titles:
        notify(f"passed over the title on line {title.line}, {quoted(title.text)}.")
    if header.holds_values:
        notify(f"took line {header.line} as the header, though it looks like data.")
    elif header.width == 1 and not is_plain_name(header.filled[0]):
        notify(f"took line {header.line}, {quoted(header.text)}, as the header, not as a title.")

    rows = _filled_rows(chain(sample[header.line - 1 :], lines), layout)
    next(rows)  # The header, parsed again so that its quotes are checked too.
    names, lengths = _names(header), layout.row_lengths
    unnamed = [column for column in range(max(lengths)) if not any(names[column : column + 1])]
    line, cells = 0, [""]
    for line, cells in rows:
        if len(cells) not in lengths:
            raise _ragged(line, cells, layout)
        row = dict(zip(names, cells, strict=False))
        for column in unnamed:
            if column < len(cells) and cells[column].strip():
                raise _value_without_name(line, cells, column, layout)
            row.pop("", None)
        yield Record(line, _encode(row), JSON)
    if _TOTALS.fullmatch(cells[0].strip()):
        notify(f"took line {line} as a message, though it looks like a row of totals.")


def _first_lines(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > 4 * MIB:
            break
    return sample


def _filled_rows(lines: Iterator[str], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    spaced = layout.header.spaces_follow(layout.separator)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=spaced, strict=True)
    line = first = layout.header.line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error) and first + reader.line_num == line + 1:
            raise too_large(line) from None
        raise Fault(
            line,
            "a quote in this row is not closed at the end of its cell. "
            'Close it, and write a quote inside a quoted cell as "".',
        ) from None


def _names(header: Row) -> list[str]:
    names = [cell.strip() for cell in header.cells[: header.width]]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise Fault(header.line, f"two columns are named {quoted(name)}. Rename one.")
        seen.add(name)
    return names


def _ragged(line: int, cells: list[str], layout: Layout) -> Fault:
    header = layout.header
    remedy = (
        f"Quote any cell that holds {layout.separator!r}"
        if len(cells) > header.width
        else "Add the missing cells, even if empty"
    )
    return Fault(
        line,
        f"this row has {len(cells)} cell{'s' if len(cells) > 1 else ''}, but the header on line "
        f"{header.line} has {header.width}. {remedy}, or delete what is not part of the table.",
    )


def _value_without_name(line: int, cells: list[str], column: int, layout: Layout) -> Fault:
    return Fault(
        line,
        f"{quoted(cells[column])} is in column {column + 1}, which has no name in the header on "
        f"line {layout.header.line}. Name the column, quote any cell that holds "
        f"{layout.separator!r}, or delete what is not part of the table.",
    )
