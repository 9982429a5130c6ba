"""Retrying a dead letter with a corrected body."""

from functools import partial

import msgspec
from msgspec.structs import replace

from duto.blobs import MissingBlob, Writer
from duto.brokers import traits_of
from duto.codecs import has_notes
from duto.control import events
from duto.control.body_text import body_text
from duto.control.dead import Found, each_letter, no_such_letter, why_not_editable
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.model.envelope import MIB, Envelope
from duto.model.text import storable

ORIGINAL_CHARACTERS = MIB


def parse_body(text: str, *, as_json: bool) -> object:
    try:
        return msgspec.json.decode(text) if as_json else text
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(f"The corrected body is not JSON: {error}. Nothing was done.") from None


def retry_corrected(locator: Locator, pipe: str, id: str, body: object) -> None:
    """It stays the same message: with its id, its key's turn, and its place in a join or a job."""
    found = _only_letter(locator, pipe, id)
    if reason := why_not_editable(found):
        raise UsageError(f"This dead letter cannot be corrected. {reason} Retry it as it is.")
    location, corrected = found.location, _with_new_body(locator, found, body)
    # First, so that no crash can lose the original.
    location.call(partial(events.record, [events.edit_entry(id, pipe, _original(found))]))
    if not location.call_and_sweep(lambda broker: broker.retry_dead_as(pipe, corrected)):
        raise no_such_letter(pipe, id)


def _only_letter(locator: Locator, pipe: str, id: str) -> Found:
    named = [found for found in each_letter(locator, pipe) if found.letter.envelope.id == id]
    if not named:
        raise no_such_letter(pipe, id)
    if len(named) > 1:
        raise UsageError(
            f"{len(named):,} dead letters share that id, so a correction would overwrite them all. "
            "Send the corrected body as a new message instead."
        )
    return named[0]


def _with_new_body(locator: Locator, found: Found, value: object) -> Envelope:
    location, old = found.location, found.letter.envelope
    limit = traits_of(location.url).body_limit(location.options)
    encode = locator.types.encoder(location.pipe, location.options.format, limit, None)
    body, content_type, hint = encode(value)
    if hint is None and content_type == old.content_type and not has_notes(old.hint):
        hint = old.hint  # A table's row is still one.
    new = replace(old, body=body, content_type=content_type, hint=hint, blob=None)
    if (blobs := location.blob_store) is not None and len(body) > blobs.threshold:
        new.body, new.blob = b"", blobs.put(body, Writer.SENDER)
    return new


def _original(found: Found) -> str:
    location, letter = found
    try:
        text = body_text(location.with_body(letter.envelope), location.options.format).text
    except MissingBlob as error:
        text = str(error)
    return storable(text, ORIGINAL_CHARACTERS)
