"""To hold a message on Azure is to keep it hidden, by a request for each."""

import logging
import time
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from azure.storage.queue import QueueMessage
from msgspec.structs import replace

from duto.brokers.transports.azure import wire
from duto.brokers.transports.azure.address import Address
from duto.brokers.transports.azure.client import PAGE, PARALLEL, Client
from duto.brokers.transports.transport import Addition, Commit, Held, Purpose, Stored, Transport
from duto.brokers.transports.turns import Turns
from duto.errors import BrokerError
from duto.model.envelope import Envelope
from duto.model.records import Claim, Depth, Lease
from duto.model.text import counted

log = logging.getLogger("duto")
T = TypeVar("T")

MAX_CLAIM = 4 * PAGE
"""Keeps within `CLAIM_BYTES`, and bounds the renewals, which take a request each."""
SCAN_SECONDS = 300
SLICE = 4 * PARALLEL
"""Requests between two chances to renew."""


@dataclass(eq=False)
class Hidden:
    queue: str
    message: QueueMessage
    is_bare: bool
    seconds: int
    since: float
    copy: QueueMessage | None = None
    """It is in the main queue already, so a repeated claim only has to delete it here."""


class AzureTransport(Transport):
    look_gaps = 0.05, 1.0

    def __init__(self, url: str, *, create: bool) -> None:
        self._address = Address(url)
        self._bodies = self._address.bodies
        self._lease = Lease("", 0.0)
        self._held: dict[str, Held] = {}
        """By Azure's own id."""
        self._turns = Turns()
        self._unreleased: list[Held] = []
        """What a scan hid and could not put back."""

    @cached_property
    def _client(self) -> Client:
        return Client(self._address)

    def connected(self) -> nullcontext[Client]:
        return nullcontext(self._client)

    def close(self) -> None:
        if "_client" in vars(self):
            vars(self).pop("_client").close()

    def now(self, concerning: Iterable[Envelope] = ()) -> float:
        return self._client.now(self._address.queues("duto").main)

    def changed(self, *, look: bool) -> bool:
        return look  # Azure sends no news, so a look is a round.

    def renew(self, lease: Lease) -> None:
        self._lease, now = lease, time.monotonic()
        hidden: list[Hidden] = [held.handle for held in self._held.values()]
        due = [one for one in hidden if now - one.since > one.seconds / 3]
        if lost := self._client.map(self._hide_again, due).count(False):
            log.warning(
                "The hold on %s in Azure Queue Storage ran out, so they may be handled twice.",
                counted(lost, "message"),
            )

    def _hide_again(self, hidden: Hidden) -> bool:
        began = time.monotonic()
        if is_kept := self._client.hide(hidden.queue, hidden.message, hidden.seconds):
            hidden.since = began
        else:
            del self._held[hidden.message.id]
        return is_kept

    def _each(self, job: Callable[[T], object], items: Iterable[T]) -> None:
        """Run jobs in parallel. However long they take, the held messages stay hidden."""
        items = list(items)
        for start in range(0, len(items), SLICE):
            self.renew(self._lease)
            self._client.map(job, items[start : start + SLICE])

    def _holds(self, held: Held) -> bool:
        """Otherwise it was settled before this repeat, or handed on."""
        return self._held.get(held.handle.message.id) is held

    def take(self, claims: Sequence[Claim], taken: list[Held]) -> dict[str, float]:
        self._client.map(lambda claim: self._claim(claim, taken), claims)
        if self._bodies == "envelope":
            delayed = [h for h in taken if h.handle.queue != self._address.queues(h.pipe).main]
            self._each(self._promote, filter(self._holds, delayed))
        taken.sort(key=lambda held: held.stored.envelope.sent_at)
        return {}

    def _claim(self, claim: Claim, taken: list[Held]) -> None:
        queues, left = self._address.queues(claim.pipe), min(claim.limit, MAX_CLAIM)
        for queue in self._turns.order(claim.pipe, queues.later, queues.main):
            while (wanted := min(left, PAGE)) > 0:
                page = self._receive(claim.pipe, queue, wanted, self._lease.seconds)
                if page is None and queue == queues.main and self._lease.is_runner:
                    self._client.create(queue)  # For other programs to send to.
                left -= len(page or ())
                if page:
                    self._turns.note(claim.pipe, from_later=queue == queues.later)
                now = self.now()
                taken += [held for held in page or () if held.stored.due_at <= now]
                early = [held for held in page or () if held.stored.due_at > now]
                for held in self._forget(early):
                    self._show(held, held.stored.due_at - now)
                if len(page or ()) < wanted:
                    break

    def _receive(self, pipe: str, queue: str, limit: int, seconds: float) -> list[Held] | None:
        """Hide and hold up to a page. `None` if there is no such queue."""
        began, hidden_for = time.monotonic(), wire.hidden_for(seconds)
        if (messages := self._client.receive(queue, limit, hidden_for)) is None:
            return None
        page = []
        for message in messages:
            if known := self._held.get(message.id):  # Its renewal was late.
                known.handle.message, known.handle.since = message, began
                continue
            stored, is_bare = self._read(pipe, queue, message)
            held = Held(pipe, stored, Hidden(queue, message, is_bare, hidden_for, began))
            earlier, held.defect = (message.dequeue_count or 1) - 1, stored.error
            if not is_bare:
                stored.strikes += max(0, earlier - stored.deliveries)
            elif _is_oversized(held):
                stored.attempts, stored.alone = earlier, earlier > 0
            self._held[message.id] = held
            page.append(held)
        return page

    def _read(self, pipe: str, queue: str, message: QueueMessage) -> tuple[Stored, bool]:
        may_be_wrapped = self._bodies == "envelope" or queue != self._address.queues(pipe).main
        return wire.read(message, self._bodies, may_be_wrapped=may_be_wrapped)

    def _promote(self, held: Held) -> None:
        """Move a delayed message to the main queue, still hidden, where it counts as claimed."""
        old, main, began = held.handle, self._address.queues(held.pipe).main, time.monotonic()
        text = wire.wrap(replace(held.stored, deliveries=-1))  # This claim is in no dequeue count.
        old.copy = old.copy or self._client.post(main, text, old.seconds)
        self._delete(held)
        held.handle = Hidden(main, old.copy, False, old.seconds, began)
        self._held[old.copy.id] = held

    def commit(self, commit: Commit) -> None:
        if commit.progress is None:
            for new in commit.additions if commit.is_send else ():
                wire.write(new, self._bodies)  # Refuses the call before any of it is sent.
            commit.progress = dict(enumerate(commit.additions))
        unstored: dict[int, Addition] = commit.progress

        def store(position: int) -> None:
            if (source := (new := unstored[position]).source) is None:
                self._post_new(new, may_refuse=commit.is_send)
            elif self._holds(source):
                self._post_successor(new, source)
            del unstored[position]

        self._each(store, unstored)
        self._each(self._delete, commit.removals)

    def _post_new(self, new: Addition, *, may_refuse: bool) -> None:
        queues, envelope = self._address.queues(new.pipe), new.stored.envelope
        is_bare = self._bodies != "envelope"
        # Other programs read only the main queue.
        queue = queues.later if new.delay and not is_bare else queues.main
        try:
            text = wire.write(new, self._bodies)
            sent = self._client.post(queue, text, wire.hidden_for(new.delay))
            envelope.id = sent.id if is_bare else envelope.id
        except wire.Unfit as unfit:
            if may_refuse:
                raise
            # Its call is over, and to refuse it now would stop every runner that repeats the hop.
            log.warning("An output became a dead letter of %r. %s", new.pipe, unfit)
            kept = wire.with_error_to_fit(envelope)
            kept = kept if wire.fits(kept) else replace(kept, headers=None)
            letter = Stored(kept, error=str(unfit), died_at=envelope.sent_at)
            self._client.post(queues.dead, wire.wrap(letter))

    def _post_successor(self, new: Addition, source: Held) -> None:
        queues, stored = self._address.queues(new.pipe), new.stored
        if _is_oversized(source):  # It stays bare, and its dequeue count is its attempts.
            if stored.died_at or source.handle.queue == queues.dead:
                queue = queues.dead if stored.died_at else queues.main
                self._client.post(queue, source.handle.message.content)
            else:
                self._show(source, new.delay)
            return
        # Among bare bodies an envelope would be read as a body.
        queue = queues.later if new.delay or self._bodies != "envelope" else queues.main
        text = wire.wrap(replace(stored, due_at=wire.due(new.delay, self.now())))
        self._client.post(
            queues.dead if stored.died_at else queue, text, wire.hidden_for(new.delay)
        )

    def _delete(self, held: Held) -> None:
        if self._holds(held):
            self._client.delete(held.handle.queue, held.handle.message)
            self._forget([held])

    def release(self, messages: Sequence[Held]) -> None:
        self._each(self._show, filter(self._holds, messages))

    def release_all(self) -> None:
        self.release(list(self._held.values()))

    def _show(self, held: Held, delay: float = 0.0) -> None:
        """Let go of it where it is, noting that its dequeues so far were no deaths."""
        hidden: Hidden = held.handle
        stored = replace(held.stored, deliveries=hidden.message.dequeue_count or 0)
        text = None if hidden.is_bare else wire.wrap(stored)
        self._client.hide(hidden.queue, hidden.message, wire.hidden_for(delay), text)
        self._forget([held])

    def _forget(self, messages: Iterable[Held]) -> list[Held]:
        """Stop renewing those that are still held, and give them."""
        return [self._held.pop(held.handle.message.id) for held in messages if self._holds(held)]

    def count(self, limits: Mapping[str, int], purpose: Purpose) -> dict[str, Depth]:
        return dict(zip(limits, self._client.map(self._depth, limits), strict=True))

    def _depth(self, pipe: str) -> Depth:
        client, queues = self._client, self._address.queues(pipe)
        # In the order in which a message moves, so that it cannot slip between the counts.
        main, later, dead = map(client.count, queues)
        ready = min(main, len(client.peek(queues.main))) if main else 0
        due = min(later, len(client.peek(queues.later))) if later else 0
        if ready == PAGE:  # Azure shows no more, so only this client's claims are known.
            own = sum(held.handle.queue == queues.main for held in self._held.values())
            ready = max(ready, main - own)
        return Depth(ready=ready + due, delayed=later - due, in_flight=main - ready, dead=dead)

    def read(self, pipe: str, *, dead: bool) -> Generator[Stored, None, None]:
        for queue in self._queues(pipe, dead):
            self._release_scanned()
            shown = {message.id: message for message in self._client.peek(queue)}
            first = [self._read(pipe, queue, message)[0] for message in shown.values()]
            yield from sorted(first, key=lambda stored: stored.envelope.sent_at)
            if len(shown) == PAGE:
                with closing(self._scan(pipe, queue)) as pages:
                    for page in pages:
                        yield from (h.stored for h in page if h.handle.message.id not in shown)

    def find(
        self, pipe: str, ids: Collection[str] | None, *, dead: bool
    ) -> Generator[list[Held], None, None]:
        for queue in self._queues(pipe, dead):
            with closing(self._scan(pipe, queue)) as pages:
                for page in pages:
                    yield [held for held in page if ids is None or held.stored.envelope.id in ids]

    def clear(self, pipe: str, *, dead: bool) -> int:
        if dead:
            return 0  # Azure's own count may be too high, so they are removed one by one.
        # Clearing the main queue would remove its claimed messages too.
        count = self._client.count(later := self._address.queues(pipe).later)
        self._client.clear(later)
        return count

    def _queues(self, pipe: str, dead: bool) -> list[str]:
        queues = self._address.queues(pipe)
        return [queues.dead] if dead else [queues.later, queues.main]

    def _scan(self, pipe: str, queue: str) -> Generator[list[Held], None, None]:
        """Azure shows only a queue's first page, so the way further is to hide each in turn."""
        self._release_scanned()
        left, passed = self._client.count(queue), list[Held]()
        try:
            while left > 0 and (page := self._receive(pipe, queue, PAGE, SCAN_SECONDS)):
                left -= len(page)
                passed += page
                yield sorted(page, key=lambda held: held.stored.envelope.sent_at)
                self.renew(self._lease)
        finally:
            self._unreleased += self._forget(passed)
            with suppress(BrokerError):  # They come back by themselves, or before the next scan.
                self._release_scanned()

    def _release_scanned(self) -> None:
        while self._unreleased:
            self._each(self._show, self._unreleased[:SLICE])
            del self._unreleased[:SLICE]

    def records(self) -> dict[str, bytes]:
        """Each is the metadata of an empty queue, so that writers never overwrite another."""
        labels = self._client.labels(self._address.record_prefix)
        return dict(wire.read_record(label["duto"]) for label in labels if "duto" in label)

    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        def write(name: str) -> None:
            value = records[name]
            label = {} if value is None else {"duto": wire.write_record(name, value)}
            self._client.label(self._address.record_queue(name), label)

        self._client.map(write, records)


def _is_oversized(held: Held) -> bool:
    """Another program's message, which leaves no room for an envelope."""
    return held.handle.is_bare and not wire.fits(held.stored.envelope)
