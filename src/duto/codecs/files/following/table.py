"""The rows of one table, as they arrive."""

import csv
import io
import math
from collections.abc import Callable, Iterator

from duto.codecs.files.csv_extras import LiveExtras, Rows
from duto.codecs.files.csv_layout import Layout, find_layout, is_plain_name
from duto.codecs.files.csv_rows import row_reader
from duto.codecs.files.csv_splitting import SAMPLE_LINES, SAMPLE_SIZE, first_lines, split_rows
from duto.codecs.files.following.arrivals import Gap
from duto.codecs.files.following.lines import UNDECODED, Lines, shown
from duto.codecs.files.formats import not_text
from duto.codecs.files.record import Fault, Notify, Record
from duto.system import clock

OPEN_QUOTE_SECONDS = 5.0
"""How long a cell that holds what look like whole rows may wait for its closing quote."""
TITLE_SECONDS = 2.0
"""How long what look like a title's lines wait for a table, before they count as one column."""

Reject = Callable[[Fault, str], None]
"""Takes why a record is left out, and its text."""


class _NotYet(Exception):
    """Stops the `csv` module, which would take a lack of lines for the end of the row."""


def read_table(lines: Lines, notify: Notify, reject: Reject) -> Iterator[Record]:
    if (layout := _await_layout(lines, notify)) is None:
        return
    if UNDECODED in layout.header.text:
        raise not_text(layout.header.line, lines.encoding)
    record_of, extras = row_reader(layout, notify), LiveExtras(layout, notify)
    splitter = _Splitter(lines, layout, notify, reject)
    while not splitter.is_over:
        for line, cells in extras.data(splitter.burst()):
            try:
                record = record_of(line, cells)
            except Fault as fault:
                reject(fault, layout.separator.join(cells))
            else:
                yield record


def _await_layout(lines: Lines, notify: Notify) -> Layout | None:
    """From the usual sample or, if the file is slow, once a row fits under a header."""
    top = lines.held
    size = count = tried = 0
    has_said_why = False
    titles_until = math.inf
    while True:
        if (line := lines.take()) is not None:
            size += len(line)
            count += bool(count) or not line.startswith("#")
        is_final = count >= SAMPLE_LINES or size >= SAMPLE_SIZE or (not line and lines.is_over)
        if not is_final and (line or (len(top) == tried and clock.now() < titles_until)):
            continue
        tried = len(top)
        if not any(map(str.strip, top)) and lines.is_over:
            return None
        try:
            layout = find_layout(first_lines(io.StringIO("".join(top), newline="")))
        except Fault as fault:
            if is_final:
                raise
            doubt = f"{fault} Waiting for more rows, which may settle it." if len(top) > 1 else ""
        else:
            fits = bool(layout.body and layout.fit)
            doubt = "" if layout.fit else "no row fits under a header yet. Waiting for one."
            if fits and layout.header.width == 1 and not is_plain_name(layout.header.filled[0]):
                titles_until = min(titles_until, clock.now() + TITLE_SECONDS)
                fits = clock.now() >= titles_until
            if is_final or fits:
                lines.give_back(layout.header.line - 1)
                return layout
        if doubt and not has_said_why:
            has_said_why = True
            notify(doubt)


class _Splitter:
    def __init__(self, lines: Lines, layout: Layout, notify: Notify, reject: Reject) -> None:
        self.is_over = False
        self._lines = lines
        self._layout = layout
        self._notify = notify
        self._reject = reject
        self._open_since: tuple[int, float] | None = None
        """The line of the quote that is open, and since when it has been."""

    def burst(self) -> Rows:
        """The rows that are whole by now."""
        lines, header, held = self._lines, self._layout.header, self._lines.held
        if held:  # Parsing them again is of no use until there is more.
            if lines.take() is None and not (lines.is_over or self._is_quote_stray()):
                return
            lines.give_back(0)
        while True:
            try:
                for row in split_rows(self._source(), lines.number, self._layout):
                    text = "".join(held)
                    held.clear()
                    if UNDECODED in text:
                        self._reject(not_text(row[0], lines.encoding), text)
                    elif row[0] != header.line:
                        yield row
            except _NotYet:
                break
            except Fault as fault:
                if fault.line == header.line:
                    raise
                # One stray quote must not cost the rows that it swallowed.
                at = fault.line - (lines.number - len(held))
                self._reject(fault, held[at])
                lines.give_back(at + 1)
            else:
                held.clear()
                break
        self.is_over = lines.is_over
        if self.is_over and '"' in (row_start := "".join(held).strip()):
            self._notify(f"left out the last row, whose quote is not closed: {shown(row_start)}")

    def _source(self) -> Iterator[str]:
        while (line := self._lines.take()) is not None:
            yield line.replace(UNDECODED, "?")
        if self._lines.gap is not Gap.END and not self._is_quote_stray():
            raise _NotYet

    def _is_quote_stray(self) -> bool:
        """Whether a quote has long been open, and the lines under it are rows in themselves."""
        lines, layout = self._lines, self._layout
        at = next((at for at, line in enumerate(lines.held) if '"' in line), None)
        if at is None or layout.header.width == 1:
            return False
        number = lines.number - len(lines.held) + at
        if self._open_since is None or self._open_since[0] != number:
            self._open_since = number, clock.now()
        if clock.now() - self._open_since[1] < OPEN_QUOTE_SECONDS and not lines.is_over:
            return False
        under = filter(str.strip, lines.held[at + 1 : at + SAMPLE_LINES])
        rows = list(csv.reader(under, delimiter=layout.separator))
        return sum(len(cells) in layout.row_lengths for cells in rows) > len(rows) / 2
