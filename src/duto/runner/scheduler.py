"""One filter's claimed messages: how many to claim, which worker gets which, and which go back."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Protocol

from duto.constraint.samples import Activity
from duto.model.bundle import Bundle, count_of
from duto.model.jobs import job_of
from duto.model.plan import FilterSpec
from duto.model.policy import ISOLATING_STRIKES, Failure, Verdict, unfit_to_run
from duto.model.records import (
    CLAIM_BYTES,
    Claim,
    Claimed,
    Delivery,
    Reply,
    deliveries,
    jobs_among,
    most_suspects,
)
from duto.runner.backlog import Backlog
from duto.runner.backpressure import BackPressure
from duto.runner.holds import HoldKeeper
from duto.runner.meter import Meter, Slots
from duto.runner.recorder import OutcomeRecorder
from duto.runner.rounds import GATHER_SECONDS, MAX_CLAIM
from duto.worker.protocol import Chunk
from duto.worker.results import MAX_CHUNK, Outcome, Outcomes, PlainCalls

CHUNK_SECONDS = 0.05
"""How much work a serial worker is handed at once."""
CHUNK_DEADLINE_SECONDS = 0.1
STALE_SECONDS = 0.3
"""Messages that no worker has taken by now go back, for other runners."""


class Worker(Protocol):
    @property
    def busy_slots(self) -> int: ...
    @property
    def free_slots(self) -> int: ...
    @property
    def calls_left(self) -> float: ...
    def start(self, chunks: list[Chunk], now: float, *, exclusively: bool = False) -> None: ...


@dataclass(slots=True)
class _Running:
    """A chunk that a worker has."""

    unfinished: Backlog
    started_at: float
    finished: int = 0
    call_seconds: float = 0.0
    is_held: bool = True
    """False once the lease under which it was claimed is lost."""
    era: int = 0
    """Of the filter's holds, when it began."""
    is_retry: bool = False
    """Its messages have failed together before."""


