"""A runner's lease on one broker, and the next commit that it is gathering."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from duto.brokers.interface import Queue
from duto.errors import LeaseLost
from duto.model import history
from duto.model.envelope import MIB, new_id, pack
from duto.model.history import StepBatch
from duto.model.records import (
    Claim,
    Delivery,
    Depth,
    Entry,
    ForwardedHop,
    Lease,
    Reply,
    Round,
    Settlement,
)
from duto.runner.broker_thread import BrokerThread
from duto.runner.event_loop import EventLoop
from duto.runner.headroom import Headroom
from duto.system import clock

log = logging.getLogger("duto")

MAX_CLAIM = 4000
ROUND_BYTES = 32 * MIB
"""The most that a round's outputs take, unless they are those of one hop."""
GATHER_SECONDS = 0.1
"""How long results wait for company, while the workers that gave them have more to do."""


class Reader(Protocol):
    def claim(self) -> Claim | None: ...
    def is_due(self, now: float) -> bool: ...
    def is_stocked(self) -> bool: ...
    def accept(self, claim: Claim, claimed: list[Delivery], reply: Reply) -> None: ...
    def forget(self) -> None: ...


class Committer:
    """One round is under way at a time. Whatever finishes meanwhile joins the next."""

    def __init__(self, url: str, lease_seconds: float, loop: EventLoop, is_runner: bool) -> None:
        self.thread = BrokerThread(url, loop, self.hint)
        self.readers: dict[str, Reader] = {}
        self.capacities: dict[str, int] = {}
        self.fed: set[str] = set()
        """The output pipes of the runner's filters, which are counted while the broker is full."""
        self.headroom = Headroom()
        self.depths: dict[str, Depth] = {}
        self.survey: dict[str, int] = {}
        """Pipes to count in a coming round. Emptied once they have been."""
        self.round_seconds = 0.0
        self.now = 0.0
        """The broker's clock at the last reply."""
        self.is_committing = False
        """The round under way carries results."""
        self._is_busy = self._is_closing = False
        self.is_closed = False
        self.note: bytes | None = None
        self.overflow: list[tuple[int, Callable[[], None]]] = []
        """Finished hops that wait for a round with room for their outputs."""
        self._gathered_bytes = 0
        self._lease_seconds = lease_seconds
        self._is_runner = is_runner
        self._loads: dict[str, float] = {}
        self._load_changes: Counter[str] = Counter()
        self._forwarded: list[ForwardedHop] = []
        self._after_forwarded: list[Callable[[], None]] = []
        self._is_hinted = False
        self._replied_at = 0.0
        self._started_at = -math.inf
        self._in_contact_since = math.inf
        self._recovered_at = 0.0
        self._open_lease()

    @property
    def lease(self) -> Lease:
        return self.next.lease

    @property
    def has_unsent(self) -> bool:
        round = self.next
        return bool(
            round.settled or round.outputs or self._forwarded or self.history or self.overflow
        )

    def clock(self) -> float:
        """The broker's, as near as the last reply tells."""
        return self.now + clock.now() - self._replied_at

    def hint(self) -> None:
        self._is_hinted = True

    def settlement(self, pipe: str) -> Settlement:
        if pipe not in self.next.settled:
            self.next.settled[pipe] = Settlement()
        return self.next.settled[pipe]

    def when_room(self, size: int, enter: Callable[[], None]) -> None:
        """Call `enter` once the next round can take this many more bytes."""
        if self.overflow or (self._gathered_bytes and self._gathered_bytes + size > ROUND_BYTES):
            self.overflow.append((size, enter))
        else:
            self._gathered_bytes += size
            enter()

    def forward(self, forwarded: list[ForwardedHop], then: Callable[[], None]) -> None:
        self._forwarded += forwarded
        self._after_forwarded.append(then)

    def change_load(self, pipe: str, change: int) -> None:
        self._load_changes[pipe] += change

    def load(self, pipe: str) -> float:
        """What a pipe holds once the next round commits. Infinite, until it is counted."""
        return self._loads.get(pipe, math.inf) + self._load_changes[pipe]

    def room(self, pipe: str) -> float:
        return self.capacities[pipe] - self.load(pipe)

    def close(self) -> None:
        """Make the next round the last."""
        self._is_closing = True
        self.advance(clock.now())

    def advance(self, now: float) -> None:
        """Start a round, if there is a reason to."""
        if self._is_busy or self.is_closed:
            return
        quiet_seconds = min(self.thread.broker.poll_seconds, self._lease_seconds / 5)
        if (
            self._is_closing
            or (self.has_unsent and not self._may_gather(now))
            or self.survey
            or self._is_hinted
            or now - self._started_at >= quiet_seconds
            or any(reader.is_due(now) for reader in self.readers.values())
        ):
            self._start(now)

    def _may_gather(self, now: float) -> bool:
        """Each commit takes CPU from the workers, so under a backlog there are few."""
        if self._forwarded or self.overflow or now - self._started_at >= GATHER_SECONDS:
            return False
        settled = self.next.settled
        return bool(settled) and all(self.readers[pipe].is_stocked() for pipe in settled)

    def _open_lease(self) -> None:
        self.next = Round(lease=Lease(new_id(), self._lease_seconds, self._is_runner), number=1)
        self.history: list[StepBatch] = []
        self.after_commit: list[Callable[[], None]] = []
        self._sent_note: bytes | None = None

    def _start(self, now: float) -> None:
        round = self.next
        round.last = self._is_closing
        self.is_committing = self.has_unsent
        round.claims = [claim for reader in self.readers.values() if (claim := reader.claim())]
        counted = {*self.capacities, *(self.fed if self.headroom.free <= 0 else ())}
        round.watch = {pipe: self.capacities.get(pipe, 0) + MAX_CLAIM for pipe in counted}
        for pipe, limit in self.survey.items():
            round.watch[pipe] = max(limit, round.watch.get(pipe, 0))
        if self.note != self._sent_note:
            round.note = self._sent_note = self.note
        # After an outage the other runners get one lease to renew theirs.
        if now - self._in_contact_since > self._lease_seconds and now - self._recovered_at > 0.2:
            round.recover, self._recovered_at = True, now
        for pipe in self._loads:
            self._loads[pipe] += self._load_changes[pipe]
        self._load_changes.clear()
        if self.history:
            bounds = history.KEEP_SECONDS, history.KEEP_BYTES
            round.entries.append(Entry(history.JOURNAL, pack(self.history), *bounds))
            self.history = []
        self.next = Round(lease=round.lease, number=round.number + 1)
        after_commit, self.after_commit = self.after_commit, []
        forwarded, self._forwarded = self._forwarded, []
        after_forwarded, self._after_forwarded = self._after_forwarded, []
        overflow, self.overflow, self._gathered_bytes = self.overflow, [], 0
        gathered = self.headroom.gathered - sum(size for size, _ in overflow)
        for size, enter in overflow:
            self.when_room(size, enter)
        was_surveying = bool(self.survey)
        self._is_busy, self._is_hinted, self._started_at = True, False, now

        def commit(broker: Queue) -> Reply | LeaseLost:
            self.headroom.measure_if_due(broker)
            if forwarded:
                broker.forward(forwarded)
                forwarded.clear()
            round.recover &= not self.thread.is_down
            try:
                return broker.exchange(round)
            except LeaseLost as lost:
                return lost

        def finish(reply: Reply | LeaseLost) -> None:
            self._is_busy, self.is_committing, self.is_closed = False, False, round.last
            self.headroom.committed = gathered
            for action in after_forwarded:
                action()
            if isinstance(reply, Reply):
                self._loads = {pipe: reply.depths[pipe].load for pipe in counted}
                self._take(round, reply)
                for action in after_commit:
                    action()
                if was_surveying:
                    self.survey = {}
            elif not round.last:
                self._start_over(reply)

        self.thread.call(commit, finish)

    def _take(self, round: Round, reply: Reply) -> None:
        now = clock.now()
        if reply.now - self.now > self._lease_seconds * 0.6:
            self._in_contact_since = now
        self.now, self._replied_at = reply.now, now
        self.round_seconds += (min(now - self._started_at, 1.0) - self.round_seconds) / 4
        self.depths |= reply.depths
        for claim in round.claims:
            self.readers[claim.pipe].accept(claim, reply.claimed.get(claim.pipe, []), reply)

    def _start_over(self, lost: LeaseLost) -> None:
        log.warning("%s Their results here are discarded; carrying on with a new lease.", lost)
        self._open_lease()
        self._loads = {}
        self._load_changes = Counter(o.pipe for hop in self._forwarded for o in hop.outputs)
        self._in_contact_since, self.now = math.inf, 0.0
        for reader in self.readers.values():
            reader.forget()
