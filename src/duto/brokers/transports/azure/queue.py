"""Azure Queue Storage as a queue: send, then delete, so at least once."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace

from duto.brokers.interface import Feature, Queue
from duto.brokers.transports.azure import wire
from duto.brokers.transports.azure.address import Address, Queues
from duto.brokers.transports.azure.client import PAGE, Client
from duto.brokers.transports.azure.holding import Held, Holding, oldest_first
from duto.brokers.transports.azure.wire import Stored, Unfit
from duto.errors import BrokerError
from duto.model.envelope import Envelope, Outgoing
from duto.model.records import (
    Claim,
    DeadLetter,
    Death,
    Delivery,
    Depth,
    ForwardedHop,
    PutBack,
    Reply,
    Round,
)

log = logging.getLogger("duto")

MAX_CLAIM = 4 * PAGE
"""Keeps within `CLAIM_BYTES`, and bounds the renewals, which take a request each."""
SCAN_SECONDS = 300

Outcome = Delivery | PutBack | Death


class AzureQueue(Queue):
    title = "Azure Queue Storage"
    features = frozenset({Feature.DELAY, Feature.TTL, Feature.CAPACITY})
    max_body_bytes = wire.MAX_BODY_BYTES
    poll_seconds = 1.0

    def __init__(self, url: str, *, create: bool) -> None:
        self._address = Address(url)
        self._bodies = self._address.bodies
        self._open: Client | None = None
        self._lease_id = ""
        self._holding = Holding(self._client, self._bodies, 0)
        self._posted: dict[int, Outgoing] = {}
        """What a call that failed had already sent, by identity, for its repeat to skip."""
        self._unreleased: list[Holding] = []
        """Scans that could not put back what they hid."""
        self._worked_at = time.monotonic()
        self._look_at = math.inf

    def _client(self) -> Client:
        self._open = self._open or Client(self._address)
        return self._open

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
            self._open = None

    def _now(self, pipe: str = "duto") -> float:
        return self._client().now(self._address.queues(pipe).main)

    # Sending

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        if messages and capacity is not None:
            room = capacity - self._depth(messages[0].pipe).load
            messages = messages[: max(0, room + len(messages) - len(self._unsent(messages)))]
        unsent = self._unsent(messages)
        for message in unsent:
            wire.write(message, self._bodies)  # Refuses the call before any of it is sent.
        self._client().map(self._post, unsent)
        self._posted.clear()
        return [message.envelope.id for message in messages]

    def forward(self, parcels: Sequence[ForwardedHop]) -> None:
        outputs = [output for parcel in parcels for output in parcel.outputs]
        self._holding.each(self._post_output, self._unsent(outputs))
        for output in outputs:
            self._posted.pop(id(output), None)

    def _unsent(self, messages: Sequence[Outgoing]) -> list[Outgoing]:
        unsent = [m for m in messages if id(m) not in self._posted]
        now = self._now(unsent[0].pipe) if unsent else 0.0
        # Parallel requests arrive in any order. Distinct stamps restore it within a page.
        for position, message in enumerate(unsent):
            message.envelope.sent_at = now + position * 1e-6
        return unsent

    def _post(self, message: Outgoing) -> None:
        queues, is_bare = self._address.queues(message.pipe), self._bodies != "envelope"
        # Other programs read only the main queue.
        queue = queues.later if message.delay and not is_bare else queues.main
        text = wire.write(message, self._bodies)
        sent = self._client().post(queue, text, wire.hidden_for(message.delay))
        if is_bare:
            message.envelope.id = sent.id
        self._posted[id(message)] = message

    def _post_output(self, output: Outgoing) -> None:
        """Its call is over, and to refuse it now would stop every runner that repeats the hop."""
        try:
            self._post(output)
        except Unfit as unfit:
            envelope = output.envelope
            log.warning("An output became a dead letter of %r. %s", output.pipe, unfit)
            kept = envelope if wire.fits(envelope) else replace(envelope, headers=None)
            letter = Stored(kept, error=str(unfit), died_at=envelope.sent_at)
            self._client().post(self._address.queues(output.pipe).dead, wire.wrap(letter))
            self._posted[id(output)] = output

    # Rounds

    def exchange(self, round: Round) -> Reply:
        client = self._client()
        if round.lease.id != self._lease_id:
            self._lease_id = round.lease.id
            self._holding = Holding(self._client, self._bodies, round.lease.seconds)
        holding = self._holding
        holding.renew()
        holding.each(self._post_output, self._unsent(round.outputs))
        for settled in round.settled.values():
            outcomes: list[Outcome] = [*settled.done, *settled.put_back, *settled.dead]
            holding.each(self._settle, outcomes)
        claims = [] if round.last else round.claims
        claimed = client.map(
            partial(self._claim, round.lease.is_runner, holding.unreported()), claims
        )
        if self._bodies == "envelope":
            due = [held for taken in claimed for held in taken if held.queue != held.queues.main]
            holding.each(holding.promote, due)
        reply = Reply(depths=self.depths(list(round.watch)), now=self._now())
        for claim, taken in zip(claims, claimed, strict=True):
            for held in taken:
                held.is_reported = True
            if taken:
                reply.claimed[claim.pipe] = [_delivery(held) for held in taken]
        if round.last:
            holding.release_all()
        self._posted.clear()
        now = time.monotonic()
        if reply.claimed or round.outputs:
            self._worked_at = now
        self._look_at = now + min(0.05 + (now - self._worked_at) / 10, self.poll_seconds)
        return reply

    def changed(self) -> bool:
        """Azure sends no news and bills each look, so looks thin out as the quiet goes on."""
        if time.monotonic() < self._look_at:
            return False
        self._look_at = math.inf
        return True

    def _settle(self, outcome: Outcome) -> None:
        delivery = outcome if isinstance(outcome, Delivery) else outcome.delivery
        if (held := self._holding.held.get(str(delivery.receipt))) is None:
            return  # Settled before this repeat, or handed on.
        if isinstance(outcome, Delivery):
            self._holding.delete(held)
        elif isinstance(outcome, Death):
            self._bury(held, delivery.attempts, outcome.error, outcome.traceback)
        else:
            self._put_back(held, delivery, outcome.delay)

    def _bury(self, held: Held, attempts: int, error: str, traceback: str = "") -> None:
        envelope, now = held.stored.envelope, self._now()
        letter = Stored(envelope, attempts, error=error, traceback=traceback, died_at=now)
        self._holding.move(held, held.queues.dead, letter)

    def _put_back(self, held: Held, delivery: Delivery, delay: float) -> None:
        marks = delivery.attempts, delivery.strikes, delivery.alone
        held.stored = Stored(held.stored.envelope, *marks, due=wire.due(delay, self._now()))
        # A bare body has nowhere to keep its marks.
        must_move = delay or (held.is_bare and any(marks))
        if must_move and held.queue == held.queues.main and not held.is_oversized:
            self._holding.move(held, held.queues.later, held.stored, delay)
        else:
            self._holding.release(held, delay)

    def _claim(self, is_runner: bool, unreported: list[Held], claim: Claim) -> list[Held]:
        holding, queues = self._holding, self._address.queues(claim.pipe)
        limit = min(claim.limit, MAX_CLAIM)
        taken = [held for held in unreported if held.queues == queues]
        taken += holding.take(queues, queues.later, limit - len(taken)) or []
        fresh = holding.take(queues, queues.main, limit - len(taken))
        if fresh is None and is_runner:
            self._client().create(queues.main)  # For other programs to send to.
        ready = []
        for held in taken + (fresh or []):
            if held.stored.error:
                self._bury(held, 0, held.stored.error)
            elif (delay := held.stored.due - self._now()) > 0:
                holding.release(held, delay)
            else:
                ready.append(held)
        struck = next((held for held in ready if held.stored.strikes and is_runner), None)
        if struck is None:
            return ready
        for held in ready:
            if held is not struck:
                holding.release(held)
        return [struck]

    # Looking and tidying

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        return dict(zip(pipes, self._client().map(self._depth, pipes), strict=True))

    def _depth(self, pipe: str) -> Depth:
        client, queues = self._client(), self._address.queues(pipe)
        # In the order in which a message moves, so that it cannot slip between the counts.
        main, later, dead = map(client.count, queues)
        ready = min(main, len(client.peek(queues.main))) if main else 0
        due = min(later, len(client.peek(queues.later))) if later else 0
        if ready == PAGE:  # Azure shows no more, so only this client's claims are known.
            own = sum(held.queue == queues.main for held in self._holding.held.values())
            ready = max(ready, main - own)
        return Depth(ready=ready + due, delayed=later - due, in_flight=main - ready, dead=dead)

    def peek(self, pipe: str) -> Iterator[Envelope]:
        queues = self._address.queues(pipe)
        for queue in (queues.later, queues.main):
            yield from (stored.envelope for stored in self._read(queues, queue))

    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        queues = self._address.queues(pipe)
        for stored in self._read(queues, queues.dead):
            error = stored.error or "The message left no room to keep its error"
            died_at = stored.died_at or stored.envelope.sent_at
            yield DeadLetter(stored.envelope, stored.attempts, error, stored.traceback, died_at)

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        queues = self._address.queues(pipe)
        if ids is None:
            delayed = self._client().count(queues.later)
            self._client().clear(queues.later)
        else:
            delayed = self._apply(Holding.delete, queues, queues.later, ids)
        return delayed + self._apply(Holding.delete, queues, queues.main, ids)

    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        queues = self._address.queues(pipe)

        def revive(scan: Holding, held: Held) -> None:
            # Among bare bodies it would lose its id.
            is_main = self._bodies == "envelope" or held.is_oversized
            stored = Stored(replace(held.stored.envelope, ttl=None))
            scan.move(held, queues.main if is_main else queues.later, stored)

        return self._apply(revive, queues, queues.dead, ids)

    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        queues = self._address.queues(pipe)
        return self._apply(Holding.delete, queues, queues.dead, ids)

    def _read(self, queues: Queues, queue: str) -> Iterator[Stored]:
        self._release_scans()
        shown = {message.id: message for message in self._client().peek(queue)}
        first = (Held.of(queues, queue, message, self._bodies) for message in shown.values())
        yield from (held.stored for held in oldest_first(first))
        if len(shown) == PAGE:
            with closing(self._scan(queues, queue)) as pages:
                for _, page in pages:
                    yield from (held.stored for held in page if held.message.id not in shown)

    def _apply(
        self,
        action: Callable[[Holding, Held], None],
        queues: Queues,
        queue: str,
        ids: Sequence[str] | None,
    ) -> int:
        wanted, count = set(ids or ()), 0
        with closing(self._scan(queues, queue)) as pages:
            for scan, page in pages:
                chosen = [h for h in page if ids is None or h.stored.envelope.id in wanted]
                scan.each(partial(action, scan), chosen)
                count += len(chosen)
                wanted -= {held.stored.envelope.id for held in chosen}
                if ids is not None and not wanted:
                    break
        return count

    def _scan(self, queues: Queues, queue: str) -> Generator[tuple[Holding, list[Held]]]:
        """Azure shows only a queue's first page, so the way further is to hide each in turn."""
        scan = Holding(self._client, self._bodies, SCAN_SECONDS)
        self._release_scans()
        left = self._client().count(queue)
        try:
            while left > 0:
                scan.renew()
                if not (page := scan.take(queues, queue, PAGE)):
                    break
                left -= len(page)
                yield scan, page
        finally:
            self._unreleased.append(scan)
            with suppress(BrokerError):  # They come back by themselves, or before the next scan.
                self._release_scans()

    def _release_scans(self) -> None:
        while self._unreleased:
            self._unreleased[-1].release_all()
            self._unreleased.pop()

    # Records. Each is the metadata of an empty queue, so that writers never overwrite another.

    def records(self) -> dict[str, bytes]:
        labels = self._client().labels(self._address.record_prefix)
        return dict(wire.read_record(label["duto"]) for label in labels if "duto" in label)

    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        def write(name: str) -> None:
            value = records[name]
            label = {} if value is None else {"duto": wire.write_record(name, value)}
            self._client().label(self._address.record_queue(name), label)

        self._client().map(write, records)


def _delivery(held: Held) -> Delivery:
    stored = held.stored
    return Delivery(held.message.id, stored.envelope, stored.attempts, stored.strikes, stored.alone)
