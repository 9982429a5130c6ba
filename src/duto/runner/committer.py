"""A runner's lease on one broker: when to commit a round, and who gets the reply."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Protocol

from msgspec.structs import replace

from duto.brokers.interface import Queue, Store
from duto.constraint.samples import Commits
from duto.control.sources import attach_states
from duto.errors import LeaseLost
from duto.model.bundle import Bundle, bundled, count_of
from duto.model.envelope import Outgoing
from duto.model.plan import FilterSpec
from duto.model.records import Claim, Delivery, Depth, Lease, Reply, Round
from duto.runner.broker_thread import BrokerThread
from duto.runner.headroom import Headroom
from duto.runner.jobs import CHECK_SECONDS, JobGuard
from duto.runner.rounds import GATHER_SECONDS, RoundBuilder
from duto.system import clock

log = logging.getLogger("duto")

RECOVER_SECONDS = 0.2
CLAIM_SECONDS = 0.5
"""What a round's claims may take to arrive. On a slow link, more would outlast the lease."""
TIMED_BYTES = 64 * 1024
"""A smaller round shows only the link's delay, and not its speed."""


class Reader(Protocol):
    def claim(self) -> Claim | None: ...
    def is_due(self, now: float) -> bool: ...
    def has_backlog(self) -> bool: ...
    def accept(self, claim: Claim, reply: Reply, round_seconds: float, now: float) -> None: ...
    def forget(self) -> None: ...
    def held_jobs(self) -> set[str]: ...
    def cancel(self, jobs: set[str]) -> None: ...


