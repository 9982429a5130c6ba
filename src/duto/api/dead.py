"""Dead letters as users see them."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Any

from duto.api.receiving import body_reader
from duto.blobs import MissingBlob
from duto.codecs import BodyError, decode
from duto.control.locator import Location, Locator


@dataclass(frozen=True)
class DeadLetter:
    """A message that failed for good, as `Pipe.dead` gives it."""

    pipe: str
    body: Any
    """Plain data if it does not fit the pipe's type, and `None` if its blob is gone."""
    error: str
    traceback: str
    attempts: int
    _: KW_ONLY
    id: str = field(default="", compare=False)
    trace: str = field(default="", compare=False)
    key: str | None = field(default=None, compare=False)
    headers: Mapping[str, str] = field(default_factory=dict, compare=False)
    died_at: datetime | None = field(default=None, compare=False)


def read_dead(locator: Locator, pipe: str) -> Iterator[DeadLetter]:
    locations = locator.with_batches(pipe)
    return (letter for location in locations for letter in _letters(locator, pipe, location))


def _letters(locator: Locator, pipe: str, location: Location) -> Iterator[DeadLetter]:
    read = body_reader(locator, location)
    with location.connections.borrow(location.url) as broker:
        for letter in broker.dead_letters(location.pipe):
            envelope = letter.envelope
            try:
                body = read(envelope := location.with_body(envelope))
            except MissingBlob:
                body = None
            except BodyError:
                format = location.options.format
                body = decode(envelope.body, envelope.content_type, format, envelope.hint)
            yield DeadLetter(
                *(pipe, body, letter.error, letter.traceback, letter.attempts),
                id=envelope.id,
                trace=envelope.trace,
                key=envelope.key,
                headers=envelope.headers or {},
                died_at=datetime.fromtimestamp(letter.died_at, UTC),
            )