class FilterScheduler:
    """It does no I/O and reads no clock."""

    _stale_seconds = STALE_SECONDS

    def __init__(
        self,
        spec: FilterSpec,
        recorder: OutcomeRecorder,
        limits: BackPressure,
        meter: Meter,
        holds: HoldKeeper,
    ) -> None:
        self.held = 0
        """Claimed messages that are not settled yet."""
        self.slots = Slots()
        self.is_on_demand = False
        """It gets a worker only once it has a message, so it claims one while it has none."""
        self._spec = spec
        self._recorder = recorder
        self._limits = limits
        self._meter = meter
        self._holds = holds
        self._is_open = self._is_paused = False
        self._workers: Sequence[Worker] = ()
        self._waiting = self._new_backlog()
        self._waiting_since = 0.0
        self._running: dict[int, _Running] = {}
        self._chunk_numbers = count()
        self._failed_together: list[Delivery] = []
        self._may_retry_whole = True
        self._suspects: deque[list[Delivery]] = deque()
        """Sets of messages, each of which is to have a worker to itself."""
        self._call_seconds: float | None = None
        self._round_seconds = self._body_bytes = 0.0
        self._strikes = 0
        self._is_pipe_empty = False
        self._ready_at = math.inf
        self._full_pipe: str | None = None
        self._cancelled: set[str] = set()
        self._read_elsewhere: list[str] = []

    def _new_backlog(self) -> Backlog:
        return Backlog()

    @property
    def is_quiet(self) -> bool:
        """It has nothing to do before `wake_at`, unless more arrives."""
        return not self.held

    @property
    def expects_none(self) -> bool:
        """Its last claim found the pipe empty, with nothing delayed."""
        return self._is_pipe_empty and self._ready_at == math.inf

    @property
    def waiting(self) -> int:
        """Those held that no worker has."""
        return len(self._waiting) + sum(map(len, self._suspects))

    @property
    def wake_at(self) -> float:
        """When something is next to be done here, with no event to prompt it."""
        if self._waiting and self._spec.batch is not None:
            return min(self._ready_at, self._waiting_since + self._spec.batch_wait)
        return self._ready_at

    def longest_call(self, now: float) -> float:
        return now - min((chunk.started_at for chunk in self._running.values()), default=now)

    def set_open(self, is_open: bool) -> None:
        self._is_open = is_open

    def set_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused

    def expect_more(self) -> None:
        self._is_pipe_empty = False

    def flush(self) -> None:
        """No more will arrive, so nothing is to wait for it."""

    def expected_outputs(self, pipe: str) -> float:
        return self.held * self._limits.fan_out(pipe)

    def reserved_places(self, pipe: str) -> int:
        """Each message under way keeps one."""
        return self.held - self.waiting if pipe in self._spec.to else 0

    # Claiming

    def claim(self) -> Claim | None:
        if (limit := self._wanted(GATHER_SECONDS)) <= 0:
            return None
        spec = self._spec
        limits = spec.limit, spec.batch or 1, spec.limit_per_key, spec.rate_per_key
        return Claim(spec.pipe, limit, spec.rate, *limits)

    def is_due(self, now: float) -> bool:
        return (not self._is_pipe_empty or now >= self._ready_at) and self._wanted() > 0

    def has_backlog(self) -> bool:
        """Its results may wait. After a second crash they may not, as a third would repeat them."""
        return bool(self._waiting) and self._strikes < 2 and self._shortfall() <= 0

    def accept(self, claim: Claim, reply: Reply, round_seconds: float, now: float) -> None:
        claimed = reply.claimed.get(claim.pipe, [])
        if not self._waiting:
            self._waiting_since = now
        bundles = [item for item in claimed if isinstance(item, Bundle)]
        singles = [item for item in claimed if isinstance(item, Delivery)]
        count = count_of(claimed)
        size = sum([len(d.envelope.body) for d in singles]) + sum(len(b.packed) for b in bundles)
        sent_at = sum([d.envelope.sent_at for d in singles]) + sum(
            b.sent_at * len(b) for b in bundles
        )
        self._meter.count_claimed(count, reply.now * count - sent_at)
        self.held += count
        if claimed:
            self._strikes, self._body_bytes = claimed[0].strikes, size / count
        # Only a serial worker takes many calls at once.
        if self._strikes or not self._spec.is_serial:
            claimed = [*deliveries(claimed)]
        if self._strikes or [d for d in singles if d.alone or d.envelope.ttl]:
            self._accept_each(claimed, reply.now)
        else:
            self._waiting.add(claimed)
        is_cut_short = claimed and (self._strikes or size > CLAIM_BYTES / 2)
        self._is_pipe_empty = count < claim.limit and not is_cut_short
        self._ready_at = now + reply.ready_in.get(claim.pipe, math.inf)
        self._round_seconds = round_seconds

    def _accept_each(self, claimed: Claimed, broker_time: float) -> None:
        for item in claimed:
            if isinstance(item, Bundle):
                self._waiting.add([item])
            elif death := unfit_to_run(item, broker_time):
                self.held -= 1
                self._recorder.refuse(death)
            elif item.alone or (item.strikes and most_suspects(item.strikes) == 1):
                self._suspects.append([item])
            else:
                self._waiting.add([item])

    def forget(self) -> None:
        """The lease is lost, and with it every message."""
        self._waiting = self._new_backlog()
        self._suspects.clear()
        for chunk in self._running.values():
            chunk.is_held = False
        self.held, self._is_pipe_empty = 0, False

    def _wanted(self, spare_seconds: float = 0.0) -> int:
        self._full_pipe = None
        is_isolating = self._strikes >= ISOLATING_STRIKES and self.held
        if self._is_paused or not self._is_open or is_isolating:
            return 0
        if (wanted := self._shortfall(spare_seconds)) <= 0:
            return 0
        if self._holds.hold:
            wanted = min(wanted, int(self._holds.most_calls()) - self.held)
        room, pipe = self._claimable()
        if room < wanted:
            self._full_pipe = pipe
        return int(min(wanted, room))

    def _claimable(self) -> tuple[float, str | None]:
        return self._limits.claimable(self.held)

    def _shortfall(self, spare_seconds: float = 0.0) -> int:
        spec, workers = self._spec, self._workers
        free = sum(worker.free_slots for worker in workers)
        if self.is_on_demand and not workers:
            return (spec.batch or 1) - self.held
        if self._holds.is_active:
            free = int(min(free, self._holds.most_calls()))
        wanted = free * (spec.batch or self._chunk_size())
        if self._call_seconds is not None and not spec.is_limited:
            # Enough in hand to keep the workers busy while the next commit is under way.
            horizon = min(max(CHUNK_SECONDS, 3 * self._round_seconds), 0.1) + spare_seconds
            slots = min(len(workers) * spec.concurrency, self._holds.most_calls())
            ahead = slots * horizon / self._call_seconds
            wanted += int(min(ahead, MAX_CLAIM, CLAIM_BYTES / max(self._body_bytes, 1)))
        return min(wanted - self.waiting, MAX_CLAIM)

    def _chunk_size(self) -> int:
        if self._call_seconds is None or not self._spec.is_serial or self._spec.limit:
            return 1
        return max(1, min(int(CHUNK_SECONDS / self._call_seconds), MAX_CHUNK))

    # Dispatching

    def dispatch(self, workers: Sequence[Worker], now: float) -> None:
        """`workers` are all that can take calls. Claims are sized for them until the next time."""
        self._workers = workers
        is_held_up, holds = False, self._holds
        if holds.is_active:
            holds.advance(is_calling=bool(self._running))
        if self._is_paused or not self._is_open or (holds.hold and not holds.most_calls()):
            if self._waiting or self._suspects:
                self.put_back_waiting()
        elif self._has_calls(now):
            room, pipe = self._limits.startable(self.held - self.waiting)
            if room:
                self._hand_out(now)
            else:
                is_held_up, self._full_pipe = True, pipe
                if now - self._waiting_since > self._stale_seconds:
                    self.put_back_waiting()
        if self._ready_at < now:
            self._is_pipe_empty, self._ready_at = False, math.inf
        busy = sum(worker.busy_slots for worker in workers)
        idle = len(workers) * self._spec.concurrency - busy
        self.slots = Slots(busy, idle, self._why_idle(is_held_up), self._full_pipe)

    def _has_calls(self, now: float) -> bool:
        return bool(self._waiting or self._suspects)

    def put_back_waiting(self, *, keep_halves: bool = False) -> None:
        """A broker cannot remember which messages failed together, so each will then run alone."""
        kept = deque(half for half in self._suspects if keep_halves and len(half) > 1)
        for suspects in self._suspects:
            if len(suspects) == 1 or not keep_halves:
                for delivery in suspects:
                    delivery.alone |= len(suspects) > 1
                self._waiting.add([*suspects])
        self.held -= len(self._waiting)
        self._recorder.put_back(self._waiting.take())
        self._suspects, self._is_pipe_empty = kept, False

    def _why_idle(self, is_held_up: bool) -> Activity:
        if self._is_paused:
            return Activity.PAUSED
        if self._holds.hold or (self._holds.is_active and self.waiting):
            return Activity.FAILING
        if is_held_up:
            return Activity.BLOCKED if self._full_pipe else Activity.BROKER
        if self._full_pipe and not (self._is_pipe_empty and self._claimable()[0]):
            return Activity.BLOCKED
        return Activity.STARVED if self._is_pipe_empty or self.waiting else Activity.BROKER

    def _hand_out(self, now: float) -> None:
        free = sorted((w for w in self._workers if w.free_slots), key=lambda w: w.busy_slots)
        for index, worker in enumerate(free):
            most = int(min(worker.free_slots, self._most_calls() - len(self._running)))
            if most <= 0:
                return
            if is_exclusive := bool(self._suspects):
                calls = [] if worker.busy_slots else self._take_suspects(most)
            else:
                fair_share = math.ceil(len(self._waiting) / (len(free) - index))
                calls = self._take_waiting(worker, fair_share, most, now)
            if calls:
                chunks = [self._new_chunk(messages, now, is_exclusive) for messages in calls]
                self._holds.note_start()
                worker.start(chunks, now, exclusively=is_exclusive)
                self._waiting_since = now
        patience = self._stale_seconds + (self._spec.batch_wait if self._spec.batch else 0)
        awaits_worker = self.is_on_demand and not self._workers
        if not free and not awaits_worker and now - self._waiting_since > patience:
            self._expect_calls_of(STALE_SECONDS * self._spec.concurrency)
            self.put_back_waiting(keep_halves=True)
            self._waiting_since = now

    def _most_calls(self) -> float:
        most = self._holds.most_calls()
        if self._spec.limit and self._spec.batch:  # The store counts its messages as whole calls.
            return min(most, math.ceil(self.held / self._spec.batch))
        return most

    def _take_suspects(self, most: int) -> list[Claimed]:
        suspects, size = self._suspects.popleft(), self._spec.batch or 1
        fitting = min(len(suspects), most * size)
        if suspects[fitting:]:
            self._suspects.appendleft(suspects[fitting:])
        return [[*suspects[start : start + size]] for start in range(0, fitting, size)]

    def _take_waiting(
        self, worker: Worker, fair_share: int, most: int, now: float
    ) -> list[Claimed]:
        waiting, spec = self._waiting, self._spec
        size = spec.batch or 1
        if spec.is_serial:
            room = self._limits.startable(self.held - self.waiting).messages
            size = int(min(self._chunk_size(), fair_share, worker.calls_left, room))
        may_be_short = spec.batch is None or now >= self._waiting_since + spec.batch_wait
        calls = []
        for _ in range(min(most, math.ceil(fair_share / size)) if size else 0):
            if len(waiting) >= size or (waiting and may_be_short):
                calls.append(waiting.take(size))
        return calls

    def _new_chunk(self, messages: Claimed, now: float, is_retry: bool) -> Chunk:
        number = next(self._chunk_numbers)
        self._running[number] = running = _Running(Backlog(messages), now)
        running.era, running.is_retry = self._holds.era, is_retry
        reserved_places = len(running.unfinished) if self._limits.has_capacities else 0
        deadline = now + CHUNK_DEADLINE_SECONDS
        return Chunk(number, messages, deadline, reserved_places, self._read_elsewhere)

    # Jobs

    def follow_jobs_into(self, pipes: set[str]) -> None:
        """Pipes that other pipelines read."""
        self._read_elsewhere = [pipe for pipe in self._spec.to if pipe in pipes]

    def held_jobs(self) -> set[str]:
        """Also forgets the cancelled ones that it no longer holds."""
        running = (chunk.unfinished for chunk in self._running.values())
        held = jobs_among(chain(self._waiting, *self._suspects, *running))
        self._cancelled &= held
        return held

    def cancel(self, jobs: set[str]) -> None:
        """Start no more of their calls, and discard the results of those under way."""
        self._cancelled = (jobs & self.held_jobs()) | self._cancelled
        self._waiting.add(self._without_cancelled(self._waiting.take()))
        suspects = [deliveries(self._without_cancelled([*half])) for half in self._suspects]
        self._suspects = deque(filter(None, suspects))

    def cancelled_in(self, number: int) -> set[str]:
        return self._cancelled and self._cancelled & jobs_among(self._running[number].unfinished)

    def note_progress(self, by_job: dict[str, str]) -> None:
        self._recorder.note_progress(by_job)

    def _without_cancelled(self, messages: Claimed) -> Claimed:
        if not self._cancelled:
            return messages
        kept: Claimed = []
        cancelled: Claimed = []
        for item in messages:
            (cancelled if jobs_among([item]) & self._cancelled else kept).append(item)
        if cancelled:
            self.held -= count_of(cancelled)
            self._recorder.discard(cancelled)
        return kept

    # What workers report

    def record(self, number: int, results: PlainCalls | Outcomes) -> None:
        """The results of a chunk's next messages."""
        chunk = self._running[number]
        took = results.took if isinstance(results, PlainCalls) else [o.took for o in results.each]
        if not took:
            return
        seconds = self._meter.time_calls(took)
        chunk.finished += len(took)
        chunk.call_seconds += seconds
        each = max(chunk.call_seconds / chunk.finished, 1e-7)
        # Quick to believe that calls are slow, since too large a claim costs more than too small.
        self._call_seconds = max(each, (each + (self._call_seconds or 0.0)) / 2)
        messages = chunk.unfinished.take(len(took))
        if chunk.is_held:
            if isinstance(results, PlainCalls):
                self._recorder.record_plain(messages, results)
                self.held -= len(took)
                self._holds.note_success(chunk.era)
            else:
                self._record_outcomes(deliveries(messages), results, chunk.era)
                self._may_retry_whole &= not chunk.is_retry

    def _record_outcomes(self, given: list[Delivery], results: Outcomes, era: int) -> None:
        outcomes = results.each
        self._holds.review(given, outcomes, era, is_one_call=self._spec.batch is not None)
        if self._cancelled:
            pairs = zip(given, outcomes, strict=True)
            outcomes = [
                outcome for d, outcome in pairs if job_of(d.envelope) not in self._cancelled
            ]
            given = deliveries(self._without_cancelled([*given]))
        self._settle(given, outcomes, results.size)

    def _settle(self, given: list[Delivery], outcomes: list[Outcome], size: int) -> None:
        suspects = self._recorder.record(given, outcomes, size)
        self._failed_together += suspects
        self.held -= len(given) - len(suspects)

    def fail(self, number: int, error: str, kind: str, took: float, *, is_shared: bool) -> None:
        """The chunk's present call died or overran, perhaps by another's fault if `is_shared`."""
        unfinished = len(self._running[number].unfinished)
        in_call = min(1, unfinished) if self._spec.is_serial else unfinished
        verdict = Verdict.CULPRIT_UNKNOWN if is_shared or in_call > 1 else Verdict.RETRY
        outcome = Outcome([], took, Failure(verdict, error, kind=kind))
        self.record(number, Outcomes([outcome] * in_call, 0))

    def take_back(self, number: int, now: float) -> None:
        """A chunk is past its deadline, so its worker will start nothing after the present call."""
        chunk = self._running[number]
        if chunk.unfinished:
            self._expect_calls_of(CHUNK_DEADLINE_SECONDS)
        self._requeue(chunk, 1, now)

    def close(self, numbers: list[int], now: float) -> None:
        """One worker is done with these chunks. Messages with no outcome run again, uncharged."""
        for number in numbers:
            chunk = self._running.pop(number)
            self._requeue(chunk, 0, now)
            if chunk.finished:
                self._meter.move_to_broker(max(0.0, now - chunk.started_at - chunk.call_seconds))
        if self._failed_together:
            if self._spec.batch and self._may_retry_whole:  # The fault may have passed.
                self._suspects.append(self._failed_together)
            else:
                self._halve(self._failed_together)
            self._failed_together, self._waiting_since = [], now
        self._may_retry_whole = True

    def _halve(self, suspects: list[Delivery]) -> None:
        middle = len(suspects) // 2
        for half in filter(None, (suspects[:middle], suspects[middle:])):
            half[0].alone = len(half) == 1
            self._suspects.append(half)

    def _requeue(self, chunk: _Running, keep: int, now: float) -> None:
        kept, unstarted = chunk.unfinished.take(keep), chunk.unfinished.take()
        chunk.unfinished.add(kept)
        if chunk.is_held and (unstarted := self._without_cancelled(unstarted)):
            if isinstance(unstarted[0], Delivery) and unstarted[0].alone:
                self._suspects.appendleft(deliveries(unstarted))
            else:
                self._waiting.add_first(unstarted)
            self._waiting_since = now

    def _expect_calls_of(self, seconds: float) -> None:
        self._call_seconds = max(self._call_seconds or 0.0, seconds)
