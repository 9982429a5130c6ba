"""Pipes on MSMQ.

A claim only peeks, so a message stays in its queue until the round that settles it receives it by
its id. No transaction is open while a filter runs, and a crash leaves nothing to recover. A lock
keeps other readers off a pipe while this one holds any of its messages.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from duto.brokers.interface import Feature, Queue
from duto.brokers.transports.msmq import runtime
from duto.brokers.transports.msmq.address import Address
from duto.brokers.transports.msmq.client import Client, Place
from duto.brokers.transports.msmq.wire import Marks, Stored, from_stored, to_stored
from duto.errors import LeaseLost, UsageError
from duto.model.envelope import MIB, MSGPACK, Envelope, Outgoing, new_id, pack
from duto.model.records import CLAIM_BYTES, Claim, DeadLetter, Delivery, Depth, Reply, Round

# No pipe's name has a tilde.
LATER, DEAD, LOCK = "~later", "~dead", "~lock"
RECORDS = "duto~records"
PAGE = 100

_unpack_records = msgspec.msgpack.Decoder(dict[str, bytes | None]).decode


class MsmqQueue(Queue):
    title = "MSMQ"
    features = frozenset({Feature.DELAY, Feature.TTL, Feature.CAPACITY})
    max_body_bytes = 4 * MIB - MIB // 4
    default_format: ClassVar[str | None] = "xml"

    def __init__(self, url: str, *, create: bool) -> None:
        self._address = Address.parse(url)
        self._create = create
        self._client: Client | None = None
        self._transactional: dict[str, bool] = {}
        self._held: dict[str, dict[str, tuple[Place, Marks]]] = defaultdict(dict)
        self._settled = ("", 0)
        """The lease and the number of the last round whose settlement is committed."""
        self._unsent: tuple[object, list[tuple[str, Stored]]] = None, []
        """The last call that added messages, and those that it has yet to add."""

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        with self._calling() as client:
            if messages and capacity is not None:
                load = self._depth(client, messages[0].pipe, capacity).load
                messages = messages[: max(0, capacity - load)]
            if self._unsent[0] != list(messages):
                self._unsent = list(messages), [self._addition(client, m) for m in messages]
            client.commit([], self._unsent[1])
            self._unsent = None, []
        return [message.envelope.id for message in messages]

    def exchange(self, round: Round) -> Reply:
        with self._calling() as client:
            if self._settled[0] != round.lease.id:
                self._release(client, everything=True)
            if self._settled != (round.lease.id, round.number):
                self._settle(client, round)
                self._settled = (round.lease.id, round.number)
            for pipe, held in self._held.items():
                if held:
                    client.lock(pipe + LOCK)  # An outage ends it.
            reply, before = Reply(now=time.time()), {p: dict(h) for p, h in self._held.items()}
            try:
                for claim in [] if round.last else round.claims:
                    self._claim(client, claim, reply)
                reply.depths = {p: self._depth(client, p, most) for p, most in round.watch.items()}
            except BaseException:
                self._held = defaultdict(dict, before)  # The caller never saw these claims.
                raise
            self._release(client, everything=round.last)
        return reply

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        with self._calling() as client:
            return {pipe: self._depth(client, pipe, sys.maxsize) for pipe in pipes}

    def peek(self, pipe: str) -> Iterator[Envelope]:
        with self._calling() as client:
            for _, envelope, _ in self._ready(client, pipe, lambda due_at: None):
                yield envelope

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._take(pipe + LATER, ids) + self._take(pipe, ids)

    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        with self._calling() as client:
            for envelope, marks in map(from_stored, client.scan(pipe + DEAD, bodies=True)):
                yield DeadLetter(
                    envelope, marks.attempts, marks.error, marks.traceback, marks.died_at
                )

    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._take(pipe + DEAD, ids, to=pipe)

    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._take(pipe + DEAD, ids)

    def records(self) -> dict[str, bytes]:
        newest: dict[str, bytes | None] = {}
        with self._calling() as client:
            for stored in client.scan(RECORDS, bodies=True):
                newest |= _unpack_records(from_stored(stored)[0].body)
        return {name: value for name, value in newest.items() if value is not None}

    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        """Each write is one message. Those that later ones wholly replace are removed."""
        with self._calling() as client:
            if not client.is_local and client.find(RECORDS) is None:
                return
            # Not transactional, so that two writers may remove the same message.
            client.ensure(RECORDS, transactional=False)
            written, stale = set(records), []
            for stored in reversed(list(client.scan(RECORDS, bodies=True))):
                names = _unpack_records(from_stored(stored)[0].body).keys()
                if names <= written:
                    stale.append(Place(RECORDS, stored.id))
                written |= names
            id = new_id()
            write = to_stored(Envelope(id, id, pack(dict(records)), MSGPACK), Marks())
            client.commit(stale, [(RECORDS, write)])

    def guarantee(self) -> str:
        kinds = set(self._transactional.values()) or {self._address.transactional}
        atomic = "a hop between transactional queues commits exactly once"
        repeating = "a crash loses nothing but may repeat a hop"
        if kinds == {True}:
            return f"On MSMQ the queues are transactional: {atomic}."
        if kinds == {False}:
            return f"On MSMQ the queues are not transactional, so at least once: {repeating}."
        plain = ", ".join(sorted(pipe for pipe, kind in self._transactional.items() if not kind))
        return f"On MSMQ {atomic}; on those that are not ({plain}), {repeating}."

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    @contextmanager
    def _calling(self) -> Iterator[Client]:
        if self._client is None:
            system = runtime.system()
            if system.Type.GetType("Mono.Runtime") is None:
                self._client = Client(system, self._address)
            else:
                from duto.brokers.transports.msmq.mono import MonoClient

                self._client = MonoClient(system, self._address)
        with self._client.translating():
            yield self._client

    def _queue(self, client: Client, pipe: str, side: str = "") -> str:
        """Create a pipe's queue, and one of the same kind beside it, if they are missing."""
        transactional = client.ensure(pipe, self._address.transactional).transactional
        self._transactional[pipe] = transactional
        return client.ensure(pipe + side, transactional).name

    def _addition(self, client: Client, message: Outgoing) -> tuple[str, Stored]:
        now = message.envelope.sent_at = time.time()
        marks = Marks(due_at=now + message.delay) if message.delay else Marks()
        queue = self._queue(client, message.pipe, LATER if message.delay else "")
        return queue, to_stored(message.envelope, marks)

    def _settle(self, client: Client, round: Round) -> None:
        now = time.time()
        additions = [self._addition(client, output) for output in round.outputs]
        leaving: list[tuple[str, Delivery]] = []
        staying: list[tuple[str, Delivery]] = []
        for pipe, settlement in round.settled.items():
            leaving += [(pipe, delivery) for delivery in settlement.done]
            for back in settlement.put_back:
                delivery, was = back.delivery, self._holding(pipe, back.delivery)[1]
                if back.delay or (delivery.attempts, delivery.alone) != (was.attempts, was.alone):
                    marks = Marks(delivery.attempts, delivery.alone, due_at=now + back.delay)
                    additions.append((pipe + LATER, to_stored(delivery.envelope, marks)))
                    leaving.append((pipe, delivery))
                else:
                    staying.append((pipe, delivery))
            for death in settlement.dead:
                delivery = death.delivery
                marks = Marks(delivery.attempts, False, 0.0, now, death.error, death.traceback)
                additions.append((pipe + DEAD, to_stored(delivery.envelope, marks)))
                leaving.append((pipe, delivery))
        if self._unsent[0] != (round.lease.id, round.number):
            self._unsent = (round.lease.id, round.number), additions
        try:
            if leaving or additions:
                client.commit([self._holding(*one)[0] for one in leaving], self._unsent[1])
        except LeaseLost:
            self._release(client, everything=True)
            raise
        for pipe, delivery in leaving + staying:
            del self._held[pipe][str(delivery.receipt)]

    def _holding(self, pipe: str, delivery: Delivery) -> tuple[Place, Marks]:
        if (holding := self._held[pipe].get(str(delivery.receipt))) is None:
            raise LeaseLost("Messages that this process held on MSMQ were put back.")
        return holding

    def _claim(self, client: Client, claim: Claim, reply: Reply) -> None:
        pipe = claim.pipe
        if not self._create and client.find(pipe) is None:
            return
        for side in (LATER, DEAD, LOCK):
            self._queue(client, pipe, side)
        if self._transactional[pipe] and not client.is_local:
            raise UsageError(
                f"Pipe {pipe!r} is a transactional queue on another machine, which a "
                f"MessageQueueTransaction cannot receive from. Run Duto on {self._address.host}."
            )
        if not client.lock(pipe + LOCK):
            return
        for name in pipe, pipe + LATER:
            client.require_receiving(client.ensure(name, self._transactional[pipe]))

        def note_wait(due_at: float) -> None:
            wait = max(0.0, due_at - reply.now)
            reply.ready_in[pipe] = min(wait, reply.ready_in.get(pipe, wait))

        held, size = self._held[pipe], 0
        with closing(self._ready(client, pipe, note_wait)) as ready:
            for place, envelope, marks in islice(ready, claim.limit):
                held[place.id] = place, marks
                delivery = Delivery(place.id, envelope, marks.attempts, alone=marks.alone)
                reply.claimed.setdefault(pipe, []).append(delivery)
                if (size := size + len(envelope.body)) > CLAIM_BYTES:
                    break

    def _ready(
        self, client: Client, pipe: str, on_delayed: Callable[[float], None]
    ) -> Generator[tuple[Place, Envelope, Marks], None, None]:
        held = self._held[pipe]

        def is_due(stored: Stored) -> bool:
            if (due_at := from_stored(stored)[1].due_at) > time.time():
                on_delayed(due_at)
                return False
            return stored.id not in held

        for name, keep in (pipe + LATER, is_due), (pipe, lambda stored: stored.id not in held):
            with closing(client.scan(name, keep, bodies=True)) as found:
                for stored in found:
                    yield Place(name, stored.id), *from_stored(stored)

    def _release(self, client: Client, *, everything: bool) -> None:
        for pipe in [pipe for pipe, held in self._held.items() if everything or not held]:
            del self._held[pipe]
            client.unlock(pipe + LOCK)

    def _depth(self, client: Client, pipe: str, most: int) -> Depth:
        """What another process holds is still in its queue, and counts as ready."""
        held, now = self._held.get(pipe, {}), time.time()

        def waiting(name: str) -> Iterator[Stored]:
            return islice(client.scan(name, lambda stored: stored.id not in held), most)

        is_due = [from_stored(stored)[1].due_at <= now for stored in waiting(pipe + LATER)]
        return Depth(
            ready=sum(is_due) + sum(1 for _ in waiting(pipe)),
            delayed=is_due.count(False),
            in_flight=len(held),
            dead=sum(1 for _ in waiting(pipe + DEAD)),
        )

    def _take(self, name: str, ids: Sequence[str] | None, to: str | None = None) -> int:
        """Remove those messages, or all that are there now, and perhaps queue them afresh."""
        wanted, count = set(ids or ()), 0
        with self._calling() as client:
            if ids is None and to is None:
                return client.clear(name)
            left = {
                stored.id
                for stored in client.scan(name)
                if ids is None or from_stored(stored)[0].id in wanted
            }
            while page := _page(client.scan(name, lambda one: one.id in left, bodies=bool(to))):
                additions = [(self._queue(client, to), _afresh(stored)) for stored in page if to]
                with suppress(LeaseLost):  # Someone took one first, so look again.
                    client.commit([Place(name, stored.id) for stored in page], additions)
                    left.difference_update(stored.id for stored in page)
                    count += len(page)
        return count


def _page(found: Generator[Stored, None, None]) -> list[Stored]:
    page, size = [], 0
    with closing(found):
        for stored in islice(found, PAGE):
            page.append(stored)
            if (size := size + len(stored.body)) > CLAIM_BYTES:
                break
    return page


def _afresh(dead: Stored) -> Stored:
    return to_stored(replace(from_stored(dead)[0], ttl=None), Marks())
