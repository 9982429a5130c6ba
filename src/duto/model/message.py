"""A message as users see it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from duto.errors import UsageError
from duto.model.checks import Seconds, check_number, check_whole, in_seconds
from duto.model.envelope import MAX_HEADER_BYTES, MAX_KEY_BYTES, MAX_PRIORITY, Envelope, Outgoing

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Message(Generic[T]):
    """A body with its settings. Return or send one to set them; ask for one to read them."""

    body: T
    _: KW_ONLY
    to: str | Sequence[str] | None = None
    """Picks among the filter's declared output pipes."""
    key: str | None = None
    priority: int | None = None
    """0 to 7, and higher goes first. Left out, it is inherited, or else 3."""
    delay: Seconds | None = None
    ttl: Seconds | None = None
    dedupe: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    cost: float | None = None
    """What it counts against a rate, such as tokens. Left out, it is 1."""
    debounce: Seconds | None = None
    """Wait this long, and replace the debounced message of this key that still waits."""
    id: str = ""
    """Set by Duto, as are the fields below. The same on every retry."""
    trace: str = ""
    """The id of the message that entered the pipeline."""
    attempt: int = 1
    sent_at: datetime | None = None
    error: str | None = None
    """In a pipe that is a filter's `dead_to`: why the message died."""

    def __post_init__(self) -> None:
        if self.id:
            return  # A delivered message is taken as it is, whoever sent it.
        for option, text in (("key", self.key), ("dedupe", self.dedupe)):
            if text is not None and not 0 < _size(option, text) <= MAX_KEY_BYTES:
                raise UsageError(f"{option} must be 1 to {MAX_KEY_BYTES:,} bytes of text.")
        if self.priority is not None:
            check_whole("priority", self.priority, 0, MAX_PRIORITY)
        delay, ttl = in_seconds(self.delay), in_seconds(self.ttl)
        if delay is not None:
            check_number("delay", delay, zero=True)
        if ttl is not None:
            check_number("ttl", ttl, zero=False)
            if delay is not None and ttl <= delay:
                raise UsageError(
                    f"ttl={ttl} would end before delay={delay} does. "
                    "A ttl counts from the send, so make it the longer."
                )
        if self.headers:
            _check_headers(self.headers)
        if self.cost is not None:
            check_number("cost", self.cost, zero=False, unit="units of the rate")
        if self.debounce is not None:
            check_number("debounce", debounce := in_seconds(self.debounce), zero=False)
            if ttl is not None and ttl <= debounce:
                raise UsageError(f"ttl={ttl} would end before debounce={debounce} does.")


def _size(what: str, text: object) -> int:
    if not isinstance(text, str):
        raise UsageError(f"{what} must be text, not {text!r:.100}. Convert it with str().")
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        encoded = b"\0"
    if b"\0" in encoded:
        raise UsageError(f"{what} must be Unicode text with no NUL, not {text!r:.100}.")
    return len(encoded)


def _check_headers(headers: object) -> None:
    if not isinstance(headers, Mapping):
        raise UsageError(f"headers must be a dict of text, not {headers!r:.100}.")
    size = sum(_size("A header name", k) + _size(f"Header {k!r}", v) for k, v in headers.items())
    if size > MAX_HEADER_BYTES:
        raise UsageError(
            f"headers take {size:,} bytes, over the limit of {MAX_HEADER_BYTES:,}. "
            "Move the data into the body."
        )


def delivered(envelope: Envelope, body: Any, attempt: int = 1) -> Message[Any]:
    return Message(
        body,
        key=envelope.key,
        priority=envelope.priority,
        headers=MappingProxyType(envelope.headers or {}),
        id=envelope.original or envelope.id,
        trace=envelope.trace,
        attempt=attempt,
        sent_at=datetime.fromtimestamp(envelope.sent_at, UTC),
        error=envelope.error,
    )


def apply_settings(message: Message[Any], outgoing: Outgoing) -> None:
    """Override what `outgoing` has inherited with what `message` sets."""
    envelope = outgoing.envelope
    if message.key is not None:
        envelope.key = message.key
    if message.priority is not None:
        envelope.priority = message.priority
    if message.headers:
        envelope.headers = {**(envelope.headers or {}), **message.headers}
    if message.ttl is not None:
        envelope.ttl = in_seconds(message.ttl)
    if message.dedupe is not None:
        envelope.dedupe = message.dedupe
    if message.delay is not None:
        outgoing.delay = in_seconds(message.delay)
    if message.cost is not None:
        envelope.cost = float(message.cost)
    if message.debounce is not None:
        outgoing.debounce = float(in_seconds(message.debounce))


def check_debounce(outgoing: Outgoing) -> None:
    """Once all of a debounced message's settings are in place."""
    envelope = outgoing.envelope
    if envelope.key is None:
        raise UsageError("debounce replaces the waiting message of a key, so it needs a key=.")
    if outgoing.delay or envelope.dedupe is not None:
        raise UsageError("debounce cannot go with delay or dedupe. Leave one of them out.")
    if envelope.groups:
        raise UsageError(
            "debounce cannot be used in a job, or for a part of a join, since those wait for "
            "each of their messages."
        )
