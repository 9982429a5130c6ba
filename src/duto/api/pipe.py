"""A pipe, as a program outside the pipeline holds it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic

from duto.api.dead import DeadLetter, read_dead
from duto.api.job import Job
from duto.api.receiving import body_reader, receiving, without_unreadable
from duto.api.sending import Sender, Submitter
from duto.control import actions
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.model.checks import Seconds, check_number, check_whole, in_seconds
from duto.model.jobs import DEFAULT_KEEP_SECONDS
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
        delay: Seconds | None = None,
        ttl: Seconds | None = None,
        dedupe: str | None = None,
        headers: Mapping[str, str] | None = None,
        cost: float | None = None,
        debounce: Seconds | None = None,
        timeout: Seconds | None = None,
        connection: object = None,
    ) -> str:
        """Store one message durably, and return its id.

        Waits while the pipe is full; after `timeout` seconds, raises `PipeFull`. With a
        `connection`, the message exists only if that connection's transaction commits.
        """
        settings = _settings(key, priority, delay, ttl, dedupe, headers, cost, debounce)
        return self._send(Sender(self._locator, self.name, timeout, connection), body, settings)

    async def asend(
        self,
        body: T | Message[T],
        *,
        key: str | None = None,
        priority: int | None = None,
        delay: Seconds | None = None,
        ttl: Seconds | None = None,
        dedupe: str | None = None,
        headers: Mapping[str, str] | None = None,
        cost: float | None = None,
        debounce: Seconds | None = None,
        timeout: Seconds | None = None,
        connection: object = None,
    ) -> str:
        """As `send`, without blocking the event loop."""
        import asyncio  # Slow to import, and most programs never need it.

        settings = _settings(key, priority, delay, ttl, dedupe, headers, cost, debounce)
        sender = await asyncio.to_thread(Sender, self._locator, self.name, timeout, connection)
        return await self._asend(sender, body, settings)

    def submit(
        self,
        body: T | Message[T],
        *,
        reply: str | None = None,
        keep: Seconds = DEFAULT_KEEP_SECONDS,
        key: str | None = None,
        priority: int | None = None,
        delay: Seconds | None = None,
        ttl: Seconds | None = None,
        dedupe: str | None = None,
        headers: Mapping[str, str] | None = None,
        cost: float | None = None,
        debounce: Seconds | None = None,
        timeout: Seconds | None = None,
        connection: object = None,
    ) -> Job:
        """As `send`, and keep the outcome for `keep` seconds after the job's end.

        What the job sends to the pipe `reply` goes to the job instead, as its result.
        """
        settings = _settings(key, priority, delay, ttl, dedupe, headers, cost, debounce)
        submitter = Submitter(self._locator, self.name, reply, keep, timeout, connection)
        self._send(submitter, body, settings)
        return submitter.last_job()

    async def asubmit(
        self,
        body: T | Message[T],
        *,
        reply: str | None = None,
        keep: Seconds = DEFAULT_KEEP_SECONDS,
        key: str | None = None,
        priority: int | None = None,
        delay: Seconds | None = None,
        ttl: Seconds | None = None,
        dedupe: str | None = None,
        headers: Mapping[str, str] | None = None,
        cost: float | None = None,
        debounce: Seconds | None = None,
        timeout: Seconds | None = None,
        connection: object = None,
    ) -> Job:
        """As `submit`, without blocking the event loop."""
        import asyncio

        settings = _settings(key, priority, delay, ttl, dedupe, headers, cost, debounce)
        submitter = await asyncio.to_thread(
            Submitter, self._locator, self.name, reply, keep, timeout, connection
        )
        await self._asend(submitter, body, settings)
        return await asyncio.to_thread(submitter.last_job)

    def send_many(
        self,
        messages: Iterable[T | Message[T]],
        *,
        timeout: Seconds | None = None,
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
    def receive(self, *, limit: int = 100, wait: Seconds = 0.0) -> Iterator[Iterator[Message[T]]]:
        """Yield up to `limit` messages as they arrive, for up to `wait` seconds in all.

        A clean exit removes those iterated and puts back the rest. An exception puts back all.
        A message whose body is gone, or does not fit the pipe's type, becomes a dead letter.
        """
        check_whole("limit", limit)
        check_number("wait", wait := in_seconds(wait), zero=True)
        location = self._locator.locate(self.name)
        read = body_reader(self._locator, location)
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
        readable = without_unreadable(envelopes, body_reader(self._locator, location))
        return [delivered(envelope, body) for envelope, body in readable]

    def dead(self) -> Iterator[DeadLetter]:
        """Its dead letters, read as they are iterated."""
        return read_dead(self._locator, self.name)

    def retry_dead(self, ids: Iterable[str] | None = None, *, all: bool = False) -> int:
        """Put those dead letters back, or all, with fresh attempts. Returns how many."""
        return actions.retry_dead(self._locator, self.name, _chosen(ids, all))

    def delete_dead(self, ids: Iterable[str] | None = None, *, all: bool = False) -> int:
        """Remove those dead letters for good, or all. Returns how many."""
        return actions.delete_dead(self._locator, self.name, _chosen(ids, all))

    def purge(self, ids: Iterable[str] | None = None, *, all: bool = False) -> int:
        """Remove those waiting messages, or all. Returns how many."""
        return actions.purge(self._locator, self.name, _chosen(ids, all))

    def _send(self, sender: Sender, body: object, settings: Message[None]) -> str:
        with spans.sending(self.name, sender):
            sender.store([sender.prepare(body, settings)])
        return sender.last_id

    async def _asend(self, sender: Sender, body: object, settings: Message[None]) -> str:
        import asyncio

        with spans.sending(self.name, sender):
            unsent = [sender.prepare(body, settings)]
            while unsent:
                await asyncio.sleep(await sender.aoffer(unsent))
        return sender.last_id


def _chosen(ids: Iterable[str] | None, everything: bool) -> list[str] | None:
    if (ids is None) != (everything is True):
        raise UsageError("Give either a list of ids or all=True.")
    if ids is None:
        return None
    chosen = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    for id in chosen:
        if not isinstance(id, str):
            raise UsageError(f"An id is text, such as letter.id, not {id!r:.100}.")
    return chosen


def _settings(
    key: str | None,
    priority: int | None,
    delay: Seconds | None,
    ttl: Seconds | None,
    dedupe: str | None,
    headers: Mapping[str, str] | None,
    cost: float | None,
    debounce: Seconds | None,
) -> Message[None]:
    return Message(
        None,
        key=key,
        priority=priority,
        delay=delay,
        ttl=ttl,
        dedupe=dedupe,
        headers=headers or {},
        cost=cost,
        debounce=debounce,
    )
