"""Tells a table's data from the comments, units, totals and notes that come with it.

A row is passed over only if its shape shows that it is not data, and the user is always told.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal

from duto.codecs.cells import NO_VALUE, Doubt, read_number, tidied
from duto.codecs.files.csv_layout import COMMENT, NOTE, Layout, is_plain_name
from duto.codecs.files.record import Notify, quoted

Rows = Iterator[tuple[int, list[str], bool]]

_TOTALS = re.compile(r"(?i)\s*((grand |sub-?)?totals?|sum|summe|gesamt|totaal|totale)\s*:?\s*")
_RULE = re.compile(r"[-=+|: ]*(---|===)[-=+|: ]*|--")
_BRACKETED = re.compile(r"\(\D+\d?\)|\[\D+\d?\]")
_DIGIT = re.compile(r"\d")
_ROUNDING = Decimal("0.01")
_MOST_NOTICES = 10
_MOST_FOOTER_ROWS = 50
_MOST_TOTALS = 3
"""More rows than this are data, and each would cost a reading of the file."""


class _Tally:
    """Of the rows of data so far."""

    def __init__(self, summed: Iterable[int], width: int) -> None:
        self.count = 0
        self.sums = dict.fromkeys(summed, Decimal())
        self.always_filled = set(range(width))


class Extras:
    def __init__(self, layout: Layout, notify: Notify, reread: Callable[[], Rows]) -> None:
        """`reread` gives the rows under the header again. It is called only after the last."""
        self._layout = layout
        self._notify = notify
        self._reread = reread
        self._names = [cell.strip().casefold() for cell in layout.header.filled]
        self._first = layout.header.cells.index(next(filter(str.strip, layout.header.cells)))
        self._notices = 0

    def data(self, rows: Rows) -> Iterator[tuple[int, list[str]]]:
        """The rows that are messages."""
        layout, first = self._layout, self._first
        width, first_name = layout.header.width, self._names[0]
        under_header = layout.sample[0].line if layout.sample else 0
        footer: list[tuple[int, list[str], bool]] = []
        for line, cells, is_set_apart in rows:
            start = cells[first] if len(cells) > first else ""
            if footer or is_set_apart or line == under_header or len(cells) != width:
                pass
            elif (
                start[:1].isalnum()
                and (cells[-1] or any(cells[first + 1 :]))
                and start.rstrip().casefold() != first_name
                and not _TOTALS.fullmatch(start)
            ):
                yield line, cells
                continue
            if kind := self._kind_anywhere(cells) or (
                line == under_header and self._kind_on_top(cells)
            ):
                self._pass_over(kind, line, cells)
                continue
            is_set_apart = is_set_apart or bool(footer and footer[-1][2])
            if self._may_be_totals(cells) or self._is_note(cells, is_set_apart):
                footer.append((line, cells, is_set_apart))
                if len(footer) > _MOST_FOOTER_ROWS:
                    yield self._kept(*footer.pop(0)[:2])
            else:
                yield from (self._kept(at, held) for at, held, _ in footer)
                footer.clear()
                yield self._kept(line, cells)
        yield from self._sift_footer(footer)
        if self._notices > _MOST_NOTICES:
            self._notify(f"{self._notices - _MOST_NOTICES:,} more rows were like those.")

    def _sift_footer(
        self, footer: list[tuple[int, list[str], bool]]
    ) -> Iterator[tuple[int, list[str]]]:
        candidates = [line for line, cells, _ in footer if self._may_be_totals(cells)]
        for line, cells, _ in footer:
            if line not in candidates:
                self._pass_over("note", line, cells)
            elif len(candidates) <= _MOST_TOTALS and self._is_totals(line, cells):
                self._pass_over("totals", line, cells)
            else:
                yield self._kept(line, cells)

    def _kind_anywhere(self, cells: list[str]) -> str | None:
        filled = _filled(cells)
        if len(self._names) == 1:
            return None
        # Files that were joined keep their byte order marks.
        if [cell.lstrip("\ufeff").strip('"').casefold() for cell in filled] == self._names:
            return "repeated header"
        fits = len(cells) in self._layout.row_lengths and len(filled) > 1
        return "comment" if COMMENT.match(cells[0]) and not fits else None

    def _kind_on_top(self, cells: list[str]) -> str | None:
        if all(map(_RULE.fullmatch, _filled(cells))):
            return "rule"
        below = [row.cells for row in self._layout.body[1:21] if len(row.cells) == len(cells)]
        if len(below) < 2 or len(self._names) == 1:
            return None
        over_values: list[str] = []
        over_text: list[str] = []
        for cell, *column in zip(cells, *below, strict=True):
            values = _filled(column)
            is_of_values = values and all(
                re.fullmatch(r"\W*\d[\d\WTZeE]*", value) for value in values
            )
            (over_values if is_of_values else over_text).append(cell.strip())
        units = [cell for cell in over_values if cell not in ("", "-")]
        has_gaps = "" in over_text and "-" in over_values
        if not (units or has_gaps) or not all(map(_may_be_unit, units)):
            return None
        if all(cell in ("", "-") or _BRACKETED.fullmatch(cell) for cell in over_text):
            return "units"
        if len(units) > 1:
            line = self._layout.sample[0].line
            self._tell(f"took line {line} as a message, though it looks like a row of units.")
        return None

    def _is_note(self, cells: list[str], is_set_apart: bool) -> bool:
        filled = _filled(cells)
        if len(self._names) == 1 or not any(map(str.strip, cells[: self._first + 1])):
            return False
        is_short = len(cells) < self._layout.header.width
        is_sentence = len(filled) == 1 or all(cell.startswith(" ") for cell in cells[1:] if cell)
        if NOTE.match(" ".join(filled)):
            return len(filled) == 1 or is_short or (is_set_apart and is_sentence)
        is_prose = len(filled) == 1 and " " in filled[0] and not is_plain_name(filled[0])
        return is_set_apart and is_prose and (is_short or not self._has_prose_in_first_column())

    def _has_prose_in_first_column(self) -> bool:
        starts = [row.filled[0] for row in self._layout.body if len(row.filled) > 1]
        return not starts or any(start.count(" ") > 1 for start in starts)

    def _may_be_totals(self, cells: list[str]) -> bool:
        label, *rest = _filled(cells)
        if _TOTALS.fullmatch(label):
            return len(self._names) > 1 and not any(re.search(r"[^\W\d]{4}", cell) for cell in rest)
        is_unlabelled = not "".join(cells[: self._first + 1]).strip()
        return is_unlabelled and all(self._number(cell) is not None for cell in (label, *rest))

    def _is_totals(self, line: int, cells: list[str]) -> bool:
        """Total is also a name, so the row must add up, or lack what every other row has."""
        numbers = {at: n for at, cell in enumerate(cells) if (n := self._number(cell)) is not None}
        tally = self._tally_above(line, numbers)
        count, sums, always_filled = tally.count, tally.sums, tally.always_filled
        adding_up = [
            count > 1 and abs(sums.get(at, 0) - n) <= _ROUNDING for at, n in numbers.items() if n
        ]
        lacks = any(not "".join(cells[at : at + 1]).strip() for at in always_filled)
        if _TOTALS.fullmatch(_filled(cells)[0]):
            return count > 0 and (any(adding_up) or lacks)
        return bool(adding_up) and all(adding_up) and lacks

    def _tally_above(self, line: int, columns: Iterable[int]) -> _Tally:
        tally = _Tally(columns, self._layout.header.width)
        for at_line, above, _ in self._reread():
            if at_line == line:
                break
            self._add(tally, above)
        return tally

    def _add(self, tally: _Tally, cells: list[str]) -> None:
        is_short = len(cells) < self._layout.header.width
        if is_short or self._kind_anywhere(cells) or self._may_be_totals(cells):
            return
        tally.count += 1
        tally.always_filled = {at for at in tally.always_filled if cells[at].strip()}
        for at in tally.sums:
            if at < len(cells) and _DIGIT.search(cells[at]):
                tally.sums[at] += self._number(cells[at]) or 0

    def _number(self, cell: str) -> Decimal | None:
        dialect = self._layout.dialect
        text = tidied(cell[:100]).strip("$€£¥ ")
        try:
            spelled = read_number(text, dialect)
        except Doubt:
            spelled = read_number(re.sub("[.,]", "", text), dialect)
        return Decimal(spelled) if spelled else None

    def _kept(self, line: int, cells: list[str]) -> tuple[int, list[str]]:
        filled = _filled(cells)
        if _TOTALS.fullmatch(filled[0]):
            self._tell(f"took line {line} as a message, though it looks like a row of totals.")
        elif COMMENT.match(cells[0]) or (len(filled) == 1 and NOTE.match(filled[0])):
            self._tell(f"took line {line} as a message, though it looks like a note.")
        elif [cell.casefold() for cell in filled] == self._names:
            self._tell(f"took line {line} as a message, though it looks like the header.")
        return line, cells

    def _pass_over(self, kind: str, line: int, cells: list[str]) -> None:
        text = self._layout.separator.join(cells[:50])
        self._tell(f"passed over the {kind} on line {line}, {quoted(text)}.")

    def _tell(self, notice: str) -> None:
        self._notices += 1
        if self._notices <= _MOST_NOTICES:
            self._notify(notice)


class LiveExtras(Extras):
    """For rows that come in bursts, and only once. Each burst may be the table's last."""

    def __init__(self, layout: Layout, notify: Notify) -> None:
        super().__init__(layout, notify, lambda: iter(()))
        self._tally = _Tally(range(layout.header.width), layout.header.width)
        self._untallied: deque[tuple[int, list[str]]] = deque()

    def data(self, rows: Rows) -> Iterator[tuple[int, list[str]]]:
        self._notices = 0
        for line, cells in super().data(self._remembered(rows)):
            yield line, cells
            self._tally_above(line, ())

    def _remembered(self, rows: Rows) -> Rows:
        for row in rows:
            self._untallied.append(row[:2])
            yield row

    def _tally_above(self, line: int, columns: Iterable[int]) -> _Tally:
        while self._untallied and self._untallied[0][0] < line:
            self._add(self._tally, self._untallied.popleft()[1])
        return self._tally


def _filled(cells: list[str]) -> list[str]:
    return [text for cell in cells if (text := cell.strip())]


def _may_be_unit(cell: str) -> bool:
    is_short = len(cell) <= 12 and not re.match(r"\W*\d", cell) and cell[0] not in "#?"
    is_gap = cell.lower() in NO_VALUE or cell.lower() in (
        "unknown",
        "missing",
        "tbd",
        "inf",
        "-inf",
    )
    return bool(_BRACKETED.fullmatch(cell)) or (is_short and not is_gap)
