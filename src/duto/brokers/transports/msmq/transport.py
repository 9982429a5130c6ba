"""To hold a message on MSMQ is to peek at it, with a lock that keeps other readers off its pipe.

The commit that settles a message receives it by its id. No transaction is open while a filter
runs, and a crash leaves nothing to recover.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import islice

import msgspec

from duto.brokers.transports.msmq import runtime, wire
from duto.brokers.transports.msmq.address import Address
from duto.brokers.transports.msmq.client import Client, Place
from duto.brokers.transports.msmq.wire import Properties
from duto.brokers.transports.transport import Addition, Commit, Held, Purpose, Stored, Transport
from duto.brokers.transports.turns import Turns
from duto.errors import UsageError
from duto.model.envelope import MSGPACK, Envelope, new_id, pack
from duto.model.records import CLAIM_BYTES, Claim, Depth, Lease

# No pipe's name has a tilde.
LATER, DEAD, LOCK = "~later", "~dead", "~lock"
RECORDS = "duto~records"
PAGE = 100

_unpack_records = msgspec.msgpack.Decoder(dict[str, bytes | None]).decode


class MsmqTransport(Transport):
    def __init__(self, url: str, *, create: bool) -> None:
        self._address = Address.parse(url)
        self._create = create
        self._transactional: dict[str, bool] = {}
        self._held: dict[str, set[str]] = defaultdict(set)
        """MSMQ's own ids, by pipe."""
        self._turns = Turns()

    @cached_property
    def _client(self) -> Client:
        return runtime.client_class()(runtime.system(), self._address)

    @contextmanager
    def connected(self) -> Iterator[None]:
        with self._client.translating():
            try:
                yield
            finally:
                for pipe in [pipe for pipe, held in self._held.items() if not held]:
                    del self._held[pipe]
                    self._client.unlock(pipe + LOCK)

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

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

    def renew(self, lease: Lease) -> None:
        for pipe, held in self._held.items():
            if held:
                self._client.lock(pipe + LOCK)  # An outage ends it.

    def take(self, claims: Sequence[Claim], taken: list[Held]) -> dict[str, float]:
        ready_in = {}
        for claim in claims:
            held, delays = self._held[claim.pipe], list[float]()
            if self._lock(claim.pipe):
                page = _page(self._ready(claim.pipe, delays), claim.limit)
                held.update(one.handle.id for one in page)
                taken += page
                if page:
                    self._turns.note(claim.pipe, from_later=page[-1].handle.queue != claim.pipe)
            if delays:
                ready_in[claim.pipe] = min(delays)
        return ready_in

    def _lock(self, pipe: str) -> bool:
        client = self._client
        if not self._create and client.find(pipe) is None:
            return False
        for side in (LATER, DEAD, LOCK):
            self._ensure(pipe, side)
        if self._transactional[pipe] and not client.is_local:
            raise UsageError(
                f"Pipe {pipe!r} is a transactional queue on another machine, which a "
                f"MessageQueueTransaction cannot receive from. Run Duto on {self._address.host}."
            )
        if is_locked := client.lock(pipe + LOCK):
            for name in pipe, pipe + LATER:
                client.require_receiving(client.ensure(name, self._transactional[pipe]))
        return is_locked

    def _ensure(self, pipe: str, side: str) -> str:
        """Create a pipe's queue, and one of the same kind beside it, if they are missing."""
        transactional = self._client.ensure(pipe, self._address.transactional).transactional
        self._transactional[pipe] = transactional
        return self._client.ensure(pipe + side, transactional).name

    def _ready(self, pipe: str, delays: list[float]) -> Generator[Held, None, None]:
        """Adds to `delays` the seconds left to each delayed message that it passes."""
        held = self._held.get(pipe, ())

        def is_due(message: Properties) -> bool:
            if (left := wire.read(message).due_at - time.time()) > 0:
                delays.append(left)
            return left <= 0 and message.id not in held

        for side in self._turns.order(pipe, LATER, ""):
            yield from self._scan(pipe, side, is_due if side else lambda m: m.id not in held)

    def _scan(self, pipe: str, side: str, keep: wire.Choice) -> Generator[Held, None, None]:
        with closing(self._client.scan(pipe + side, keep, bodies=True)) as found:
            for message in found:
                yield Held(pipe, wire.read(message), Place(pipe + side, message.id))

    def commit(self, commit: Commit) -> None:
        if commit.progress is None:
            commit.progress = [self._encode(new) for new in commit.additions]
        self._client.commit([held.handle for held in commit.removals], commit.progress)
        self.release(commit.removals)

    def _encode(self, new: Addition) -> tuple[str, Properties]:
        stored, side = new.stored, ""
        if stored.died_at:
            side = DEAD
        elif new.delay or stored.attempts or stored.alone:
            side, stored.due_at = LATER, time.time() + new.delay
        return self._ensure(new.pipe, side), wire.write(stored)

    def release(self, messages: Sequence[Held]) -> None:
        for held in messages:
            self._held[held.pipe].discard(held.handle.id)

    def release_all(self) -> None:
        for held in self._held.values():
            held.clear()

    def count(self, limits: Mapping[str, int], purpose: Purpose) -> dict[str, Depth]:
        return {pipe: self._depth(pipe, limit) for pipe, limit in limits.items()}

    def _depth(self, pipe: str, limit: int) -> Depth:
        """What another process holds is still in its queue, and counts as ready."""
        held, now = self._held.get(pipe, ()), time.time()

        def waiting(name: str) -> Iterator[Properties]:
            return islice(self._client.scan(name, lambda message: message.id not in held), limit)

        is_due = [wire.read(message).due_at <= now for message in waiting(pipe + LATER)]
        return Depth(
            ready=sum(is_due) + sum(1 for _ in waiting(pipe)),
            delayed=is_due.count(False),
            in_flight=len(held),
            dead=sum(1 for _ in waiting(pipe + DEAD)),
        )

    def read(self, pipe: str, *, dead: bool) -> Generator[Stored, None, None]:
        with closing(self._scan(pipe, DEAD, None) if dead else self._ready(pipe, [])) as found:
            yield from (held.stored for held in found)

    def find(
        self, pipe: str, ids: Collection[str] | None, *, dead: bool
    ) -> Generator[list[Held], None, None]:
        for side in _sides(dead):
            there = self._client.scan(pipe + side)
            chosen = {one.id for one in there if ids is None or wire.read(one).envelope.id in ids}

            def is_chosen(message: Properties, chosen: set[str] = chosen) -> bool:
                return message.id in chosen

            while chosen and (page := _page(self._scan(pipe, side, is_chosen), PAGE)):
                yield page

    def clear(self, pipe: str, *, dead: bool) -> int:
        return sum(self._client.clear(pipe + side) for side in _sides(dead))

    def records(self) -> dict[str, bytes]:
        newest: dict[str, bytes | None] = {}
        for message in self._client.scan(RECORDS, bodies=True):
            newest |= _unpack_records(wire.read(message).envelope.body)
        return {name: value for name, value in newest.items() if value is not None}

    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        """Each write is one message. Those that later ones wholly replace are removed."""
        client = self._client
        if not client.is_local and client.find(RECORDS) is None:
            return
        # Not transactional, so that two writers may remove the same message.
        client.ensure(RECORDS, transactional=False)
        written, stale = set(records), []
        for message in reversed(list(client.scan(RECORDS, bodies=True))):
            names = _unpack_records(wire.read(message).envelope.body).keys()
            if names <= written:
                stale.append(Place(RECORDS, message.id))
            written |= names
        envelope = Envelope(id := new_id(), id, pack(dict(records)), MSGPACK)
        client.commit(stale, [(RECORDS, wire.write(Stored(envelope)))])


def _sides(dead: bool) -> list[str]:
    return [DEAD] if dead else [LATER, ""]


def _page(found: Generator[Held, None, None], limit: int) -> list[Held]:
    page, size = [], 0
    with closing(found):
        for held in islice(found, max(0, limit)):
            page.append(held)
            if (size := size + len(held.stored.envelope.body)) > CLAIM_BYTES:
                break
    return page
