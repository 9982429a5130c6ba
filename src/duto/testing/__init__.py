"""Run a pipeline inside a test: in this process, on a throwaway store, with no waiting."""

import asyncio
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from duto.api.dead import DeadLetter
from duto.api.pipeline import Pipeline
from duto.brokers import SQLITE_PREFIX
from duto.brokers.stores.sqlite import SqliteStore
from duto.codecs import BodyError, decode
from duto.control import sources
from duto.errors import MAX_SECONDS, DutoError, UsageError
from duto.model.envelope import Envelope, new_id
from duto.model.plan import FilterSpec, PipeOptions, Plan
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
from duto.model.text import did_you_mean, listed
from duto.worker.caller import Caller
from duto.worker.hop import Hop
from duto.worker.results import Outcome

__all__ = ["DeadLetter", "Result", "run"]

_CLAIM = 1000
_MOST_HELD = 100_000
_MAX_DEFERS = 1000
_NO_INPUTS: Mapping[str, Iterable[Any]] = MappingProxyType({})


@dataclass(frozen=True)
class Result:
    outputs: dict[str, list[Any]]
    """The bodies in each pipe that no filter reads."""
    dead: list[DeadLetter]


def run(app: Pipeline, inputs: Mapping[str, Iterable[Any]] = _NO_INPUTS) -> Result:
    """Send bodies or `Message`s to the pipes named, and run the filters until no work is left.

    Sources that are due at once run too. Back-offs and delays pass at once. Rates,
    capacities, and the timeouts of filters that are not async do not apply.
    """
    if not _is_loop_running():
        return _run(app, inputs)
    with ThreadPoolExecutor(1) as thread:  # Async filters need a loop of their own.
        return thread.submit(copy_context().run, _run, app, inputs).result()


def _is_loop_running() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def _run(app: Pipeline, inputs: Mapping[str, Iterable[Any]]) -> Result:
    declared, locator = app._declared, app._locator
    bodies = declared.check()
    bodies.loaded = declared.types
    for pipe in inputs:
        if pipe not in declared.pipes:
            raise UsageError(
                f"The pipeline has no pipe {pipe!r} (known: {listed(declared.pipes)})."
                + did_you_mean(pipe, declared.pipes)
            )
    with ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="duto-"))
        undo.callback(locator.connections.close)
        undo.callback(setattr, locator, "sandbox", None)
        locator.sandbox = f"{SQLITE_PREFIX}{Path(folder, 'duto.db')}"
        plan = locator.plan(list(declared.filters.values()))
        plan.bodies = bodies
        trial = _Trial(plan)
        undo.callback(trial.store.close)
        for spec in plan.filters:
            code = declared.code[spec.name]
            caller = Caller(partial(Hop, plan, spec, code), code, owns_process=False)
            undo.callback(caller.close)
            trial.add(spec, caller)
        for pipe, messages in inputs.items():
            app.pipe(pipe).send_many(messages)
        trial.drain()
        return trial.result(app)


class _Trial:
    """A runner's loop, with calls in place of workers and a clock that skips ahead."""

    def __init__(self, plan: Plan) -> None:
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
        specs, now = self._plan.filters, time.time() + self._skipped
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

    def result(self, app: Pipeline) -> Result:
        self._skipped += 2 * MAX_SECONDS  # So that delayed outputs show too.
        outputs = {
            pipe: [self._body(pipe, envelope) for envelope in self.store.peek(pipe)]
            for pipe in sorted({*self._plan.pipes, *self.store.pipes()} - set(self._callers))
        }
        read = [spec.pipe for spec in self._plan.filters if not spec.collects]
        dead = [letter for pipe in read for letter in app.pipe(pipe).dead()]
        return Result(outputs, dead)

    def _body(self, pipe: str, envelope: Envelope) -> Any:
        format = self._plan.pipes.get(pipe, PipeOptions()).format
        decoder = self._plan.bodies.loaded.decoder(pipe, format)
        try:
            return decoder(envelope.body, envelope.content_type, envelope.hint)
        except BodyError:
            return decode(envelope.body, envelope.content_type, format, envelope.hint)

    def _exchange(self, specs: list[FilterSpec]) -> Reply:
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
