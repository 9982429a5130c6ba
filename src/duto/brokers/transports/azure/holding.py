"""Messages that this client has received, and keeps hidden until it settles them."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from azure.storage.queue import QueueMessage
from msgspec.structs import replace

from duto.brokers.transports.azure import wire
from duto.brokers.transports.azure.address import Queues
from duto.brokers.transports.azure.client import PAGE, PARALLEL, Client
from duto.brokers.transports.azure.wire import Stored
from duto.model.text import counted

log = logging.getLogger("duto")
T = TypeVar("T")

SLICE = 4 * PARALLEL
"""Jobs between two chances to renew."""


@dataclass
class Held:
    queues: Queues
    queue: str
    message: QueueMessage
    stored: Stored
    is_bare: bool
    hidden_at: float = 0.0
    copy: QueueMessage | None = None
    """It is in its next queue already, so a repeated round only has to delete it."""
    is_reported: bool = False
    """Otherwise its round failed, and the repeat delivers it."""

    @classmethod
    def of(cls, queues: Queues, queue: str, message: QueueMessage, bodies: str) -> "Held":
        may_be_wrapped = bodies == "envelope" or queue != queues.main
        return cls(
            queues, queue, message, *wire.read(message, bodies, may_be_wrapped=may_be_wrapped)
        )

    @property
    def is_oversized(self) -> bool:
        """Another program's message, which leaves no room for an envelope."""
        return self.is_bare and not wire.fits(self.stored.envelope)


def oldest_first(found: Iterable[Held]) -> list[Held]:
    return sorted(found, key=lambda held: held.stored.envelope.sent_at)


class Holding:
    def __init__(self, client: Callable[[], Client], bodies: str, seconds: float) -> None:
        self.held: dict[str, Held] = {}
        """By Azure's id."""
        self._client = client
        self._bodies = bodies
        self._seconds = wire.hidden_for(seconds)

    def take(self, queues: Queues, queue: str, limit: int) -> list[Held] | None:
        """Receive and hold up to `limit` messages. `None` if there is no such queue."""
        taken: list[Held] = []
        for left in range(limit, 0, -PAGE):
            began = time.monotonic()
            if (page := self._client().receive(queue, left, self._seconds)) is None:
                return None
            for message in page:
                if known := self.held.get(message.id):  # Its renewal was late.
                    known.message, known.hidden_at = message, began
                    continue
                held = Held.of(queues, queue, message, self._bodies)
                held.hidden_at = began
                if not held.is_bare:
                    untraced = (message.dequeue_count or 1) - 1 - held.stored.dequeues
                    held.stored.strikes += max(0, untraced)
                elif held.is_oversized:
                    held.stored.attempts = (message.dequeue_count or 1) - 1
                    held.stored.alone = held.stored.attempts > 0
                self.held[message.id] = held
                taken.append(held)
            if len(page) < PAGE:
                break
        return oldest_first(taken)

    def unreported(self) -> list[Held]:
        return [held for held in self.held.values() if not held.is_reported]

    def each(self, job: Callable[[T], object], items: Iterable[T]) -> None:
        """Run jobs in parallel. However long they take, the held messages stay hidden."""
        items = list(items)
        for start in range(0, len(items), SLICE):
            self.renew()
            self._client().map(job, items[start : start + SLICE])

    def renew(self) -> None:
        stale = time.monotonic() - self._seconds / 3
        due = [held for held in self.held.values() if held.hidden_at < stale]
        if lost := self._client().map(self._renew, due).count(False):
            log.warning(
                "The hold on %s in Azure Queue Storage ran out, so they may be handled twice.",
                counted(lost, "message"),
            )

    def _renew(self, held: Held) -> bool:
        began = time.monotonic()
        if is_kept := self._client().hide(held.queue, held.message, self._seconds):
            held.hidden_at = began
        else:
            del self.held[held.message.id]
        return is_kept

    def delete(self, held: Held) -> None:
        self._client().delete(held.queue, held.message)
        self.held.pop(held.message.id, None)

    def release(self, held: Held, delay: float = 0.0) -> None:
        """Let go of it where it is."""
        dequeues = held.message.dequeue_count or 0
        text = None if held.is_bare else wire.wrap(replace(held.stored, dequeues=dequeues))
        self._client().hide(held.queue, held.message, wire.hidden_for(delay), text)
        self.held.pop(held.message.id, None)

    def release_all(self) -> None:
        self.each(self.release, self.held.values())

    def promote(self, held: Held) -> None:
        """Take a delayed message into the main queue, still hidden, where it counts as claimed."""
        client, began = self._client(), time.monotonic()
        text = wire.wrap(replace(held.stored, dequeues=-1))  # This claim is in no dequeue count.
        copy = held.copy = held.copy or client.post(held.queues.main, text, self._seconds)
        self.delete(held)
        held.queue, held.message, held.hidden_at, held.copy = held.queues.main, copy, began, None
        self.held[copy.id] = held

    def move(self, held: Held, queue: str, stored: Stored, delay: float = 0.0) -> None:
        """Copy first, so that a crash doubles it and cannot lose it."""
        if held.copy is None:
            text = held.message.content if held.is_oversized else wire.wrap(stored)
            held.copy = self._client().post(queue, text, wire.hidden_for(delay))
        self.delete(held)
