"""Noting hops for `duto trace`, and keeping the notes until a round takes them."""

import struct
from collections import deque
from collections.abc import Callable
from itertools import groupby
from typing import Any

import msgspec

from duto.model import history
from duto.model.envelope import MIB, Outgoing, as_array, fingerprint, pack
from duto.model.history import ERROR_CHARACTERS, Ending, PlainSteps, Step, StepBatch
from duto.model.plan import FilterSpec
from duto.model.records import Delivery, Entry
from duto.worker.results import Outcome

MAX_UNWRITTEN_BYTES = 16 * MIB
"""Filters on other brokers carry on while the store is down. Past this, their oldest steps go."""


class HistoryWriter:
    """For one filter."""

    def __init__(
        self,
        spec: FilterSpec,
        write: Callable[[StepBatch], None],
        broker_time: Callable[[], float],
        *,
        reads_store: bool,
    ) -> None:
        self._spec = spec
        self._write = write
        self._broker_time = broker_time
        self._reads_store = reads_store

    def done(self, deliveries: list[Delivery], outcomes: list[Outcome]) -> None:
        steps = [
            Step(
                (envelope := delivery.envelope).id,
                envelope.sent_at,
                outcome.took,
                _pipes(outcome),
                delivery.attempts + 1,
                envelope.dedupe,
                envelope.original,
            )
            for delivery, outcome in zip(deliveries, outcomes, strict=True)
        ]
        self._note(deliveries, steps)

    def plain(self, steps: PlainSteps) -> None:
        self._write(self._batch([], steps))

    def tick(self, tick: Delivery, took: float) -> None:
        """Its outputs begin traces of their own."""
        batch = self._batch(
            [Step(tick.envelope.id, tick.envelope.sent_at, took, [], tick.attempts + 1)]
        )
        batch.has_outputs = False
        self._write(batch)

    def sealed(self, members: list[Delivery], took: float, batch_id: str) -> None:
        runs = [(at, len(list(same))) for at, same in groupby(m.envelope.sent_at for m in members)]
        ids, times = [member.envelope.id for member in members], struct.pack(">f", took)
        sent_at, counts = map(list, zip(*runs, strict=True))
        batch = self._batch([], PlainSteps(ids, sent_at, counts, times * len(ids), None, None))
        batch.has_outputs, batch.sealed_into = False, batch_id
        self._write(batch)

    def unfinished(
        self, delivery: Delivery, attempt: int, took: float, ending: Ending, error: str
    ) -> None:
        envelope = delivery.envelope
        details = envelope.dedupe, envelope.original, ending, error[:ERROR_CHARACTERS]
        self._note([delivery], [Step(envelope.id, envelope.sent_at, took, [], attempt, *details)])

    def _note(self, deliveries: list[Delivery], steps: list[Step]) -> None:
        if not self._reads_store:
            for delivery, step in zip(deliveries, steps, strict=True):
                step.fingerprint = fingerprint(delivery.envelope)
        self._write(self._batch(steps))

    def _batch(self, steps: list[Step], plain: PlainSteps | None = None) -> StepBatch:
        spec, now = self._spec, self._broker_time()
        return StepBatch(spec.pipe, spec.name, now, spec.is_serial, bool(spec.to), steps, plain)


def _pipes(outcome: Outcome) -> Any:
    if outcome.pipes is not None:
        return msgspec.Raw(outcome.pipes)  # There may be a million.
    return [o.pipe for o in outcome.outputs if type(o) is Outgoing and o.envelope.original is None]


class UnwrittenHistory:
    """What is lost leaves a gap on record, so that a trace need not guess."""

    def __init__(self) -> None:
        self._batches: deque[tuple[str, float, bytes]] = deque()
        self._size = 0
        self._gaps: dict[str, float] = {}
        self._gaps_if_refused: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._batches or self._gaps)

    def add(self, batch: StepBatch) -> None:
        self._batches.append((batch.pipe, batch.ended_at, packed := pack(batch)))
        self._size += len(packed)
        while self._size > MAX_UNWRITTEN_BYTES and len(self._batches) > 1:
            self._drop_oldest()

    def take_entries(self) -> list[Entry]:
        entries = []
        if self._batches:
            data = as_array(len(self._batches), b"".join([packed for *_, packed in self._batches]))
            entries.append(Entry(history.JOURNAL, data, history.KEEP_SECONDS, history.KEEP_BYTES))
        if self._gaps:
            entries.append(Entry(history.GAPS_JOURNAL, pack(self._gaps), history.KEEP_SECONDS, MIB))
        self._gaps_if_refused = self._gaps | {pipe: at for pipe, at, _ in self._batches}
        self._batches, self._size, self._gaps = deque(), 0, {}
        return entries

    def discard(self) -> None:
        """The entries last taken were refused, and the steps since then go with them."""
        self._gaps = self._gaps_if_refused | self._gaps
        while self._batches:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        pipe, ended_at, packed = self._batches.popleft()
        self._gaps[pipe] = ended_at
        self._size -= len(packed)
