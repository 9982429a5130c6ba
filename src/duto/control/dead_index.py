"""A pipe's dead letters in memory, grouped by error, so that any page of them is at hand."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field

from msgspec import Struct

from duto.control.body_text import body_text
from duto.control.dead import Choice, Found, each_letter, is_part
from duto.control.error_kinds import kind_of
from duto.control.locator import Locator
from duto.model.text import one_line

GROUPS_A_PAGE = 50
LETTERS_A_PAGE = 20
MOST_LETTERS = 250_000
KEPT_BYTES = 100 * 2**20
"""Of bodies and tracebacks. Past this, a letter is read again when it is opened."""
LARGEST_KEPT = 64 * 1024
PREVIEW_CHARACTERS = 160


class Listed(Struct, gc=False):
    id: str
    trace: str
    error: str
    attempts: int
    died_at: float
    preview: str
    is_part: bool


class ErrorGroup(Struct):
    kind: str
    """What its errors have in common."""
    title: str
    count: int
    parts: int
    """How many of them belong to a join."""
    start: int
    letters: list[Listed]
    """One page, from `start`."""


class DeadSummary(Struct):
    total: int
    """Of the pipe, whatever was searched for."""
    groups: list[ErrorGroup]
    """One page, from `start`, largest first."""
    start: int
    group_count: int
    count: int
    parts: int
    died_by: float
    """The latest death among those counted."""
    read: int
    is_complete: bool
    """Otherwise the reading goes on, and the figures grow."""
    is_cut: bool
    """There are more than can be listed at once."""


@dataclass
class _Group:
    title: str
    parts: int = 0
    letters: list[Found | Listed] = field(default_factory=list)


class DeadIndex:
    """One thread adds to it while others read."""

    def __init__(self) -> None:
        self.kept: dict[str, Found] = {}
        self.read = self.count = 0
        self.is_complete = False
        self._groups: dict[str, _Group] = {}
        self._tracebacks: dict[str, str] = {}
        self._bytes = 0
        self._died_by = 0.0

    def add(self, found: Found) -> None:
        letter, kind = found.letter, kind_of(found.letter.error)
        if (group := self._groups.get(kind)) is None:
            group = self._groups[kind] = _Group(one_line(letter.error))
        elif group.title != kind and group.title != one_line(letter.error):
            group.title = kind
        self._died_by = max(self._died_by, letter.died_at)
        group.letters.append(found if self._keep(found) else _listed(found))
        group.parts += is_part(letter.envelope)
        self.count += 1

    def _keep(self, found: Found) -> bool:
        letter, size = found.letter, len(found.letter.envelope.body)
        if size > LARGEST_KEPT or self._bytes > KEPT_BYTES:
            return False
        self._bytes += size + (letter.traceback not in self._tracebacks) * len(letter.traceback)
        letter.traceback = self._tracebacks.setdefault(letter.traceback, letter.traceback)
        self.kept[letter.envelope.id] = found
        return True

    def summary(self, total: int, start: int, starts: dict[str, int]) -> DeadSummary:
        """`start` is that of the page of groups, and `starts` are those of their letters."""
        is_complete, groups = self.is_complete, list(self._groups.items())
        groups.sort(key=lambda pair: -len(pair[1].letters))
        start = _within(start, len(groups), GROUPS_A_PAGE)
        page = groups[start : start + GROUPS_A_PAGE]
        return DeadSummary(
            total,
            [_page_of(kind, group, starts.get(kind, 0)) for kind, group in page],
            start,
            len(groups),
            self.count,
            sum(group.parts for _, group in groups),
            self._died_by,
            self.read,
            is_complete,
            is_cut=self.count >= MOST_LETTERS,
        )


def index_letters(locator: Locator, pipe: str, match: str) -> Generator[DeadIndex]:
    """Gives the one index again and again as it grows."""
    index, choice, shown_at = DeadIndex(), Choice(match), time.monotonic()
    yield index
    with closing(each_letter(locator, pipe)) as letters:
        for found in letters:
            index.read += 1
            if choice.has(found):
                index.add(found)
            if index.count >= MOST_LETTERS:
                break
            if time.monotonic() > shown_at + 0.1:
                shown_at = time.monotonic()
                yield index
    index.is_complete = True


def _within(start: int, count: int, page: int) -> int:
    return max(0, min(start, (count - 1) // page * page))


def _page_of(kind: str, group: _Group, start: int) -> ErrorGroup:
    start = _within(start, len(group.letters), LETTERS_A_PAGE)
    page = group.letters[start : start + LETTERS_A_PAGE]
    letters = [one if isinstance(one, Listed) else _listed(one) for one in page]
    return ErrorGroup(kind, group.title, len(group.letters), group.parts, start, letters)


def _listed(found: Found) -> Listed:
    letter, envelope = found.letter, found.letter.envelope
    if envelope.blob is None:
        text = body_text(envelope, found.location.options.format).text
    else:
        text = "(a large body, kept in a blob)"
    return Listed(
        envelope.id,
        envelope.trace,
        one_line(letter.error),
        letter.attempts,
        letter.died_at,
        one_line(text[: 2 * PREVIEW_CHARACTERS], PREVIEW_CHARACTERS),
        is_part(envelope),
    )