class Committer:
    def __init__(self, thread: BrokerThread, lease: Lease) -> None:
        self._thread = thread
        self._headroom = Headroom()
        self.rounds = RoundBuilder(lease, self._headroom)
        self.has_lease = False
        self.is_finished = False
        """The last round has been answered."""
        self.commits = Commits()
        """Running totals."""
        self._bytes_a_second = math.inf
        self._body_bytes: dict[str, float] = {}
        self._lease_seconds = lease.seconds
        self._jobs = JobGuard()
        self._readers: dict[str, Reader] = {}
        self._source_pipes: set[str] = set()
        self._claiming: set[str] = set()
        self._depths: dict[str, Depth] = {}
        self._to_count: Mapping[str, int] = {}
        self._is_busy = self._is_carrying_results = self._is_finishing = False
        self._round_seconds = self._broker_time = self._replied_at = self._recovered_at = 0.0
        self._started_at = self._jobs_checked_at = -math.inf
        self._in_contact_since = math.inf

    @property
    def has_uncommitted(self) -> bool:
        return self._is_carrying_results or self.rounds.has_results

    @property
    def is_counting(self) -> bool:
        return bool(self._to_count)

    def is_down(self) -> bool:
        return self._thread.is_down

    def add_reader(self, spec: FilterSpec, reader: Reader) -> None:
        self._readers[spec.pipe] = reader
        if spec.source:
            self._source_pipes.add(spec.pipe)

    def remove_reader(self, pipe: str) -> None:
        del self._readers[pipe]

    def has_uncommitted_for(self, pipe: str) -> bool:
        return pipe in self._claiming or pipe in self.rounds.settled_pipes

    def broker_time(self) -> float:
        """As near as the last reply tells."""
        return self._broker_time + clock.now() - self._replied_at

    def count(self, limits: Mapping[str, int]) -> None:
        """Have a round count these pipes, each up to its limit."""
        self._to_count = limits
        self.advance(clock.now())

    def depth(self, pipe: str) -> Depth:
        return self._depths.get(pipe, Depth())

    def finish(self) -> None:
        """Make the next round the last."""
        self._is_finishing = True
        self.advance(clock.now())

    def advance(self, now: float) -> None:
        """Start a round, if there is a reason to."""
        if self._is_busy or self.is_finished:
            return
        if (
            self._is_finishing
            or (self.rounds.has_results and not self._may_gather(now))
            or self._to_count
            or self._thread.has_news
            or now - self._started_at >= min(self._thread.poll_seconds, self._lease_seconds / 5)
            or any(reader.is_due(now) for reader in self._readers.values())
        ):
            self._start(now)

    def _may_gather(self, now: float) -> bool:
        """Each commit takes CPU from the workers, so under a backlog there are few."""
        if self.rounds.is_urgent or now - self._started_at >= GATHER_SECONDS:
            return False
        pipes = self.rounds.settled_pipes
        return bool(pipes) and all(self._readers[pipe].has_backlog() for pipe in pipes)

    def _start(self, now: float) -> None:
        # After an outage the other runners get one lease to renew theirs.
        is_settled_in = now - self._in_contact_since > self._lease_seconds
        if recover := is_settled_in and now - self._recovered_at > RECOVER_SECONDS:
            self._recovered_at = now
        self._is_busy, self._started_at = True, now
        self._thread.clear_news()
        self._is_carrying_results, is_count = self.rounds.has_results, self.is_counting
        claims = [claim for reader in self._readers.values() if (claim := reader.claim())]
        claims = [self._within_link(claim, len(claims)) for claim in claims]
        self._claiming = {claim.pipe for claim in claims}
        forwarded, round = self.rounds.seal(
            claims, self._to_count, recover=recover, last=self._is_finishing
        )
        held_jobs = self._jobs_to_check(now)

        def commit(broker: Queue) -> tuple[Reply, set[str]] | LeaseLost:
            self._headroom.measure_if_due(broker)
            if forwarded:
                broker.forward(forwarded)
                forwarded.clear()
            round.recover &= not self.is_down()
            try:
                if not isinstance(broker, Store):
                    return broker.exchange(round), set()
                round.outputs = bundled(round.outputs)
                reply, cancelled = self._jobs.exchange(broker, round, held_jobs)
                attach_states(broker, reply, self._source_pipes)
                return reply, cancelled
            except LeaseLost as lost:
                return lost

        def answered(answer: tuple[Reply, set[str]] | LeaseLost) -> None:
            self._is_busy, self._is_carrying_results, self.is_finished = False, False, round.last
            self._claiming = set()
            if isinstance(answer, LeaseLost):
                self._lose_lease(answer)
                return
            reply, cancelled = answer
            self._accept(round, reply)
            for reader in self._readers.values() if cancelled else ():
                reader.cancel(cancelled)
            if is_count:
                self._to_count = {}

        self._thread.call(commit, answered)

    def _jobs_to_check(self, now: float) -> set[str]:
        if not self._jobs.has_jobs or now - self._jobs_checked_at < CHECK_SECONDS:
            return set()
        self._jobs_checked_at = now
        return {job for reader in self._readers.values() for job in reader.held_jobs()}

    def _accept(self, round: Round, reply: Reply) -> None:
        now = clock.now()
        if not self.has_lease or reply.now - self._broker_time > self._lease_seconds * 0.6:
            self._in_contact_since = now
        self.has_lease, self._broker_time, self._replied_at = True, reply.now, now
        self._round_seconds += (min(now - self._started_at, 1.0) - self._round_seconds) / 4
        self._measure(round, reply, now - self._started_at)
        self._depths |= reply.depths
        self.rounds.committed(reply.depths)
        for claim in round.claims:
            self._readers[claim.pipe].accept(claim, reply, self._round_seconds, now)

    def _measure(self, round: Round, reply: Reply, seconds: float) -> None:
        size = _size(round.outputs)
        for pipe, claimed in reply.claimed.items():
            size += (claimed_size := _size(claimed))
            self._body_bytes[pipe] = claimed_size / max(count_of(claimed), 1)
        outages = self._thread.outages - self.commits.outages
        self.commits = self.commits.plus(Commits(1, seconds, size, outages))
        if size > TIMED_BYTES and seconds and not outages:
            self._bytes_a_second = size / seconds
        elif seconds < CLAIM_SECONDS / 2:  # So that one slow round is soon forgotten.
            self._bytes_a_second *= 1.1

    def _within_link(self, claim: Claim, claims: int) -> Claim:
        most = (
            self._bytes_a_second * CLAIM_SECONDS / claims / (self._body_bytes.get(claim.pipe) or 1)
        )
        if claim.limit <= most:
            return claim
        calls = max(1, int(most / claim.call_size))
        return replace(claim, limit=min(claim.limit, calls * claim.call_size))

    def _lose_lease(self, lost: LeaseLost) -> None:
        self.rounds.refused()
        if not self.is_finished:
            log.warning("%s Their results here are discarded; carrying on with a new lease.", lost)
        self.has_lease, self._in_contact_since = False, math.inf
        for reader in self._readers.values():
            reader.forget()


def _size(messages: Iterable[Bundle | Delivery | Outgoing]) -> int:
    return sum([len(m.packed) if isinstance(m, Bundle) else len(m.envelope.body) for m in messages])
