"""Taking messages out of a pipe, under a lease that is renewed while they are held."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from duto.blobs import MissingBlob, names_in
from duto.brokers.interface import Queue, Store
from duto.brokers.waiting import wait_for_change
from duto.codecs import BodyError, decode
from duto.control.events import removal_entries
from duto.control.locator import Location, Locator
from duto.errors import DutoError, LeaseLost
from duto.model.envelope import Envelope, new_id
from duto.model.plan import DEFAULT_LEASE_SECONDS
from duto.model.policy import expired
from duto.model.records import Claim, Death, Delivery, Lease, Reply, Round, Settlement, deliveries
from duto.model.text import one_line, storable
from duto.system import clock

log = logging.getLogger("duto")
T = TypeVar("T")

PAGE = 500
_UNREADABLE = (MissingBlob, BodyError)


class Receiver:
    def __init__(self, location: Location, broker: Queue) -> None:
        self._location = location
        self._broker = broker
        self._lease = Lease(new_id(), DEFAULT_LEASE_SECONDS, is_runner=False)
        self._rounds = 0
        self._unanswered: Round | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def take(self, limit: int, until: float) -> list[Delivery]:
        """Up to a page, as soon as there is any. Empty once the monotonic clock passes `until`."""
        pipe, began = self._location.pipe, clock.now()
        while True:
            reply = self._exchange(recover=True, claims=[Claim(pipe, min(limit, PAGE))])
            fresh: list[Delivery] = []
            dead: list[Death] = []
            for delivery in deliveries(reply.claimed.get(pipe, ())):
                if death := expired(delivery, reply.now):
                    dead.append(death)
                else:
                    fresh.append(delivery)
            if dead:
                self._exchange(settled={pipe: Settlement(dead=dead)})
            if fresh or (not dead and clock.now() >= until):
                return fresh
            if not dead:
                self._wait(began, min(until, clock.now() + self._broker.poll_seconds))

    def readable(
        self, page: list[Delivery], read: Callable[[Envelope], T]
    ) -> Iterator[tuple[Delivery, T]]:
        """One that can never be read becomes a dead letter, so that it does not block the pipe."""
        pipe = self._location.pipe
        for delivery in page:
            try:
                body = read(delivery.envelope)
            except _UNREADABLE as error:
                death = Death(delivery, storable(str(error), 2000))
                self._exchange(settled={pipe: Settlement(dead=[death])})
                _warn(delivery.envelope, f"is now a dead letter of {pipe!r}", error)
            else:
                yield delivery, body

    def remove(self, deliveries: list[Delivery]) -> None:
        if deliveries:
            pipe, ids = self._location.pipe, [delivery.envelope.id for delivery in deliveries]
            is_store = isinstance(self._broker, Store)
            entries = removal_entries("received", pipe, ids) if is_store else []
            self._exchange(settled={pipe: Settlement(done=deliveries)}, entries=entries)
            if blob_store := self._location.blob_store:
                blob_store.delete(names_in(deliveries))

    def renew_until_closed(self) -> None:
        while not self._closed.wait(self._lease.seconds / 5):
            with suppress(DutoError):  # The holder meets the same fault when it next acts.
                self._exchange()

    def close(self) -> None:
        """Put back what was not removed. If that fails, the lease's end does it."""
        self._closed.set()
        with self._lock, suppress(DutoError):
            self._broker.exchange(Round(lease=self._lease, number=self._rounds + 1, last=True))

    def _wait(self, quiet_since: float, until: float) -> None:
        while clock.now() < until:
            with self._lock:
                if self._broker.changed():
                    return
                wait_for_change(self._broker, quiet_since, until)

    def _exchange(self, **steps: Any) -> Reply:
        with self._lock:
            if self._closed.is_set():
                raise DutoError("These messages were put back. Use them inside the `with` block.")
            if self._unanswered is not None:
                self._commit(self._unanswered)
            self._rounds += 1
            return self._commit(Round(lease=self._lease, number=self._rounds, **steps))

    def _commit(self, round: Round) -> Reply:
        self._unanswered = round
        location = self._location
        try:
            reply = location.connections.persist(location.url, lambda: self._broker.exchange(round))
        except LeaseLost:
            raise LeaseLost(
                f"The hold on messages of {location.pipe!r} ran out while this process was out of "
                "touch. They went back to the pipe, and will be delivered again."
            ) from None
        self._unanswered = None
        return reply


def body_reader(locator: Locator, location: Location) -> Callable[[Envelope], Any]:
    """By the pipe's type, if it has one."""
    format = location.options.format
    decoder = locator.types.decoder(location.pipe, format)

    def read(envelope: Envelope) -> Any:
        body = envelope.body if envelope.blob is None else location.with_body(envelope).body
        try:
            return decoder(body, envelope.content_type, envelope.hint)
        except BodyError:
            if decoder.annotation is not Any:
                raise
            return decode(body, envelope.content_type, format, envelope.hint)

    return read


def without_unreadable(
    envelopes: Iterable[Envelope], read: Callable[[Envelope], T]
) -> Iterator[tuple[Envelope, T]]:
    """For a look that changes nothing."""
    for envelope in envelopes:
        try:
            body = read(envelope)
        except _UNREADABLE as error:
            _warn(envelope, "is left out", error)
        else:
            yield envelope, body


def _warn(envelope: Envelope, fate: str, error: Exception) -> None:
    log.warning("Message %s %s: %s", one_line(envelope.id), fate, one_line(str(error)))


@contextmanager
def receiving(location: Location) -> Iterator[Receiver]:
    with location.connections.borrow(location.url) as broker:
        receiver = Receiver(location, broker)
        threading.Thread(target=receiver.renew_until_closed, daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.close()
