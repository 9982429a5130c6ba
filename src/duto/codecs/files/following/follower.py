"""The records of a stream or a growing file, of which a bad one does not end the reading."""

from collections.abc import Callable, Iterator
from contextlib import closing

from duto.codecs.files.following.arrivals import Gap, arrivals
from duto.codecs.files.following.lines import Lines, shown
from duto.codecs.files.following.table import read_table
from duto.codecs.files.formats import (
    FileFormat,
    check_encoding,
    format_of,
    name_of,
    not_text,
    unreadable,
)
from duto.codecs.files.json_values import json_line
from duto.codecs.files.record import Fault, Notify, Record, too_large
from duto.errors import UsageError
from duto.model.envelope import MAX_BODY_BYTES, TEXT

_WHY_NOT = {
    FileFormat.json: "a JSON document is not whole until it ends. For one value a line, pass "
    "--file-format jsonl",
    FileFormat.raw: "--file-format raw makes one message of the whole file, once it has ended. "
    "For a message a line, pass --file-format lines",
}


class Follower:
    def __init__(
        self,
        path: str,
        file_format: FileFormat | None,
        encoding: str,
        tell: Notify,
        is_stopped: Callable[[], bool],
    ) -> None:
        self.rejected = 0
        self.format = file_format or format_of(path)
        if self.format in _WHY_NOT:
            raise UsageError(f"--follow cannot read {name_of(path)}: {_WHY_NOT[self.format]}.")
        check_encoding(encoding)
        self._path = path
        self._name = name_of(path)
        self._encoding = encoding
        self._tell = tell
        self._is_stopped = is_stopped

    def __iter__(self) -> Iterator[Record]:
        try:
            with closing(arrivals(self._path, self._notify, self._is_stopped)) as arriving:
                while True:
                    lines = Lines(arriving, self._path, self._encoding)
                    yield from self._records(lines)
                    if lines.gap is Gap.STOP:
                        break
        except Fault as fault:
            raise UsageError(f"{self._name}, {fault}") from None
        except OSError as error:
            raise unreadable(self._path, error) from None
        if lines.unfinished.strip():
            self._notify(f"left out the last line, which has no end: {shown(lines.unfinished)}")

    def reject(self, why: Exception, text: str) -> None:
        """`why` starts with the record's line."""
        self.rejected += 1
        cause = str(why)
        self._tell(f"{self._name}, {cause[:1].lower()}{cause[1:]} Left out: {shown(text)}")

    def _records(self, lines: Lines) -> Iterator[Record]:
        is_table = self.format is FileFormat.csv
        for record in (
            read_table(lines, self._notify, self.reject) if is_table else self._by_line(lines)
        ):
            if len(record.body) > MAX_BODY_BYTES:
                self.reject(too_large(record.line), record.body[:2000].decode(errors="replace"))
            else:
                yield record

    def _by_line(self, lines: Lines) -> Iterator[Record]:
        while not lines.is_over:
            line = lines.take()
            lines.held.clear()
            if line and not line.isspace():
                try:
                    record = self._record(lines.number - 1, line)
                except Fault as fault:
                    self.reject(fault, line)
                else:
                    yield record

    def _record(self, number: int, line: str) -> Record:
        try:
            body = line.rstrip("\r\n").encode()
        except UnicodeError:  # It holds the mark of bytes that could not be decoded.
            raise not_text(number, self._encoding) from None
        if len(body) > MAX_BODY_BYTES:
            raise too_large(number)
        is_json = self.format is FileFormat.jsonl
        return json_line(number, body) if is_json else Record(number, body, TEXT)

    def _notify(self, notice: str) -> None:
        self._tell(f"{self._name}: {notice}")
