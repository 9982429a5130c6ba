"""A runner's loop, with calls in place of workers and a clock that skips ahead."""

import time
from collections import Counter
from collections.abc import Callable

from duto.brokers.stores.sqlite import SqliteStore
from duto.control import sources
from duto.errors import DutoError
from duto.model.envelope import new_id
from duto.model.plan import FilterSpec, Plan
from duto.model.policy import after_failure, copy_of_dead, expired
from duto.model.records import (
    Claim,
    Death,
    Delivery,
    Lease,
    PutBack,
    Reply,
    Round,
    Settlement,
    deliveries,
)
from duto.worker.caller import Caller
from duto.worker.results import Outcome

_CLAIM = 1000
_MOST_HELD = 100_000
_MAX_DEFERS = 1000


class Trial:
    def __init__(self, plan: Plan, before_claims: Callable[[], None]) -> None:
        self._before_claims = before_claims
        self._plan = plan
        self._skipped = 0.0
        self.store = SqliteStore(plan.url, create=True, clock=lambda: time.time() + self._skipped)
        self._callers: dict[str, Caller] = {}
        self._defers: Counter[str] = Counter()
        self._round = Round(lease=Lease(new_id(), 3600), number=1)

    def add(self, spec: FilterSpec, caller: Caller) -> None:
        self._callers[spec.pipe] = caller
        self.store.set_ordered(spec.pipe, spec.ordered)
        self.store.set_fair(spec.pipe, spec.fair)

    def drain(self) -> None:
        self._skipped = 0.0  # Or what was sent since the last drain would seem old.
        specs, now = self._plan.filters, time.time()
        sources.begin_schedules(self.store, specs, now)
        sources.send_due_ticks(self.store, [spec.pipe for spec in specs if spec.source], now, now)
        # Batches are sealed only when nothing else can move, so that they are as full as can be.
        stages = [[s for s in specs if not s.seals], *([s] for s in specs if s.seals)]
        while True:
            ready_in: list[float] = []
            for stage in stages:
                reply = self._exchange(stage)
                ready_in += reply.ready_in.values()
                for pipe, claimed in reply.claimed.items():
                    self._handle(self._callers[pipe], deliveries(claimed), reply.now)
                if reply.claimed:
                    break
            else:
                if not ready_in:
                    return
                self._skipped += min(ready_in) + 0.001

    def _exchange(self, specs: list[FilterSpec]) -> Reply:
        self._before_claims()
        round = self._round
        round.claims = [Claim(spec.pipe, _claim_size(spec)) for spec in specs]
        self._round = Round(lease=round.lease, number=round.number + 1)
        reply = self.store.exchange(round)
        sources.attach_states(self.store, reply, {spec.pipe for spec in specs if spec.source})
        return reply

    def _handle(self, caller: Caller, claimed: list[Delivery], now: float) -> None:
        spec = caller.hop.spec
        settlement = self._round.settled[spec.pipe] = Settlement()
        fresh = []
        for delivery in claimed:
            if death := expired(delivery, now):
                settlement.dead.append(death)
            else:
                fresh.append(delivery)
        together = [d for d in fresh if spec.batch and not d.alone]
        calls = [[d] for d in fresh if d.alone or not spec.batch] + _batches(spec, together)
        for call, outcomes in zip(calls, caller.call_all(calls), strict=True):
            settlement.put_back += map(PutBack, call[len(outcomes) :])
            for delivery, outcome in zip(call, outcomes, strict=False):
                self._settle(spec, delivery, outcome, settlement)
        for death in settlement.dead if spec.dead_to else ():
            self._round.outputs.append(copy_of_dead(death, spec.dead_to or ""))

    def _settle(
        self, spec: FilterSpec, delivery: Delivery, outcome: Outcome, settlement: Settlement
    ) -> None:
        if outcome.failure is None:
            settlement.done.append(delivery)
            self._round.outputs += outcome.outputs
        elif isinstance(fate := after_failure(spec, delivery, outcome.failure), Death):
            settlement.dead.append(fate)
        else:
            settlement.put_back.append(fate)
            self._defers[delivery.envelope.id] += not outcome.failure.verdict.is_failure
            if self._defers[delivery.envelope.id] > _MAX_DEFERS:
                raise DutoError(
                    f"{spec.name} deferred one message {_MAX_DEFERS:,} times. No real time passes "
                    "in a test, so make what it waits for happen."
                )
            return
        if spec.source:
            now = time.time() + self._skipped
            self._round.writes += sources.writes_at_end(spec.pipe, delivery, outcome.cursor, now)


def _claim_size(spec: FilterSpec) -> int:
    if spec.seals == "by_key":
        return _MOST_HELD
    return 1 if spec.source else spec.batch or _CLAIM


def _batches(spec: FilterSpec, claimed: list[Delivery]) -> list[list[Delivery]]:
    by_key: dict[str | None, list[Delivery]] = {}
    for delivery in claimed:
        key = delivery.envelope.key if spec.seals == "by_key" else None
        by_key.setdefault(key, []).append(delivery)
    size = spec.batch or 1
    return [same[at : at + size] for same in by_key.values() for at in range(0, len(same), size)]
