"""Everything that the dashboard asks of the broker, or does to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, TypeVar

import msgspec

from duto.brokers import traits_of
from duto.brokers.interface import Queue, Store
from duto.control import actions, dead, inventory, jobs
from duto.control.connections import Connections
from duto.control.corrections import retry_corrected
from duto.control.dead_index import DeadIndex, DeadSummary, index_letters
from duto.control.explanation import Explanation
from duto.control.fleet import Fleet, read_fleet
from duto.control.locator import Locator
from duto.control.overview import Overview, predict, read_overview
from duto.control.profiles import take_profile
from duto.control.runs import run_reports
from duto.control.series import Series, Timeline
from duto.control.trace import Trace, follow_trace
from duto.dashboard.pacing import LEAST_SECONDS, Answers, in_thread
from duto.dashboard.searches import Searches, Steps
from duto.errors import BrokerUnavailable, UsageError
from duto.model.checks import check_pipe_name
from duto.model.jobs import group_of
from duto.model.reports import RunReport
from duto.model.sources import Cursor
from duto.model.text import counted

T = TypeVar("T")

PATIENCE_SECONDS = 8
HEALTH_SECONDS = 2.5
PLAIN_QUEUE_REST_SECONDS = 30.0
"""To read a plain queue's dead letters hides them from others, and may cost money."""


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
        self._is_store = traits_of(url).is_store
        self._more_pipes = more_pipes
        self._timeline = Timeline()
        self._answers = Answers(PATIENCE_SECONDS)
        self._searches = Searches()
        self._health = Answers(HEALTH_SECONDS, most_seconds=LEAST_SECONDS)

    async def check_health(self) -> None:
        await self._health.get("health", lambda: self._locator.call(_probe))

    async def overview(self) -> Overview:
        return await self._answers.get(
            "overview", lambda: read_overview(self._locator, self._more_pipes)
        )

    async def series(self) -> Series:
        return await self._answers.get("series", lambda: self._locator.call(self._timeline.read))

    async def fleet(self) -> Fleet:
        return await self._answers.get("fleet", lambda: self._locator.call(read_fleet))

    async def runs(self) -> list[RunReport]:
        return await self._answers.get("runs", lambda: self._locator.call(_runs))

    async def what_if(self, workers: Mapping[str, int]) -> Explanation:
        return await self._answers.get(
            ("what if", *workers.items()), lambda: predict(self._locator, workers)
        )

    async def profile(self, name: str, seconds: float) -> object:
        await self.check_health()
        found = await in_thread(lambda: take_profile(self._locator, name, seconds))
        return {"lines": found.lines(), "runners": found.runners, "silent": found.silent}

    async def trace(self, id: str) -> object:
        def steps() -> Steps[Trace]:
            with self._locator.connections.borrow(self._locator.url) as broker:
                yield from follow_trace(broker, id)

        found, has_ended = await self._searches.get(("trace", id), steps)
        answer = msgspec.structs.asdict(found := found or Trace(id, [], []))
        now = [msgspec.structs.asdict(one) | {"words": one.words} for one in found.now]
        return answer | {"now": now, "is_searching": not has_ended}

    async def keys(self, pipe: str) -> inventory.Keys:
        steps = partial(inventory.count_keys, self._locator, check_pipe_name(pipe))
        return (await self._searches.get(("keys", pipe), steps))[0] or inventory.Keys()

    async def jobs(self) -> inventory.JobList:
        steps = partial(inventory.find_jobs, self._locator)
        return (await self._searches.get("jobs", steps))[0] or inventory.JobList()

    async def job(self, id: str) -> inventory.ListedJob:
        def read() -> inventory.ListedJob:
            return inventory.listed_job(group_of(id), jobs.find(self._locator, id).require(id))

        return await self._answers.get(("job", id), read)

    async def dead_letters(
        self, pipe: str, match: str = "", start: int = 0, starts: dict[str, int] | None = None
    ) -> DeadSummary:
        pipes = (await self.overview()).status.pipes
        total = pipes[pipe].dead if pipe in pipes else 0
        known = self._searches.latest(key := ("dead", check_pipe_name(pipe), match))
        has_changed = known is None or known.read != total
        index, _ = await self._searches.get(
            key,
            partial(index_letters, self._locator, pipe, match),
            least_rest=0.0 if self._is_store or has_changed else PLAIN_QUEUE_REST_SECONDS,
            hurry=has_changed,
        )
        return (index or DeadIndex()).summary(total, start, starts or {})

    async def dead_letter(self, pipe: str, id: str, match: str = "") -> dead.Opened:
        return await self._with_letter(pipe, id, match, dead.open_letter)

    async def dead_body(self, pipe: str, id: str, match: str = "") -> bytes:
        return await self._with_letter(pipe, id, match, dead.whole_body)

    async def _with_letter(
        self, pipe: str, id: str, match: str, use: Callable[[dead.Found], T]
    ) -> T:
        index: DeadIndex | None = self._searches.latest(("dead", check_pipe_name(pipe), match))
        kept = index.kept.get(id) if index else None
        return await self._answers.get(
            (use, pipe, id), lambda: use(kept or dead.find_letter(self._locator, pipe, id))
        )

    async def settle_dead(
        self,
        action: Literal["retry", "delete"],
        pipe: str,
        which: list[str] | dead.Choice,
        most: float = math.inf,
    ) -> int:
        """Returns how many. It does nothing if there are more than `most`."""

        def settle() -> int:
            act = actions.retry_dead if action == "retry" else actions.delete_dead
            if which == dead.Choice() and most == math.inf:
                return act(self._locator, pipe, None)
            ids = which if isinstance(which, list) else dead.chosen_ids(self._locator, pipe, which)
            if len(ids) > most:
                raise UsageError(
                    f"Nothing was done, as there are now {counted(len(ids), 'such dead letter')}, "
                    f"not {most:,}. Look again, then repeat it."
                )
            return act(self._locator, pipe, ids)

        check_pipe_name(pipe)
        return await self._change(settle)

    async def correct_dead(self, pipe: str, id: str, body: object) -> None:
        await self._change(lambda: retry_corrected(self._locator, check_pipe_name(pipe), id, body))

    async def cancel_job(self, id: str) -> int:
        return await self._change(lambda: jobs.find(self._locator, id).cancel([id]))

    async def request_tick(self, name: str) -> str:
        return await self._change(lambda: actions.request_tick(self._locator, name))

    async def reset_cursor(self, name: str) -> None:
        await self._change(lambda: actions.reset_cursor(self._locator, name, Cursor()))

    async def set_paused(self, name: str, paused: bool) -> None:
        await self._change(lambda: actions.set_paused(self._locator, name, paused))

    async def set_scale(self, name: str, workers: int | None) -> None:
        await self._change(lambda: actions.set_scale(self._locator, name, workers))

    async def _change(self, job: Callable[[], T]) -> T:
        # A change has no time limit, so none is begun on a broker that does not answer.
        await self.check_health()
        try:
            async with self._searches.set_aside(0 if self._is_store else PATIENCE_SECONDS):
                return await in_thread(job)
        finally:
            self._answers.forget()


def _probe(broker: Queue) -> object:
    # A plain queue may keep no records, and then asks its server nothing for them.
    return broker.tallies() if isinstance(broker, Store) else broker.depths(["duto-healthz"])


def _runs(broker: Queue) -> list[RunReport]:
    return run_reports(broker) if isinstance(broker, Store) else []
