"""Reads a table's rows as JSON objects of strings, keyed by the header."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TextIO

from duto.codecs.files.csv_extras import Extras, Rows
from duto.codecs.files.csv_layout import Layout, Row, find_layout, is_plain_name
from duto.codecs.files.csv_splitting import encode_row, filled_rows, first_lines
from duto.codecs.files.record import Fault, Notify, Record, quoted
from duto.model.envelope import JSON


def read_csv(text: TextIO, notify: Notify) -> Iterator[Record]:
    start = text.tell()
    layout = find_layout(first_lines(text))
    record_of = row_reader(layout, notify)

    def rows_under_header() -> Rows:
        text.seek(start)
        # The header is parsed again, so that its quotes are checked too.
        return islice(filled_rows(text, layout), 1, None)

    for line, cells in Extras(layout, notify, rows_under_header).data(rows_under_header()):
        yield record_of(line, cells)


def row_reader(layout: Layout, notify: Notify) -> Callable[[int, list[str]], Record]:
    """Checks the header, and gives what makes a record of a row's line and cells."""
    _report_top(layout, notify)
    names, lengths, hint = _names(layout.header), layout.row_lengths, layout.dialect.hint
    unnamed = [column for column in range(max(lengths)) if not any(names[column : column + 1])]
    if is_numbered := _has_row_numbers(layout):
        notify("left out column 1, which has no name and only numbers the rows.")

    def record_of(line: int, cells: list[str]) -> Record:
        if len(cells) not in lengths:
            raise _ragged(line, cells, layout)
        row = dict(zip(names, cells, strict=False))
        for column in unnamed:
            is_row_number = is_numbered and column == 0 and cells[0].isdecimal()
            if column < len(cells) and cells[column].strip() and not is_row_number:
                raise _value_without_name(line, cells, column, layout)
            row.pop("", None)
        return Record(line, encode_row(row), JSON, hint)

    return record_of


def _report_top(layout: Layout, notify: Notify) -> None:
    header = layout.header
    if layout.comments:
        first, last = layout.comments[0].line, layout.comments[-1].line
        lines = (
            f"comment on line {first}" if first == last else f"comments on lines {first} to {last}"
        )
        notify(f"passed over the {lines}, {quoted(layout.comments[0].text)}.")
    for title in layout.titles:
        notify(f"passed over the title on line {title.line}, {quoted(title.text)}.")
    if header.holds_values:
        notify(f"took line {header.line} as the header, though it looks like data.")
    elif header.text.startswith("# ") or (
        header.width == 1 and not is_plain_name(header.filled[0])
    ):
        notify(f"took line {header.line}, {quoted(header.text)}, as the header, not as a title.")


def _has_row_numbers(layout: Layout) -> bool:
    """As pandas and R write them, in a first column with no name."""
    numbers = [row.cells[0] for row in layout.body]
    if layout.header.cells[0].strip() or not numbers or numbers[0] not in ("0", "1"):
        return False
    return all(cell == str(count) for count, cell in enumerate(numbers, int(numbers[0])))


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
    is_on_top = line == layout.header.last_line + 1
    return Fault(
        line,
        f"{quoted(cells[column])} is in column {column + 1}, which has no name in the header on "
        f"line {layout.header.line}. Name the column, quote any cell that holds "
        f"{layout.separator!r}, or delete what is not part of the table."
        + (" If the header takes two rows, make them one." if is_on_top else ""),
    )
