"""A pipe, as a program outside the pipeline holds it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic

from duto.api.receiving import receiving, without_unreadable
from duto.api.sending import Sender
from duto.codecs import BodyError, decode
from duto.control.locator import Location, Locator
from duto.errors import UsageError
from duto.model.checks import check_number, check_whole
from duto.model.envelope import Envelope
from duto.model.message import Message, delivered
from duto.model.records import Delivery
from duto.system import clock
from duto.telemetry import spans

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")


class Pipe(Generic[T]):
    """Made by `Pipeline.pipe`. It may be used from many threads, and after `fork()`."""

    def __init__(self, name: str, locator: Locator) -> None:
        self.name = name
        self._locator = locator

    def __repr__(self) -> str:
        return f"<duto.Pipe {self.name}>"

    def send(
        self,
        body: T | Message[T],
        *,
        key: str | None = None,
        priority: int | None = None,
        delay: float | None = None,
        ttl: float | None = None,
        dedupe: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        connection: object = None,
    ) -> str:
        """Store one message durably, and return its id.

        Waits while the pipe is full; after `timeout` seconds, raises `PipeFull`. With a psycopg
        `connection`, the message is part of that connection's transaction.
        """
        settings = _settings(key, priority, delay, ttl, dedupe, headers)
        sender = Sender(self._locator, self.name, timeout, connection)
        with spans.sending(self.name, sender):
            sender.store([sender.prepare(body, settings)])
        return sender.last_id

    async def asend(
        self,
        body: T | Message[T],
        *,
        key: str | None = None,
        priority: int | None = None,
        delay: float | None = None,
        ttl: float | None = None,
        dedupe: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> str:
        """As `send`, without blocking the event loop."""
        import asyncio  # Slow to import, and most programs never need it.

        settings = _settings(key, priority, delay, ttl, dedupe, headers)
        sender = await asyncio.to_thread(Sender, self._locator, self.name, timeout)
        with spans.sending(self.name, sender):
            unsent = [sender.prepare(body, settings)]
            while unsent:
                await asyncio.sleep(await asyncio.to_thread(sender.offer, unsent))
        return sender.last_id

    def send_many(
        self,
        messages: Iterable[T | Message[T]],
        *,
        timeout: float | None = None,
        connection: object = None,
    ) -> int:
        """Store bodies or `Message`s in chunks, and return how many. An error has it as `sent`."""
        if not isinstance(messages, Iterable) or isinstance(messages, str | bytes | Mapping):
            raise UsageError(
                f"send_many takes many messages, not one {type(messages).__name__}. "
                "Use send, or put it in a list."
            )
        sender = Sender(self._locator, self.name, timeout, connection)
        with spans.sending(self.name, sender, is_batch=True):
            may_stall = not isinstance(messages, list | tuple | range)
            sender.stream(map(sender.prepare, messages), may_stall=may_stall)
        return sender.sent

    @contextmanager
    def receive(self, *, limit: int = 100, wait: float = 0.0) -> Iterator[Iterator[Message[T]]]:
        """Yield up to `limit` messages as they arrive, for up to `wait` seconds in all.

        A clean exit removes those iterated and puts back the rest. An exception puts back all.
        A message whose body is gone, or does not fit the pipe's type, becomes a dead letter.
        """
        check_whole("limit", limit)
        check_number("wait", wait, zero=True)
        location = self._locator.locate(self.name)
        read = self._reader(location)
        until = clock.now() + wait
        iterated: list[Delivery] = []

        def arrivals() -> Iterator[Message[T]]:
            while len(iterated) < limit and (page := receiver.take(limit - len(iterated), until)):
                for delivery, body in receiver.readable(page, read):
                    iterated.append(delivery)
                    yield delivered(delivery.envelope, body, delivery.attempts + 1)

        with receiving(location) as receiver:
            yield arrivals()
            receiver.remove(iterated)

    def peek(self, *, limit: int = 10) -> list[Message[T]]:
        """The next messages, left in the pipe."""
        check_whole("limit", limit)
        location = self._locator.locate(self.name)
        envelopes = location.call(lambda broker: list(islice(broker.peek(self.name), limit)))
        readable = without_unreadable(envelopes, self._reader(location))
        return [delivered(envelope, body) for envelope, body in readable]

    def _reader(self, location: Location) -> Callable[[Envelope], Any]:
        format = location.options.format
        decoder = self._locator.types.decoder(self.name, format)

        def read(envelope: Envelope) -> Any:
            body = location.with_body(envelope).body
            try:
                return decoder(body, envelope.content_type, envelope.hint)
            except BodyError:
                if decoder.annotation is not Any:
                    raise
                return decode(body, envelope.content_type, format, envelope.hint)

        return read


def _settings(
    key: str | None,
    priority: int | None,
    delay: float | None,
    ttl: float | None,
    dedupe: str | None,
    headers: Mapping[str, str] | None,
) -> Message[None]:
    return Message(
        None, key=key, priority=priority, delay=delay, ttl=ttl, dedupe=dedupe, headers=headers or {}
    )
