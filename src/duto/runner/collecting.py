"""The runner's half of sealing: gathering claimed messages until their batch closes."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from duto.model.batches import MAX_BATCH_BYTES
from duto.model.envelope import MIB, Outgoing
from duto.model.plan import FilterSpec
from duto.model.records import Claim, Claimed, Delivery, Lease, Reply, deliveries
from duto.runner.backlog import Backlog
from duto.runner.recorder import OutcomeRecorder
from duto.runner.rounds import MAX_CLAIM
from duto.runner.scheduler import FilterScheduler, Worker
from duto.worker.results import Outcome, Outcomes

MOST_HELD = 200_000
MOST_HELD_BYTES = 128 * MIB
"""Past either, the batches of the keys that have the most are closed early."""
LEAST_AHEAD = 4000
FILL_SECONDS = 0.25
"""A message that has waited long enough already still gets this long to be joined by others."""


@dataclass(slots=True)
class _OpenBatch:
    closes_at: float
    members: list[Delivery] = field(default_factory=list)
    size: int = 0


class OpenBatches(Backlog):
    def __init__(self, spec: FilterSpec) -> None:
        super().__init__()
        self.closed: deque[_OpenBatch] = deque()
        self.closed_count = self.size = 0
        self.closes_at = math.inf
        """No open batch closes sooner."""
        self._spec = spec
        self._open: dict[str | None, _OpenBatch] = {}
        self._now = self._broker_time = 0.0

    def __iter__(self) -> Iterator[Delivery]:
        return chain.from_iterable(b.members for b in chain(self.closed, self._open.values()))

    def set_time(self, now: float, broker_time: float) -> None:
        self._now, self._broker_time = now, broker_time

    def add(self, items: Claimed) -> None:
        is_by_key, most = self._spec.seals == "by_key", self._spec.batch or 1
        members = deliveries(items)
        self._count += len(members)
        for member in members:
            key, size = member.envelope.key if is_by_key else None, len(member.envelope.body)
            batch = self._open.get(key) or self._begin(key, member)
            batch.members.append(member)
            batch.size += size
            self.size += size
            if len(batch.members) >= most or batch.size > MAX_BATCH_BYTES:
                self._close(key)

    add_first = add

    def take(self, most: int | None = None) -> Claimed:
        """Always all."""
        everything: Claimed = [*self]
        self.closed, self._open, self.closes_at = deque(), {}, math.inf
        self._count = self.closed_count = self.size = 0
        return everything

    def take_closed(self) -> Claimed:
        batch = self.closed.popleft()
        self._count -= len(batch.members)
        self.closed_count -= len(batch.members)
        self.size -= batch.size
        return [*batch.members]

    def close_due(self, now: float) -> None:
        if now >= self.closes_at:
            for key in [key for key, batch in self._open.items() if batch.closes_at <= now]:
                self._close(key)
            self.closes_at = min((b.closes_at for b in self._open.values()), default=math.inf)

    def close_largest(self) -> None:
        """Until a quarter of what is held has closed."""
        for key in sorted(self._open, key=lambda key: -len(self._open[key].members)):
            if self.closed_count < len(self) / 4:
                self._close(key)

    def _begin(self, key: str | None, first: Delivery) -> _OpenBatch:
        wait, age = self._spec.batch_wait, self._broker_time - first.envelope.sent_at
        batch = self._open[key] = _OpenBatch(self._now + max(wait - age, min(wait, FILL_SECONDS)))
        self.closes_at = min(self.closes_at, batch.closes_at)
        return batch

    def _close(self, key: str | None) -> None:
        self.closed.append(batch := self._open.pop(key))
        self.closed_count += len(batch.members)


class SealingScheduler(FilterScheduler):
    """It keeps its messages for as long as their batch takes to fill, and to find room."""

    _waiting: OpenBatches
    _stale_seconds = math.inf
    capacity: int | None = None
    """Of its pipe, which a batch that waits for more must not keep full."""

    def _new_backlog(self) -> Backlog:
        return OpenBatches(self._spec)

    @property
    def is_quiet(self) -> bool:
        return not (self._waiting.closed or self._running or self._suspects)

    @property
    def wake_at(self) -> float:
        return min(self._ready_at, self._waiting.closes_at)

    def has_backlog(self) -> bool:
        return bool(self._waiting.closed) and self._limits.startable(0).messages > 0

    def accept(self, claim: Claim, reply: Reply, round_seconds: float, now: float) -> None:
        self._waiting.set_time(now, reply.now)
        super().accept(claim, reply, round_seconds, now)

    def flush(self) -> None:
        self._waiting.close_due(math.inf)

    def _claimable(self) -> tuple[float, str | None]:
        return math.inf, None

    def _shortfall(self, spare_seconds: float = 0.0) -> int:
        if not (self._workers or self.is_on_demand) or self._is_full():
            return 0
        ahead = max(LEAST_AHEAD, self._spec.batch or 1) - self._waiting.closed_count
        return min(ahead, MAX_CLAIM) if ahead >= LEAST_AHEAD // 2 else 0

    def _is_full(self) -> bool:
        most = min(MOST_HELD, (self.capacity or math.inf) / self._limits.runners)
        return len(self._waiting) >= most or self._waiting.size > MOST_HELD_BYTES

    def _has_calls(self, now: float) -> bool:
        self._waiting.close_due(now)
        if not self._waiting.closed and self._is_full():
            self._waiting.close_largest()
        return bool(self._waiting.closed or self._suspects)

    def _take_waiting(
        self, worker: Worker, fair_share: int, most: int, now: float
    ) -> list[Claimed]:
        return [self._waiting.take_closed()] if self._waiting.closed else []

    def _record_outcomes(self, given: list[Delivery], results: Outcomes, era: int) -> None:
        """The members of a cancelled job too, since one of them may carry the batch."""
        self._settle(given, results.each, results.size)


class SealingRecorder(OutcomeRecorder):
    """Totals count a message once its batch is done, and not here."""

    def _succeed(self, done: list[Delivery], successes: list[Outcome], size: int) -> None:
        """Never in pieces, since the members go in the commit that adds their batch."""
        add = partial(self._add_batch, done, successes[0], self._source.lease)
        self._source.when_room(size, add)

    def _add_batch(self, members: list[Delivery], first: Outcome, lease: Lease) -> None:
        if lease is not self._source.lease:
            return
        [batch] = first.outputs
        assert isinstance(batch, Outgoing)
        if self._history:
            self._history.sealed(members, first.took, batch.envelope.id)
        self._home.count_for_run(self._spec.declared_name, "entered", self._entering([*members]))
        self._meter.count_consumed(len(members), 1, {batch.pipe: 1})
        self._source.change_load(batch.pipe, 1)
        self._source.add_outputs([batch])
        self._remove(members, lease)
