"""Finding a pipe's dead letters, and opening one."""

import math
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Literal, NamedTuple

from msgspec import Struct

from duto.blobs import MissingBlob
from duto.codecs import has_notes
from duto.control.body_text import body_text
from duto.control.error_kinds import kind_of
from duto.control.locator import Location, Locator
from duto.errors import DutoError, UsageError
from duto.model.batches import BATCH, is_shared
from duto.model.envelope import Envelope
from duto.model.jobs import is_job
from duto.model.records import DeadLetter
from duto.model.sources import PIPE_PREFIX
from duto.model.text import printable

BODY_CHARACTERS = 20_000


class Found(NamedTuple):
    location: Location
    letter: DeadLetter


class Choice(NamedTuple):
    """Some of a pipe's dead letters. With no field given, all."""

    match: str = ""
    kind: str | None = None
    died_by: float = math.inf

    def has(self, found: Found) -> bool:
        return (
            found.letter.died_at <= self.died_by
            and (self.kind is None or self.kind == kind_of(found.letter.error))
            and (not self.match or _matches(found, self.match))
        )


class Opened(Struct):
    body: str
    content_type: str
    key: str | None
    headers: dict[str, str]
    error: str
    traceback: str
    is_cut: bool
    edited_as: Literal["text", "json"] | None
    """`None` if `body` cannot stand for the body, to correct it."""


def each_letter(locator: Locator, pipe: str) -> Generator[Found]:
    """Of a pipe, and of its batches if it is collected."""
    for location in locator.with_batches(pipe):
        with location.connections.borrow(location.url) as broker:
            for letter in broker.dead_letters(location.pipe):
                yield Found(location, letter)


def chosen_ids(locator: Locator, pipe: str, choice: Choice) -> list[str]:
    return [found.letter.envelope.id for found in each_letter(locator, pipe) if choice.has(found)]


def find_letter(locator: Locator, pipe: str, id: str) -> Found:
    with closing(each_letter(locator, pipe)) as letters:
        if found := next((one for one in letters if one.letter.envelope.id == id), None):
            return found
    raise no_such_letter(pipe, id)


def no_such_letter(pipe: str, id: str) -> UsageError:
    return UsageError(
        f"{pipe!r} has no dead letter {id!r:.100}. It may have been retried or deleted since. "
        f"See `duto dead list {pipe}`."
    )


def is_part(envelope: Envelope) -> bool:
    """Whether to delete it would discard the other parts of a join."""
    groups = envelope.groups or ()
    return envelope.original is not None or any(
        not is_job(member.group) and not is_shared(member) for member in groups
    )


def why_not_editable(found: Found) -> str | None:
    if found.letter.envelope.content_type == BATCH:
        return "It is a batch, whose members are fixed."
    if found.location.pipe.startswith(PIPE_PREFIX):
        return "It is a source's tick, which has no body of yours."
    return None


def open_letter(found: Found) -> Opened:
    location, letter = found
    envelope = letter.envelope
    try:
        body = body_text(location.with_body(envelope), location.options.format)
        text, kind = body.spaced(2), body.kind
    except DutoError as error:
        text, kind = str(error), "other"
    shown = printable(text[:BODY_CHARACTERS])
    return Opened(
        shown,
        envelope.content_type,
        envelope.key,
        envelope.headers or {},
        printable(letter.error),
        printable(letter.traceback),
        is_cut=len(text) > BODY_CHARACTERS,
        edited_as=None if kind == "other" or shown != text or why_not_editable(found) else kind,
    )


def whole_body(found: Found) -> bytes:
    envelope = found.location.with_body(found.letter.envelope)
    # Duto's notes may hold what the body's own library hides, such as a secret.
    if envelope.content_type == BATCH or has_notes(envelope.hint):
        return body_text(envelope, found.location.options.format).text.encode()
    return envelope.body


def _matches(found: Found, text: str) -> bool:
    location, letter = found
    envelope, needle = letter.envelope, text.casefold()
    # Only whole ids, since a few digits are in many of them by chance.
    if text in (envelope.id, envelope.trace, envelope.key) or needle in letter.error.casefold():
        return True
    if envelope.blob is not None:
        with suppress(MissingBlob):
            envelope = location.with_body(envelope)
    body = body_text(envelope, location.options.format)
    if body.kind == "other":
        return text.encode(errors="surrogateescape") in envelope.body
    return needle in body.text.casefold() or (" " in text and needle in body.spaced(0).casefold())
