"""Follows the quotes and brackets of JSON, a piece at a time, without parsing it."""

import re
from itertools import accumulate

from duto.codecs.files.text import PIECE

_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(_STEPS))


class Outline:
    def __init__(self) -> None:
        self.deepest = 0
        self.spaces = 0
        """The bytes of white space between tokens."""
        self._first = b""
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def end_in(self, piece: bytes) -> int | None:
        """Takes the next piece of a value. Gives the offset of its end, if that is in the piece."""
        is_first, self._first = not self._first, self._first or piece[:1]
        piece = self._without_escapes(piece)
        if self._first == b'"':
            return piece.find(b'"', is_first) + 1 or None
        if self._first not in b"[{":
            found = re.search(rb"[\s,\]}]", piece)
            return found.start() if found else None
        parts = piece.split(b'"')
        outside = b"".join(parts[self._is_in_string :: 2])
        steps = map(_STEPS.__getitem__, outside.translate(None, _ALL_BUT_BRACKETS))
        depths = list(accumulate(steps, initial=self._depth))
        end = None
        if 0 in depths[1:]:
            del depths[depths.index(0, 1) + 1 :]
            end = self._after_brackets(len(depths) - 1, piece)
        self.deepest, self._depth = max(self.deepest, max(depths)), depths[-1]
        self.spaces += sum(map(outside.count, b" \t\n"))
        self._is_in_string ^= len(parts) % 2 == 0
        return end

    def _without_escapes(self, piece: bytes) -> bytes:
        """The same length, but every quote in it opens or closes a string."""
        if self._is_escaped:
            piece = b"_" + piece[1:]
        piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._is_escaped = piece.endswith(b"\\")
        return piece

    def _after_brackets(self, count: int, piece: bytes) -> int:
        start = piece.index(b'"') + 1 if self._is_in_string else 0
        tokens = re.compile(rb'"[^"]*"?|([][{}])').finditer(piece, start)
        return [token.end() for token in tokens if token[1]][count - 1]


def deepest(value: bytes) -> int:
    outline, start = Outline(), re.search(rb"\S|$", value)
    for at in range(start.start() if start else 0, len(value), PIECE):
        if outline.end_in(value[at : at + PIECE]) is not None:
            break
    return outline.deepest
