"""A pipe's dead letters, grouped by error."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import msgspec
from msgspec import Struct

from duto.blobs import with_body
from duto.brokers.interface import Queue
from duto.codecs import decode
from duto.control.locator import Location
from duto.errors import DutoError, UsageError
from duto.model.records import DeadLetter
from duto.model.text import counted, one_line, printable

LETTERS_GROUPED = 5000
GROUPING_SECONDS = 0.3
GROUPS_LISTED = 50
LETTERS_LISTED = 20
BODY_CHARACTERS = 20_000
BINARY_BYTES = 256

# Quoted values, and words with a digit. A number of three digits may be a status code, and stays
# where it follows a word that says so.
_PARTICULARS = re.compile(
    r"""(?i)((?:http|status|error|errno|code) \d{1,3}\b)"""
    r"""|(?<!\w)(?:'[^']*'|"[^"]*"|\d[\w.-]*|[a-f]+\d[\da-f-]{5,}\b)"""
)


class Listed(Struct):
    id: str
    trace: str
    error: str
    attempts: int
    died_at: float


class Opened(Struct):
    body: str
    content_type: str
    key: str | None
    headers: dict[str, str]
    error: str
    traceback: str


class ErrorGroup(Struct):
    kind: str
    """What its errors have in common."""
    title: str
    count: int
    letters: list[Listed]


class DeadSummary(Struct):
    total: int
    groups: list[ErrorGroup]
    """Largest first. They count only the letters that there was time to read."""


def kind_of(error: str) -> str:
    return _PARTICULARS.sub(lambda found: found[1] or "…", one_line(error))


def _letters(broker: Queue, pipes: Sequence[str]) -> Iterator[DeadLetter]:
    """Of a pipe, and of its batches if it is collected."""
    return chain.from_iterable(map(broker.dead_letters, pipes))


def summarise(broker: Queue, pipes: Sequence[str], total: int) -> DeadSummary:
    """The caller gives the `total`, since to count again would count the waiting messages too."""
    by_kind: dict[str, list[Listed]] = defaultdict(list)
    deadline = None
    for letter in islice(_letters(broker, pipes), LETTERS_GROUPED):
        envelope, error = letter.envelope, one_line(letter.error)
        by_kind[kind_of(letter.error)].append(
            Listed(envelope.id, envelope.trace, error, letter.attempts, letter.died_at)
        )
        deadline = deadline or time.monotonic() + GROUPING_SECONDS
        if time.monotonic() > deadline:
            break
    groups = [
        ErrorGroup(
            kind,
            letters[0].error if len({letter.error for letter in letters}) == 1 else kind,
            len(letters),
            letters[:LETTERS_LISTED],
        )
        for kind, letters in sorted(by_kind.items(), key=lambda pair: -len(pair[1]))
    ]
    return DeadSummary(total, groups[:GROUPS_LISTED])


def ids_of_kind(broker: Queue, pipes: Sequence[str], kind: str) -> list[str]:
    return [dead.envelope.id for dead in _letters(broker, pipes) if kind_of(dead.error) == kind]


def open_letter(location: Location, pipes: Sequence[str], id: str) -> Opened:
    def find(broker: Queue) -> DeadLetter | None:
        return next((d for d in _letters(broker, pipes) if d.envelope.id == id), None)

    if (letter := location.call(find)) is None:
        raise UsageError(
            f"{location.pipe!r} has no dead letter {id!r:.100}. It may have been retried since."
        )
    envelope = letter.envelope
    try:
        body = with_body(envelope, location.blob_store).body
        text = _as_text(decode(body, envelope.content_type, location.options.format, envelope.hint))
    except DutoError as error:
        text = str(error)
    if len(text) > BODY_CHARACTERS:
        text = f"{text[:BODY_CHARACTERS]}\n… `duto dead list --json` gives the whole body."
    return Opened(
        printable(text),
        envelope.content_type,
        envelope.key,
        envelope.headers or {},
        printable(letter.error),
        printable(letter.traceback),
    )


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        rest = "…" if len(value) > BINARY_BYTES else ""
        return f"{counted(len(value), 'byte')}: {value[:BINARY_BYTES]!r}{rest}"
    if isinstance(value, str):
        return value
    try:
        return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    except TypeError:  # MessagePack has keys and values that JSON lacks.
        return repr(value)
