"""Noting one filter's hops for `duto trace`, in the commits that make them."""

from duto.brokers.interface import Store
from duto.model.envelope import Outgoing
from duto.model.history import ERROR_CHARACTERS, Ending, Step, StepBatch
from duto.model.plan import FilterSpec
from duto.model.records import Delivery
from duto.runner.committer import Committer
from duto.worker.protocol import Outcome


def _pipes(outputs: list[Outgoing]) -> list[str]:
    if len(outputs) == 1 and outputs[0].envelope.original is None:
        return [outputs[0].pipe]  # The usual case, at half the cost.
    return [output.pipe for output in outputs if output.envelope.original is None]


class HistoryWriter:
    def __init__(self, spec: FilterSpec, home: Committer) -> None:
        self._spec = spec
        self._home = home
        self._is_kept = isinstance(home.thread.broker, Store)

    def done(self, deliveries: list[Delivery], outcomes: list[Outcome]) -> None:
        if self._is_kept:
            self._note(
                [
                    Step(
                        (envelope := delivery.envelope).id,
                        envelope.sent_at,
                        outcome.took,
                        _pipes(outcome.outputs),
                        delivery.attempts + 1,
                        envelope.dedupe,
                        envelope.original,
                    )
                    for delivery, outcome in zip(deliveries, outcomes, strict=True)
                ]
            )

    def unfinished(
        self, delivery: Delivery, attempt: int, took: float, ending: Ending, error: str
    ) -> None:
        if self._is_kept:
            envelope = delivery.envelope
            details = envelope.dedupe, envelope.original, ending, error[:ERROR_CHARACTERS]
            self._note([Step(envelope.id, envelope.sent_at, took, [], attempt, *details)])

    def _note(self, steps: list[Step]) -> None:
        spec, home = self._spec, self._home
        home.history.append(
            StepBatch(spec.pipe, spec.name, home.clock(), spec.is_serial, bool(spec.to), steps)
        )
