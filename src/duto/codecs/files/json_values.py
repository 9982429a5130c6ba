"""Reads JSON and JSON Lines. Values keep their own spelling, so no number is rounded."""

import io
import json
import re
from collections.abc import Iterator
from typing import TextIO

import msgspec

from duto.codecs.files.json_outline import Outline, deepest
from duto.codecs.files.record import Fault, Notify, Record, quoted, too_large
from duto.codecs.files.text import PIECE, encoded_lines
from duto.model.envelope import JSON, MAX_BODY_BYTES, MAX_NESTING

_CHUNK = 64 * 1024
# A token cut by the end of the window, such as "fals" or "1.5e", stops the parser this near it.
_MARGIN = 16
_SPACE = re.compile(r"[ \t\n]*")
# It only finds where a value ends, so numbers of any length may stay text.
_scan = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode


def read_json_lines(text: TextIO, notify: Notify) -> Iterator[Record]:
    count, record = 0, None
    for number, line in enumerate(encoded_lines(text), 1):
        if line:
            count += 1
            yield (record := json_line(number, line))
    if count == 1 and record and record.body.startswith(b"["):
        notify("its one line is an array, which is one message. --file-format json splits it.")


def json_line(number: int, line: bytes) -> Record:
    remedy = "Put one JSON value on each line, or pass --file-format json for one document."
    return _record(number, line, remedy)


def read_json(text: TextIO, notify: Notify) -> Iterator[Record]:
    """An array's elements, or any other value whole. `text` must translate line ends."""
    window = _Window(text)
    if window.take("["):
        if not window.take("]"):
            yield window.take_value()
            while window.take(","):
                yield window.take_value()
            if not window.take("]"):
                raise window.invalid("expecting ',' or ']'")
    else:
        yield window.take_value()
    if window.peek():
        raise Fault(
            window.line,
            "there is more after the end of the JSON value. "
            "Remove it, or pass --file-format jsonl for one value a line.",
        )


class _Window:
    """Slides over a document, holding little more than its current value."""

    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text = text
        self._held = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._held, self._at):
                self._advance(space.end())
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def take_value(self) -> Record:
        self.peek()
        line, end = self.line, self._end_of_small_value()
        if end is None:
            value = self._take_large_value()
        else:
            value = self._held[self._at : end].encode()
            self._advance(end)
        return _record(line, value, "Correct it.")

    def invalid(self, cause: str) -> Fault:
        ahead = self._held[self._at :].partition("\n")[0]
        place = quoted(ahead) if ahead else "the end of the line"
        return Fault(self.line, f"not valid JSON ({cause} at {place}). Correct it.")

    def _take_large_value(self) -> bytes:
        """Parsing would take many times its size, so only its quotes and brackets are followed."""
        outline, value = Outline(), io.BytesIO()
        piece, end = self._held[self._at :].encode(), None
        while piece:
            end = outline.end_in(piece)
            value.write(piece[:end])
            if outline.deepest > MAX_NESTING:
                raise _too_deep(self.line)
            if value.tell() - outline.spaces > MAX_BODY_BYTES or value.tell() > 2 * MAX_BODY_BYTES:
                raise too_large(self.line)
            if end is not None:
                break
            piece = self._text.read(_CHUNK).encode()
        self._held, self._at = piece[end:].decode(), 0
        self.line += (whole := value.getvalue()).count(b"\n")
        return whole

    def _end_of_small_value(self) -> int | None:
        while len(self._held) - self._at <= PIECE:
            try:
                _, end = _scan(self._held, self._at)
            except RecursionError:
                raise _too_deep(self.line) from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    cause = re.sub("( starting)? at$", "", error.msg).lower()
                    raise self.invalid(cause) from None
            else:
                if not (self._near_end(end) and self._read_more()):
                    return end
        return None

    def _near_end(self, position: int) -> bool:
        return position > len(self._held) - _MARGIN

    def _advance(self, position: int) -> None:
        self.line += self._held.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        pending = len(self._held) - self._at
        # Doubling keeps the repeated scans of one large value linear.
        more = self._text.read(max(_CHUNK, pending))
        if more:
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)


def _record(line: int, value: bytes, remedy: str) -> Record:
    if value.count(b"[") + value.count(b"{") > MAX_NESTING and deepest(value) > MAX_NESTING:
        raise _too_deep(line)
    try:
        body = msgspec.json.format(value, indent=-1)
    except msgspec.DecodeError as error:
        cause = str(error).removeprefix("JSON is malformed: ").partition(" (byte")[0].lower()
        if place := re.search(r"\(byte (\d+)", str(error)):
            line += value.count(b"\n", 0, int(place[1]))
        start = value[:1000].decode(errors="ignore").strip()
        raise Fault(line, f"{quoted(start)} is not valid JSON ({cause}). {remedy}") from None
    # The caller still holds the value, so an equal copy would double the memory.
    return Record(line, body if len(body) < len(value) else value, JSON)


def _too_deep(line: int) -> Fault:
    return Fault(line, f"this value is nested more than {MAX_NESTING} levels deep. Flatten it.")
