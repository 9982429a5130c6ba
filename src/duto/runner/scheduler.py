"""One filter in a runner: how much to claim for it, and which worker gets what."""

import math
from collections import deque
from itertools import count
from operator import attrgetter
from typing import NamedTuple, Protocol

from duto.constraint.samples import Activity, FilterSample
from duto.model.plan import FilterSpec
from duto.model.policy import ISOLATING_STRIKES, unfit_to_run
from duto.model.records import CLAIM_BYTES, Claim, Delivery, Depth, Reply
from duto.runner.committer import GATHER_SECONDS, MAX_CLAIM
from duto.runner.event_loop import EventLoop
from duto.runner.meter import Meter
from duto.runner.pool import WorkerPool
from duto.runner.process import Task, WorkerProcess
from duto.runner.recorder import OutcomeRecorder
from duto.system import clock
from duto.worker.protocol import Assignment, Chunk, Outcome

CHUNK_SECONDS = 0.05
"""How much work a serial worker is handed at once."""
CHUNK_DEADLINE_SECONDS = 0.1
MAX_CHUNK = 1000
"""Well under a claim, so that a worker and the broker are busy at the same time."""
STALE_SECONDS = 0.3
"""Messages that no worker has taken by now go back, for other runners."""


class Room(NamedTuple):
    messages: float
    pipe: str | None = None
    """The one whose capacity decides it, if any does."""


class Limits(Protocol):
    guards: dict[str, dict[str, int]]

    def claimable(self, scheduler: "FilterScheduler") -> Room: ...
    def startable(self, scheduler: "FilterScheduler") -> Room: ...


