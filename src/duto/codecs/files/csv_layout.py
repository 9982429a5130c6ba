"""Finds a table's separator and header from its first lines.

`csv.Sniffer` knows nothing of titles and guesses when in doubt. Here doubt is a fault, since a
wrong guess would turn a row of data into the header.
"""

import csv
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, takewhile

from duto.codecs.cells import Dialect, decimal_mark_of
from duto.codecs.files.record import Fault, quoted

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 10
_MOST_COLUMNS_STUDIED = 200
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
# Numbers, dates, times and mail addresses are data, and hardly ever a column's name.
_VALUE = re.compile(r"[-+]?\d[-\d.,:/ ]*|[^@\s]+@[^@\s]+")
# Not "#1042" or "#ff0000", which are values.
COMMENT = re.compile(r"#(?:[\s#!]|$)|#(?![\da-fA-F]+\b)\w+[ :]|// ")
NOTE = re.compile(
    r"(?i)[*†]+ ?\w+ |©|```|\(?\d+ (?:rows?|records?)\b|(?:notes?|sources?|total [\w ]+) ?:"
    r"|(?:generated|exported|printed|created|downloaded|prepared)(?::| (?:on|at|by|from|with|\d))"
    r"|end of (?:report|file|data|export)|page \d+ of \d|copyright "
)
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
    comments: list[Row] = field(default_factory=list)
    """The lines above the titles that start with #."""

    @cached_property
    def body(self) -> list[Row]:
        """The sample, less what is plainly a remark."""
        return [
            row
            for row in self.sample
            if not COMMENT.match(row.text) and not (len(row.cells) == 1 and NOTE.match(row.text))
        ]

    @cached_property
    def row_lengths(self) -> set[int]:
        """A stray empty cell may come of an unquoted separator, so all rows must agree on it."""
        lengths = {self.header.width, len(self.header.cells)}
        if len(usual := {len(row.cells) for row in self.body}) == 1:
            lengths |= {length for length in usual if length > self.header.width}
        return lengths

    @cached_property
    def fit(self) -> float:
        """The share of the sample that has the header's columns."""
        fitting = sum(
            len(row.cells) in self.row_lengths and row.width <= self.header.width
            for row in self.body
        )
        return fitting / len(self.body) if self.body else 1.0

    @cached_property
    def dialect(self) -> Dialect:
        """Columns of numbers may show another decimal mark than is usual with the separator."""
        rows = [row.cells for row in self.sample if len(row.cells) >= self.header.width]
        shown: set[str | None] = set()
        for column in islice(zip(*rows, strict=False), _MOST_COLUMNS_STUDIED):
            marks = [decimal_mark_of(cell[:100]) for cell in column if cell.strip()]
            if marks.count(None) <= len(marks) / 3:
                shown.update(marks)
        if ("." in shown) == ("," in shown):
            return Dialect.usual(self.separator)
        return Dialect(self.separator, "." if "." in shown else ",")


def find_layout(lines: list[str]) -> Layout:
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    if hint:
        lines = ["\n", *lines[1:]]
    tables = {mark: _filled_rows(lines, mark) for mark in (hint[1] if hint else _SEPARATORS)}
    if not all(tables.values()):
        raise Fault(1, "the file has no header. Name the columns on its first line.")
    layouts = [_split_comments(rows, mark) for mark, rows in tables.items()]
    layout = _best([each for each in layouts if _has_columns(each)] or layouts[:1])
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


def _has_columns(layout: Layout) -> bool:
    # As in "tags" above "red|new": bars are also how one cell holds a list.
    if layout.separator == "|" and layout.titles:
        title = layout.titles[-1]
        if title.touches(layout.header) and is_plain_name(title.filled[0]):
            return len(layout.titles) > 1 or any(row.holds_values for row in layout.sample)
    return len(layout.header.cells) > 1


def _split_comments(rows: list[Row], separator: str) -> Layout:
    count = len(list(takewhile(lambda row: COMMENT.match(row.text), rows[:-1])))
    if count:
        last, below = rows[count - 1 : count + 1]
        # Some programs write the header as the last comment.
        is_as_wide = len(last.filled) > 1 and below.width <= last.width <= len(below.cells)
        may_name_one_column = count == 1 == len(below.cells) and last.touches(below)
        count -= is_as_wide or may_name_one_column or below.holds_values
    layout = _split_title(rows[count:], separator)
    return replace(layout, comments=rows[:count])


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
    def merit(layout: Layout) -> tuple[float, int, bool, bool]:
        # Commas and semicolons are common inside cells; tabs are not.
        above = len(layout.titles) + len(layout.comments)
        return layout.fit, -above, layout.separator == "\t", layout.separator != "|"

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
