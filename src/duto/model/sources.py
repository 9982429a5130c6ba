"""A source is a filter that reads ticks, one at a time in the whole fleet.

Its pipe is empty between ticks. The rest is in these named values, as MessagePack whose fields are
only ever added. Each has one writer at a time, so no commit conflicts with another:

- `source/PIPE/timetable`, by a runner as it starts;
- `source/PIPE/last` and `cursor/PIPE/value`, by the commit that ends a tick;
- `cursor/PIPE/reset`, by an operator.
"""

from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct

from duto.model.envelope import DEFAULT_PRIORITY, JSON, MIB, Envelope, Outgoing, new_id
from duto.model.schedules import Schedule

PIPE_PREFIX = "source."
MAX_CURSOR_BYTES = 32 * MIB


class WatchSpec(Struct, frozen=True):
    folder: str
    pattern: str
    """Within the folder."""
    settle: float
    rows: bool = False
    file_format: str | None = None
    encoding: str = "utf-8"


class SourceSpec(Struct, frozen=True, omit_defaults=True):
    schedule: Schedule
    watch: WatchSpec | None = None


class WatchedFile(Struct, frozen=True):
    path: str
    """Within the folder, and quoted as in a URL, since a file's name need not be text."""
    size: int
    modified_ns: int
    rows_sent: int = 0


class TickBody(Struct, omit_defaults=True):
    """As JSON, it is the body of a tick's message."""

    at: datetime | None
    """`None` stands for the time at which the store took the message."""
    cause: Literal["schedule", "request", "again"]
    file: WatchedFile | None = None

    @classmethod
    def of(cls, envelope: Envelope) -> "TickBody":
        """Anything else that is sent to a source's pipe is a request for a tick."""
        try:
            body = msgspec.json.decode(envelope.body, type=cls)
        except (msgspec.DecodeError, ValueError, RecursionError):
            body = cls(None, "request")
        body.at = body.at or datetime.fromtimestamp(envelope.sent_at, UTC)
        return body

    @property
    def seconds(self) -> float:
        return self.at.timestamp() if self.at else 0.0

    def addressed_to(self, pipe: str) -> Outgoing:
        id = new_id()
        # The hook is for a subclass that users' code has put in place of `datetime`.
        body = msgspec.json.encode(self, enc_hook=lambda moment: moment.isoformat())
        envelope = Envelope(id, id, body, JSON)
        if self.cause == "schedule":
            envelope.dedupe = f"tick {self.seconds:.3f}"  # Every runner sends it.
        elif self.cause == "again":
            envelope.priority = DEFAULT_PRIORITY + 1  # One piece of work ends before the next.
        return Outgoing(pipe, envelope)


class Cursor(Struct, frozen=True):
    body: bytes = b"null"
    content_type: str = JSON
    hint: str | None = None
    reset: str = ""
    """The id of the last reset before it. After another, it no longer counts."""


class LastTick(Struct):
    at: float | None = None
    ended_at: float = 0.0
    scheduled_at: float | None = None
    """Of the latest that the schedule caused."""


class SourceState(Struct):
    """What the tick before left, as it stood once this one was claimed."""

    cursor: Cursor
    last: LastTick