class FilterScheduler:
    def __init__(
        self,
        spec: FilterSpec,
        assignment: Assignment,
        loop: EventLoop,
        recorder: OutcomeRecorder,
        meter: Meter,
        limits: Limits,
    ) -> None:
        self.spec = spec
        self.recorder = recorder
        self.pool = WorkerPool(spec, assignment, loop, self)
        self.is_open = False
        self.is_paused = False
        self.held = 0
        """Claimed messages with no outcome yet."""
        self._meter = meter
        self._limits = limits
        self._waiting: deque[Delivery] = deque()
        self._waiting_since = 0.0
        self._service: float | None = None
        self._body_bytes = 0.0
        self._chunk_numbers = count()
        self._is_dry = False
        self._ready_at = math.inf
        self._strikes = 0
        self._full_pipe: str | None = None
        self._busy_slots = self._free_slots = 0
        self._idleness = Activity.STARVED

    @property
    def running(self) -> int:
        """Those held that workers have."""
        return self.held - len(self._waiting)

    # Claiming

    def claim(self) -> Claim | None:
        limit = self._wanted(GATHER_SECONDS)
        return Claim(self.spec.pipe, limit, self.spec.rate) if limit > 0 else None

    def is_due(self, now: float) -> bool:
        return (not self._is_dry or now >= self._ready_at) and self._wanted() > 0

    def is_stocked(self) -> bool:
        return bool(self._waiting) and self._shortfall() <= 0

    @property
    def wake_at(self) -> float:
        """When something is next to be done here, with no event to prompt it."""
        batch_due = self._waiting and self.spec.batch is not None
        return min(
            self._ready_at, self._waiting_since + self.spec.batch_wait if batch_due else math.inf
        )

    def accept(self, claim: Claim, claimed: list[Delivery], reply: Reply) -> None:
        now = clock.now()
        if not self._waiting:
            self._waiting_since = now
        envelopes = [delivery.envelope for delivery in claimed]
        size = sum([len(envelope.body) for envelope in envelopes])
        waited = reply.now * len(claimed) - sum([envelope.sent_at for envelope in envelopes])
        fit = claimed
        if any(map(attrgetter("strikes"), claimed)) or any(map(attrgetter("ttl"), envelopes)):
            fit = self._weed_out(claimed, reply.now)
        self._waiting += fit
        self.held += len(fit)
        self._meter.sample.claimed += len(claimed)
        self._meter.sample.waited += max(0.0, waited)
        if claimed:
            self._strikes = claimed[0].strikes
            self._body_bytes = size / len(claimed)
        is_cut_short = claimed and (self._strikes or size > CLAIM_BYTES / 2)
        self._is_dry = len(claimed) < claim.limit and not is_cut_short
        self._ready_at = now + reply.ready_in.get(self.spec.pipe, math.inf)

    def _weed_out(self, claimed: list[Delivery], now: float) -> list[Delivery]:
        fit = []
        for delivery in claimed:
            if death := unfit_to_run(delivery, now):
                self.recorder.refuse(death)
            else:
                fit.append(delivery)
        return fit

    def forget(self) -> None:
        """The lease is lost, and with it every message."""
        self._waiting.clear()
        self.held, self._is_dry = 0, False

    def _wanted(self, spare_seconds: float = 0.0) -> int:
        recorder = self.recorder
        self._full_pipe = None
        if self.is_paused or not self.is_open or (self._strikes >= ISOLATING_STRIKES and self.held):
            return 0
        if recorder.forwarding > MAX_CLAIM or (
            recorder.forwarding and recorder.destination.thread.is_down
        ):
            return 0
        if recorder.destination.overflow:
            return 0
        if (wanted := self._shortfall(spare_seconds)) <= 0:
            return 0
        room, pipe = self._limits.claimable(self)
        if room < wanted:
            self._full_pipe = pipe
        return int(min(wanted, room))

    def _shortfall(self, spare_seconds: float = 0.0) -> int:
        spec, serving = self.spec, self.pool.serving
        wanted = sum(map(self._free_slots_of, serving)) * (spec.batch or self._chunk_size())
        if self._service is not None and spec.rate is None and not self._strikes:
            # Enough in hand to keep the workers busy while the next commit is under way.
            horizon = min(max(CHUNK_SECONDS, 3 * self.recorder.source.round_seconds), 0.1)
            ahead = len(serving) * spec.concurrency * (horizon + spare_seconds) / self._service
            wanted += int(min(ahead, MAX_CLAIM, CLAIM_BYTES / max(self._body_bytes, 1)))
        return min(wanted - len(self._waiting), MAX_CLAIM)

    def _chunk_size(self) -> int:
        if self._service is None or not self.spec.is_serial or self._strikes:
            return 1
        return max(1, min(int(CHUNK_SECONDS / self._service), MAX_CHUNK))

    def _free_slots_of(self, worker: WorkerProcess) -> int:
        tasks = worker.tasks
        if len(tasks) == 1 and next(iter(tasks.values())).is_alone:
            return 0
        return int(max(0, min(self.spec.concurrency - len(tasks), worker.calls_left)))

    # Dispatching

    def dispatch(self, now: float) -> None:
        serving = self.pool.serving
        is_held_up = False
        if self._waiting:
            room, pipe = self._limits.startable(self)
            if self.is_paused or not self.is_open:
                self._give_up_waiting()
            elif room:
                self._hand_out(serving, now)
            else:
                is_held_up, self._full_pipe = True, pipe
                if now - self._waiting_since > STALE_SECONDS:
                    self._give_up_waiting()
        if self._ready_at < now:
            self._is_dry, self._ready_at = False, math.inf
        self._busy_slots = sum(len(worker.tasks) for worker in serving)
        self._free_slots = len(serving) * self.spec.concurrency - self._busy_slots
        if self.is_paused:
            self._idleness = Activity.PAUSED
        elif is_held_up:
            self._idleness = Activity.BLOCKED if self._full_pipe else Activity.BROKER
        elif self._full_pipe and not (self._is_dry and self._limits.claimable(self).messages):
            self._idleness = Activity.BLOCKED
        elif self._is_dry or self._waiting:
            self._idleness = Activity.STARVED
        else:
            self._idleness = Activity.BROKER

    def _hand_out(self, serving: list[WorkerProcess], now: float) -> None:
        free = sorted(filter(self._free_slots_of, serving), key=lambda worker: len(worker.tasks))
        for index, worker in enumerate(free):
            fair_share = math.ceil(len(self._waiting) / (len(free) - index))
            chunks: list[Chunk] = []
            while fair_share > 0 and self._free_slots_of(worker):
                if not (deliveries := self._next_chunk(worker, fair_share, now)):
                    break
                fair_share -= len(deliveries)
                chunks.append(self._assign(worker, deliveries, now))
            if chunks:
                worker.send(*chunks)
                self._waiting_since = now
        is_stale = now - self._waiting_since > STALE_SECONDS + (
            self.spec.batch_wait if self.spec.batch else 0
        )
        if self._waiting and is_stale and not free:
            self._service = max(self._service or 0.0, STALE_SECONDS * self.spec.concurrency)
            self._give_up_waiting()

    def _next_chunk(self, worker: WorkerProcess, fair_share: int, now: float) -> list[Delivery]:
        waiting, spec = self._waiting, self.spec
        if not waiting:
            return []
        if _runs_alone(waiting[0]):
            return [] if worker.tasks else [waiting.popleft()]
        if spec.is_serial:
            room = self._limits.startable(self).messages
            size = int(min(self._chunk_size(), fair_share, worker.calls_left, room))
            return [waiting.popleft() for _ in range(min(size, len(waiting)))]
        size = spec.batch or 1
        if len(waiting) < size and now < self._waiting_since + spec.batch_wait:
            return []
        chunk: list[Delivery] = []
        while waiting and len(chunk) < size and not _runs_alone(waiting[0]):
            chunk.append(waiting.popleft())
        return chunk

    def _assign(self, worker: WorkerProcess, deliveries: list[Delivery], now: float) -> Chunk:
        chunk = Chunk(next(self._chunk_numbers), deliveries, now + CHUNK_DEADLINE_SECONDS)
        if self._limits.guards[self.spec.pipe]:
            chunk.max_outputs = len(deliveries)  # The places that its messages keep.
        if self.spec.is_serial:
            worker.progress.clear()
        else:
            worker.calls_left -= 1
        lease, is_alone = self.recorder.source.lease, _runs_alone(deliveries[0])
        worker.tasks[chunk.number] = Task(deliveries, lease, now, chunk.deadline, is_alone)
        return chunk

    def _give_up_waiting(self) -> None:
        self.recorder.put_back(self._waiting)
        self.held -= len(self._waiting)
        self._waiting.clear()
        self._is_dry = False

    # What the pool reports

    def record(self, task: Task, outcomes: list[Outcome], size: int) -> None:
        seconds = self._meter.time_calls(outcomes)
        each = max(seconds / len(outcomes), 1e-7)
        # Quick to believe that calls are slow, since too large a claim costs more than too small.
        self._service = each if self._service is None else max(each, (each + self._service) / 2)
        first = task.recorded
        task.recorded += len(outcomes)
        task.recorded_seconds += seconds
        if task.lease is self.recorder.source.lease:
            self.held -= len(outcomes)
            self.recorder.record(task.deliveries[first:], outcomes, size)

    def take_back(self, task: Task, keep: int) -> None:
        if task.recorded < len(task.deliveries):
            self._service = max(self._service or 0.0, CHUNK_DEADLINE_SECONDS)
        self._requeue(task, keep)

    def close(self, task: Task) -> None:
        self._requeue(task, task.recorded)
        overhead = clock.now() - task.sent_at - task.recorded_seconds
        self._meter.move_to_broker(max(0.0, overhead) if task.recorded else 0.0)

    def _requeue(self, task: Task, keep: int) -> None:
        if task.deliveries[keep:] and task.lease is self.recorder.source.lease:
            self._waiting.extendleft(reversed(task.deliveries[keep:]))
            self._waiting_since = clock.now()
        del task.deliveries[keep:]

    # Measuring

    def pass_time(self, seconds: float) -> None:
        meter = self._meter
        meter.time[Activity.BUSY] += self._busy_slots * seconds
        meter.time[self._idleness] += self._free_slots * seconds
        if self._idleness is Activity.BLOCKED:
            meter.sample.full_pipe = self._full_pipe

    def sample(self, now: float) -> FilterSample:
        depth = self.recorder.source.depths.get(self.spec.pipe, Depth())
        sample = self._meter.take(depth, self.pool.new_usage())
        sample.backlog += len(self._waiting)
        sample.workers = self.pool.target
        sample.is_starting = self.pool.is_growing
        starts = [e.sent_at for worker in self.pool.workers for e in worker.tasks.values()]
        sample.longest_call = now - min(starts, default=now)
        return sample


def _runs_alone(delivery: Delivery) -> bool:
    return delivery.alone or delivery.strikes >= ISOLATING_STRIKES
