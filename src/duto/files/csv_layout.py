"""Finds a table's separator and header from its first lines.

`csv.Sniffer` knows nothing of titles and guesses when in doubt. Here doubt is a fault, since a
wrong guess would turn a row of data into the header.
"""

import csv
import re
from dataclasses import dataclass
from functools import cached_property

from duto.files.record import Fault, quoted

_SEPARATORS = ",;\t"
_MOST_TITLE_ROWS = 10
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
# Numbers, dates, times and mail addresses are data, and hardly ever a column's name.
_VALUE = re.compile(r"[-+]?\d[-\d.,:/ ]*|[^@\s]+@[^@\s]+")
_PLAIN_NAME = re.compile(r"\w[^\s:]*( [^\s\d:]+)?")


@dataclass
class Row:
    line: int
    last_line: int
    cells: list[str]
    text: str

    @cached_property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @cached_property
    def width(self) -> int:
        """The number of cells, less the empty ones at the end."""
        return max(column for column, cell in enumerate(self.cells, 1) if cell.strip())

    @cached_property
    def holds_values(self) -> bool:
        return any(_VALUE.fullmatch(cell) for cell in self.filled)

    def spaces_follow(self, separator: str) -> bool:
        return separator in self.text and all(
            rest.startswith(" ") for rest in self.text.rstrip(separator).split(separator)[1:]
        )

    def touches(self, below: "Row") -> bool:
        return below.line == self.last_line + 1


@dataclass
class Layout:
    separator: str
    titles: list[Row]
    header: Row
    sample: list[Row]
    """The first rows under the header."""

    @cached_property
    def row_lengths(self) -> set[int]:
        """A stray empty cell may come of an unquoted separator, so all rows must agree on it."""
        lengths = {self.header.width, len(self.header.cells)}
        if len(usual := {len(row.cells) for row in self.sample}) == 1:
            lengths |= {length for length in usual if length > self.header.width}
        return lengths

    @cached_property
    def fit(self) -> float:
        """The share of the sample that has the header's columns."""
        fitting = sum(
            len(row.cells) in self.row_lengths and row.width <= self.header.width
            for row in self.sample
        )
        return fitting / len(self.sample) if self.sample else 1.0


def find_layout(lines: list[str]) -> Layout:
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    if hint:
        lines = ["\n", *lines[1:]]
    tables = {mark: _filled_rows(lines, mark) for mark in (hint[1] if hint else _SEPARATORS)}
    if not all(tables.values()):
        raise Fault(1, "the file has no header. Name the columns on its first line.")
    layouts = [_split_title(rows, mark) for mark, rows in tables.items()]
    layout = _best([each for each in layouts if len(each.header.cells) > 1] or layouts[:1])
    if _may_be_one_column(layout) or _header_may_be_title(layout):
        first = (layout.titles or [layout.header])[0]
        raise Fault(
            first.line,
            f"{quoted(first.text)} could be a title or the header. If it is a title, delete it. "
            "If it is the header, put the rows right under it, name every column and quote the "
            f"cells that hold {layout.separator!r}.",
        )
    return layout


def is_plain_name(cell: str) -> bool:
    """One or two words, as most columns are named and few titles are."""
    return bool(_PLAIN_NAME.fullmatch(cell))


def _filled_rows(lines: list[str], separator: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows, start = [], 0
    for cells in reader:
        text = "".join(lines[start : reader.line_num]).strip("\r\n")
        if (row := Row(start + 1, reader.line_num, cells, text)).filled:
            rows.append(row)
        start = reader.line_num
    return rows


def _split_title(rows: list[Row], separator: str) -> Layout:
    for count, header in enumerate(rows[1 : _MOST_TITLE_ROWS + 1], 1):
        titles = rows[:count]
        if len(header.filled) > max(len(title.filled) for title in titles):
            layout = Layout(separator, titles, header, rows[count + 1 :])
            if _has_title(layout):
                return layout
    return Layout(separator, [], rows[0], rows[1:])


def _has_title(layout: Layout) -> bool:
    """Whether the rows above a wider one are a title, and not the start of a ragged table."""
    titles, header = layout.titles, layout.header
    if header.holds_values or layout.fit <= 0.5:
        return False

    def is_phrase(row: Row) -> bool:
        return len(row.filled) == 1 or (row.spaces_follow(",") and not header.spaces_follow(","))

    if titles[-1].touches(header):
        return bool(layout.sample) and len(titles) <= 3 and all(map(is_phrase, titles))
    return is_phrase(titles[0]) and (bool(layout.sample) or len(titles) == 1)


def _best(layouts: list[Layout]) -> Layout:
    def merit(layout: Layout) -> tuple[float, int, bool]:
        # Commas and semicolons are common inside cells; tabs are not.
        return layout.fit, -len(layout.titles), layout.separator == "\t"

    best, *others = sorted(layouts, key=merit, reverse=True)
    if others and merit(others[0]) == merit(best):
        raise Fault(
            best.header.line,
            f"the separator could be {best.separator!r} or {others[0].separator!r}. "
            f"Add a first line that says which, such as sep={others[0].separator}",
        )
    return best


def _may_be_one_column(layout: Layout) -> bool:
    """As in "name" above "Smith, John", where the title may be a header over unquoted cells."""
    if not layout.titles or not layout.titles[-1].touches(layout.header):
        return False
    if not is_plain_name(layout.titles[0].filled[0]):
        return False
    stands_out = any(row.holds_values for row in layout.sample)
    return not stands_out and (
        layout.header.width == 2 or layout.header.spaces_follow(layout.separator)
    )


def _header_may_be_title(layout: Layout) -> bool:
    """A title that has as many cells as the table does not stand out by its shape."""
    header = layout.header
    if layout.titles or len(layout.sample) < 2:
        return False
    second, third = layout.sample[:2]
    if second.holds_values or len(second.filled) < len(header.filled):
        return False
    set_apart = not header.touches(second) and second.touches(third)
    if len(header.filled) == 1:
        return set_apart
    is_prose = header.spaces_follow(",") and not second.spaces_follow(",")
    return is_prose and (set_apart or any(map(str.isdigit, header.text)))
