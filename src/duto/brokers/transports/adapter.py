"""A `Queue` over a transport: sends, leases, and the commands on waiting and dead messages."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import ClassVar, TypeVar

from msgspec.structs import replace

from duto.brokers.interface import Feature, Queue
from duto.brokers.transports.holding import Holding, stamped
from duto.brokers.transports.transport import (
    Addition,
    Commit,
    Held,
    Momentary,
    Purpose,
    Stored,
    Transport,
)
from duto.errors import LeaseLost
from duto.model.envelope import Envelope, Outgoing
from duto.model.records import DeadLetter, Depth, ForwardedHop, Reply, Round, Value, Write

T = TypeVar("T")

MOMENTARY_PAUSES = (0.05, 0.2, 1.0)


class PlainQueue(Queue):
    features = frozenset({Feature.DELAY, Feature.TTL, Feature.CAPACITY})
    transport_class: ClassVar[type[Transport]]

    def __init__(self, url: str, *, create: bool) -> None:
        self._transport = self.transport_class(url, create=create)
        self._holding: Holding | None = None
        self._unfinished: tuple[list[Outgoing], Commit] | None = None
        """A send that failed, for its repeat to finish. Ids alone would not tell it from others."""
        self._busy_at = time.monotonic()
        self._looked_at = math.inf

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        count = self._add(list(messages), capacity, is_send=True)
        return [message.envelope.id for message in messages[:count]]

    def forward(self, hops: Sequence[ForwardedHop]) -> None:
        self._add([output for hop in hops for output in hop.outputs], None, is_send=False)

    def exchange(self, round: Round) -> Reply:
        reply = self._call(lambda: self._exchange(round))
        self._looked_at = time.monotonic()
        if reply.claimed or round.outputs:
            self._busy_at = self._looked_at
        return reply

    def changed(self) -> bool:
        now, (least, most) = time.monotonic(), self._transport.look_gaps
        if look := now - self._looked_at >= min(least + (now - self._busy_at) / 10, most):
            self._looked_at = now
        return self._transport.changed(look=look)

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        limits = dict.fromkeys(pipes, sys.maxsize)
        return self._call(lambda: self._transport.count(limits, Purpose.STATUS))

    def peek(self, pipe: str) -> Iterator[Envelope]:
        with self._transport.connected(), closing(self._transport.read(pipe, dead=False)) as found:
            yield from (stored.envelope for stored in found)

    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        with self._transport.connected(), closing(self._transport.read(pipe, dead=True)) as found:
            for one in found:
                error = one.error or "The message has no record of its error"
                died_at = one.died_at or one.envelope.sent_at
                yield DeadLetter(one.envelope, one.attempts, error, one.traceback, died_at)

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._remove(pipe, ids, dead=False)

    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._remove(pipe, ids, dead=True)

    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._remove(pipe, ids, dead=True, requeue=True)

    def retry_dead_as(self, pipe: str, corrected: Envelope) -> bool:
        return self._remove(pipe, [corrected.id], dead=True, requeue=True, corrected=corrected) > 0

    def values(self, prefixes: Sequence[str]) -> dict[str, Value]:
        found = self._call(self._transport.records).items()
        return {name: Value(data) for name, data in found if name.startswith(tuple(prefixes))}

    def write(self, writes: Sequence[Write]) -> None:
        records = {write.name: None if write.delete else write.data for write in writes}
        self._call(lambda: self._transport.write_records(records))

    def guarantee(self) -> str:
        return self._transport.guarantee() or super().guarantee()

    def close(self) -> None:
        self._transport.close()

    def _call(self, job: Callable[[], T]) -> T:
        for pause in MOMENTARY_PAUSES:
            with suppress(Momentary), self._transport.connected():
                return job()
            time.sleep(pause)
        with self._transport.connected():
            return job()

    def _add(self, messages: list[Outgoing], capacity: int | None, *, is_send: bool) -> int:
        """Returns how many of them had room."""
        transport = self._transport
        with transport.connected():
            if self._unfinished is None or self._unfinished[0] != messages:
                room = len(messages)
                if messages and capacity is not None:
                    pipe = messages[0].pipe
                    room = capacity - transport.count({pipe: capacity}, Purpose.CAPACITY)[pipe].load
                additions = stamped(transport, messages[: max(0, room)])
                self._unfinished = messages, Commit(additions, is_send=is_send)
            commit = self._unfinished[1]
            transport.commit(commit)
        self._unfinished = None
        return len(commit.additions)

    def _exchange(self, round: Round) -> Reply:
        if self._holding is not None and self._holding.lease.id != round.lease.id:
            self._end_lease()
        try:
            if loss := self._transport.renew(round.lease):
                if self._holding is not None and self._holding.has_deliveries:
                    raise LeaseLost(loss)
                self._holding = None
            self._holding = self._holding or Holding(self._transport, round.lease)
            reply = self._holding.exchange(round)
        except LeaseLost:
            self._end_lease()
            raise
        if round.last:
            self._holding = None
        return reply

    def _end_lease(self) -> None:
        self._transport.release_all()
        self._holding = None

    def _remove(
        self,
        pipe: str,
        ids: Sequence[str] | None,
        *,
        dead: bool,
        requeue: bool = False,
        corrected: Envelope | None = None,
    ) -> int:
        transport, wanted = self._transport, None if ids is None else set(ids)
        with transport.connected(), closing(transport.find(pipe, wanted, dead=dead)) as pages:
            count = transport.clear(pipe, dead=dead) if ids is None and not requeue else 0
            for page in pages:
                with suppress(LeaseLost):  # Someone took one first. The rest are found again.
                    again = [_afresh(held, corrected) for held in page if requeue]
                    transport.commit(Commit(again, page))
                    count += len(page)
        return count


def _afresh(dead: Held, corrected: Envelope | None) -> Addition:
    envelope = replace(corrected or dead.stored.envelope, ttl=None)
    return Addition(dead.pipe, Stored(envelope), source=None if corrected else dead)
