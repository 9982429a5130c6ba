"""Reads JSON and JSON Lines. Values keep their own spelling, so no number is rounded."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import TextIO

import msgspec

from duto.envelope import JSON, MAX_BODY_BYTES, MAX_NESTING
from duto.files.record import Fault, Notify, Record, quoted, too_large
from duto.files.text import bounded_lines

_CHUNK = 64 * 1024
# A token cut by the end of the window, such as "fals" or "1.5e", stops the parser this near it.
_MARGIN = 16
_SPACE = re.compile(r"[ \t\n]*")
_ALL_BUT_BRACKETS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^"\[\]{}]++')
# It only finds where a value ends, so numbers of any length may stay text.
_scan = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode


def read_json_lines(text: TextIO, notify: Notify) -> Iterator[Record]:
    remedy = "Put one JSON value on each line, or pass --file-format json for one document."
    count, record = 0, None
    for number, line in enumerate(bounded_lines(text), 1):
        if not line.isspace():
            count += 1
            yield (record := _record(number, line, remedy))
    if count == 1 and record and record.body.startswith(b"["):
        notify("its one line is an array, which is one message. --file-format json splits it.")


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
        end = self._end_of_value()
        record = _record(self.line, self._held[self._at : end], "Correct the value starting here.")
        self._advance(end)
        return record

    def invalid(self, cause: str) -> Fault:
        ahead = self._held[self._at :].partition("\n")[0]
        place = quoted(ahead) if ahead else "the end of the line"
        return Fault(self.line, f"not valid JSON ({cause} at {place}). Correct it.")

    def _end_of_value(self) -> int:
        while True:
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

    def _near_end(self, position: int) -> bool:
        return position > len(self._held) - _MARGIN

    def _advance(self, position: int) -> None:
        self.line += self._held.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        pending = len(self._held) - self._at
        if pending > MAX_BODY_BYTES + _MARGIN:
            raise too_large(self.line)
        # Doubling keeps the repeated scans of one large value linear.
        more = self._text.read(max(_CHUNK, pending))
        if more:
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)


def _record(line: int, value: str, remedy: str) -> Record:
    try:
        body = msgspec.json.format(value.encode(), indent=-1)
    except RecursionError:
        raise _too_deep(line) from None
    except msgspec.DecodeError as error:
        cause = str(error).removeprefix("JSON is malformed: ").partition(" (byte")[0].lower()
        raise Fault(
            line, f"{quoted(value.strip())} is not valid JSON ({cause}). {remedy}"
        ) from None
    if body.count(b"[") + body.count(b"{") > MAX_NESTING and _depth(body) > MAX_NESTING:
        raise _too_deep(line)
    return Record(line, body, JSON)


def _depth(body: bytes) -> int:
    brackets = _ALL_BUT_BRACKETS.sub(b"", body)
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)


def _too_deep(line: int) -> Fault:
    return Fault(line, f"this value is nested more than {MAX_NESTING} levels deep. Flatten it.")
