"""Opens a file or a stream so that it can be read twice: once to check it, once to send it."""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Self, TextIO

from duto.codecs.files.csv_rows import read_csv
from duto.codecs.files.formats import (
    FileFormat,
    check_encoding,
    format_of,
    name_of,
    not_text,
    refuse_known_binary,
    unreadable,
)
from duto.codecs.files.json_values import read_json, read_json_lines
from duto.codecs.files.record import Fault, Record, too_large
from duto.codecs.files.text import pieces, read_lines
from duto.errors import UsageError
from duto.model.envelope import BYTES, MAX_BODY_BYTES

_TEXT_READERS = {
    FileFormat.csv: read_csv,
    FileFormat.jsonl: read_json_lines,
    FileFormat.json: read_json,
    FileFormat.lines: read_lines,
}


class Source:
    """The records of a file, or of standard input if the path is "-"."""

    def __init__(
        self, path: str, file_format: FileFormat | None = None, encoding: str = "utf-8"
    ) -> None:
        self.skipped: list[str] = []
        """Notices about what the latest pass left out."""
        self._path = path
        self._name = name_of(path)
        self._format = file_format or format_of(path)
        self._encoding = encoding
        self._open_files = ExitStack()

    def __enter__(self) -> Self:
        check_encoding(self._encoding)
        with self._explaining_faults(), ExitStack() as files:
            self._file = self._open(files)
            self._open_files = files.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_files.close()

    def __iter__(self) -> Iterator[Record]:
        self.skipped.clear()
        record = None
        with self._explaining_faults():
            for record in self._records():
                if len(record.body) > MAX_BODY_BYTES:
                    raise too_large(record.line)
                yield record
        if record is None:
            self._notify("it holds no messages.")

    def _open(self, files: ExitStack) -> IO[bytes]:
        if self._path == "-":
            stream = sys.stdin.buffer
        else:
            stream = files.enter_context(Path(self._path).open("rb"))  # noqa: SIM115
            if stream.seekable():
                return stream
        spool = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(stream, spool)
        spool.flush()
        return spool

    def _records(self) -> Iterator[Record]:
        if self._format == FileFormat.raw:
            with self._from_start() as file:
                yield Record(1, file.read(MAX_BODY_BYTES + 1), BYTES)
            return
        self._refuse_binary()
        with self._as_text() as text:
            yield from _TEXT_READERS[self._format](text, self._notify)

    def _from_start(self) -> io.BufferedReader:
        """A reader of its own for each pass, which can be closed while the file stays open."""
        file = io.FileIO(self._file.fileno(), closefd=False)
        file.seek(0)
        return io.BufferedReader(file)

    @contextmanager
    def _as_text(self, errors: str = "strict") -> Iterator[TextIO]:
        # Only a table can hold line ends inside a value, where they must stay as they are.
        newline = "" if self._format == FileFormat.csv else None
        with io.TextIOWrapper(self._from_start(), self._encoding, errors, newline) as text:
            if text.read(1) != "\N{BYTE ORDER MARK}":
                text.seek(0)
            yield text

    def _refuse_binary(self) -> None:
        with self._from_start() as file:
            refuse_known_binary(self._path, file.read(8))
        with self._as_text() as text:
            if "\0" in text.readline(1024):
                raise not_text(1, self._encoding)

    @contextmanager
    def _explaining_faults(self) -> Iterator[None]:
        try:
            try:
                yield
            except UnicodeError:
                raise not_text(self._first_undecodable_line(), self._encoding) from None
        except Fault as fault:
            raise UsageError(f"{self._name}, {fault}") from None
        except OSError as error:
            raise unreadable(self._path, error) from None

    def _first_undecodable_line(self) -> int:
        # The decoder reads ahead, so the line on which a reader stopped is not the one at fault.
        try:
            with self._as_text(errors="replace") as text:
                line = 1
                for piece in pieces(text):
                    if "\N{REPLACEMENT CHARACTER}" in piece:
                        return line
                    line += piece.endswith(("\r", "\n"))
        except UnicodeError:  # UTF-16 refuses to start without its byte order mark.
            pass
        return 1

    def _notify(self, notice: str) -> None:
        self.skipped.append(f"{self._name}: {notice}")
