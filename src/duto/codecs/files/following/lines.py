"""The whole lines of one file, as they arrive."""

import codecs
import io
import re
from collections import deque
from collections.abc import Iterator

from duto.codecs.files.following.arrivals import Gap
from duto.codecs.files.formats import not_text, refuse_known_binary
from duto.model.envelope import MAX_BODY_BYTES

UNDECODED = "\udfff"
"""Stands for bytes that are not text, so that they spoil one record and no more."""

_FIRST_LINE_WITH_NUL = re.compile(r"[^\r\n]{0,1023}\0")

codecs.register_error("duto.mark", lambda error: (UNDECODED, error.end))


def shown(text: str) -> str:
    """Of a record that is left out. From a stream, this may be the only copy."""
    text = text.strip("\r\n")
    return repr(
        text[:1000].replace(UNDECODED, "\N{REPLACEMENT CHARACTER}") + "..." * (len(text) > 1000)
    )


class Lines:
    def __init__(self, arrivals: Iterator[bytes | Gap], path: str, encoding: str) -> None:
        self.number = 1
        """Of the next line."""
        self.gap = Gap.QUIET
        """Why `take` last gave nothing."""
        self.held: list[str] = []
        """The lines that were taken since the reader last cleared this."""
        self.encoding = encoding
        self._arrivals = arrivals
        self._path = path
        self._decoder = codecs.getincrementaldecoder(encoding)("duto.mark")
        self._whole: deque[str] = deque()
        self._open_line: list[str] = []
        self._open_size = 0
        self._has_text = self._is_quiet = False
        self._cr = ""
        """Kept back, since it may be half of a CRLF."""
        self._has_given_cr = False

    @property
    def is_over(self) -> bool:
        return self.gap is not Gap.QUIET and not self._whole

    @property
    def unfinished(self) -> str:
        """The line whose end has not come."""
        return "".join(self._open_line)

    def take(self) -> str | None:
        """The next line with its end, unless that has yet to arrive."""
        while not self._whole:
            if self._is_quiet or self.gap is not Gap.QUIET:
                self._is_quiet = False
                return None
            arrival = next(self._arrivals, Gap.STOP)
            if isinstance(arrival, bytes):
                self._add(self._decode(arrival))
                continue
            self.gap, self._is_quiet = arrival, True
            if arrival is Gap.END:
                self._add(self._decode(b""))
            if self._cr or arrival is Gap.END:
                self._close_line(self._cr)
                self._cr, self._has_given_cr = "", True
        self.number += 1
        self.held.append(self._whole.popleft())
        return self.held[-1]

    def give_back(self, start: int) -> None:
        """The held lines from this one on are taken again."""
        self._whole.extendleft(reversed(self.held[start:]))
        self.number -= len(self.held[start:])
        self.held.clear()
        self._is_quiet |= self._has_given_cr  # So that no reader goes past an LF that may yet come.

    def _decode(self, chunk: bytes) -> str:
        if not self._has_text:
            refuse_known_binary(self._path, chunk)
        try:
            text = self._decoder.decode(chunk, final=not chunk)
        except UnicodeError:  # UTF-16 refuses to start without its byte order mark.
            raise not_text(1, self.encoding) from None
        if text and not self._has_text:
            self._has_text = True
            if _FIRST_LINE_WITH_NUL.match(text):
                raise not_text(1, self.encoding)
            return text.removeprefix("\N{BYTE ORDER MARK}")
        return text

    def _add(self, text: str) -> None:
        if not text:
            return
        if self._has_given_cr and text.startswith("\n"):
            text = text[1:]
            if self.held:
                self.held[-1] += "\n"
        text, self._has_given_cr = self._cr + text, False
        text, self._cr = (text[:-1], "\r") if text.endswith("\r") else (text, "")
        for piece in io.StringIO(text, newline=""):
            if piece.endswith(("\r", "\n")):
                self._close_line(piece)
            elif self._open_size <= MAX_BODY_BYTES:  # That is enough for it to be refused.
                self._open_line.append(piece)
                self._open_size += len(piece)

    def _close_line(self, last: str) -> None:
        if self._open_line:
            last = self.unfinished + last
            self._open_line, self._open_size = [], 0
        if last:
            self._whole.append(last)
