"""Everything that the dashboard asks of the broker, or does to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeVar

from duto.brokers.interface import Queue, Store
from duto.control import actions, dead
from duto.control.connections import Connections
from duto.control.explanation import Explanation
from duto.control.locator import Location, Locator
from duto.control.overview import Overview, predict, read_overview
from duto.control.series import Series, Timeline
from duto.control.trace import Trace, read_trace
from duto.dashboard.pacing import LEAST_SECONDS, Answers, in_thread
from duto.errors import BrokerUnavailable
from duto.model.checks import check_pipe_name

T = TypeVar("T")

PATIENCE_SECONDS = 8
HEALTH_SECONDS = 2.5


class _ImpatientConnections(Connections):
    def persist(self, url: str, job: Callable[[], T]) -> T:
        """A viewer wants to hear of an outage. The second try is for a stale connection."""
        try:
            return job()
        except BrokerUnavailable:
            return job()


class Source:
    def __init__(self, url: str, more_pipes: Sequence[str]) -> None:
        self._locator = Locator("", url, {}, create=False)
        self._locator.connections = _ImpatientConnections(create=False)
        self._more_pipes = more_pipes
        self._timeline = Timeline()
        self._answers = Answers(PATIENCE_SECONDS)
        self._health = Answers(HEALTH_SECONDS, most_seconds=LEAST_SECONDS)

    async def check_health(self) -> None:
        await self._health.get("health", lambda: self._locator.call(_probe))

    async def overview(self) -> Overview:
        return await self._answers.get(
            "overview", lambda: read_overview(self._locator, self._more_pipes)
        )

    async def series(self) -> Series:
        return await self._answers.get("series", lambda: self._locator.call(self._timeline.read))

    async def what_if(self, workers: Mapping[str, int]) -> Explanation:
        return await self._answers.get(
            ("what if", *workers.items()), lambda: predict(self._locator, workers)
        )

    async def trace(self, id: str) -> Trace:
        return await self._answers.get(
            ("trace", id), lambda: self._locator.call(lambda broker: read_trace(broker, id))
        )

    async def dead_letters(self, pipe: str) -> dead.DeadSummary:
        pipes = (await self.overview()).status.pipes
        total = pipes[pipe].dead if pipe in pipes else 0
        return await self._answers.get(
            ("dead", pipe),
            lambda: self._locate(pipe).call(lambda b: dead.summarise(b, self._pipes(pipe), total)),
        )

    async def dead_letter(self, pipe: str, id: str) -> dead.Opened:
        return await self._answers.get(
            ("dead", pipe, id), lambda: dead.open_letter(self._locate(pipe), self._pipes(pipe), id)
        )

    async def settle_dead(
        self, action: Literal["retry", "delete"], pipe: str, ids: list[str] | None, kind: str | None
    ) -> int:
        """Those with the ids, or with that kind of error, or else all. Returns how many."""

        def settle() -> int:
            location, chosen = self._locate(pipe), ids
            if kind is not None:
                chosen = location.call(lambda b: dead.ids_of_kind(b, self._pipes(pipe), kind))
            act = actions.retry_dead if action == "retry" else actions.delete_dead
            return act(self._locator, pipe, chosen)

        return await self._change(settle)

    async def set_paused(self, name: str, paused: bool) -> None:
        await self._change(lambda: actions.set_paused(self._locator, name, paused))

    async def set_scale(self, name: str, workers: int | None) -> None:
        await self._change(lambda: actions.set_scale(self._locator, name, workers))

    async def _change(self, job: Callable[[], T]) -> T:
        # A change has no time limit, so none is begun on a broker that does not answer.
        await self.check_health()
        try:
            return await in_thread(job)
        finally:
            self._answers.forget()

    def _locate(self, pipe: str) -> Location:
        return self._locator.locate(check_pipe_name(pipe))

    def _pipes(self, pipe: str) -> list[str]:
        return [location.pipe for location in self._locator.with_batches(pipe)]


def _probe(broker: Queue) -> object:
    # A plain queue may keep no records, and then asks its server nothing for them.
    return broker.tallies() if isinstance(broker, Store) else broker.depths(["duto-healthz"])
