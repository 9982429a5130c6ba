"""How a runner claims a source's ticks, and commits their ends."""

import math
from collections.abc import Callable
from functools import partial

from duto.control.sources import writes_at_end
from duto.model.bundle import Bundle, count_of, one_by_one
from duto.model.envelope import Outgoing
from duto.model.records import Claimed, Death, Delivery, ForwardedHop, Lease
from duto.model.sources import Cursor
from duto.runner.recorder import OutcomeRecorder
from duto.runner.scheduler import FilterScheduler
from duto.worker.results import Outcome


class SourceScheduler(FilterScheduler):
    _stale_seconds = math.inf

    def _shortfall(self, spare_seconds: float = 0.0) -> int:
        return 1 - self.held


class SourceRecorder(OutcomeRecorder):
    store_time: Callable[[], float]
    on_tick_end: Callable[[], None]

    def _add_hops(self, done: list[Delivery], successes: list[Outcome], lease: Lease) -> None:
        if lease is not self._source.lease:
            return
        [tick], [outcome], pipe = done, successes, self._spec.pipe
        if self._history:
            self._history.tick(tick, outcome.took)
        outputs = [output for output in outcome.outputs if output.pipe != pipe]
        following = [output for output in outcome.outputs if output.pipe == pipe]
        self._count([tick], outputs, dropped=0)

        def end() -> None:
            if lease is self._source.lease:
                self._source.add_outputs(following)
                self._remove(done, lease)
                self._end(tick, outcome.cursor)

        if self._destination is self._source or not outputs:
            self._source.add_outputs(outputs)
            end()
        else:
            self._destination.forward(
                pipe, list(map(partial(_by_itself, pipe), one_by_one(outputs))), end
            )

    def _bury(self, death: Death) -> None:
        super()._bury(death)
        self._end(death.delivery, None)

    def _end(self, tick: Delivery, cursor: Cursor | None) -> None:
        self._source.add_writes(writes_at_end(self._spec.pipe, tick, cursor, self.store_time()))
        self._source.after_commit(self.on_tick_end)

    def _measured(self, done: Claimed, outputs: list[Outgoing | Bundle]) -> int:
        """Its messages, and not its ticks, are what enters the pipeline."""
        return max(1, count_of(outputs) // max(1, len(self._spec.to)))

    def _entering(self, messages: Claimed) -> int:
        return 0


def _by_itself(pipe: str, output: Outgoing) -> ForwardedHop:
    """A repeated tick may give more than the first did, so a receipt covers only one output."""
    return ForwardedHop(pipe, output.envelope.id, [output])
