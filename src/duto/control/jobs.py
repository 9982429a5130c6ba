"""What Python and the terminal ask about jobs, or do to them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec

from duto.brokers import traits_of
from duto.brokers.interface import Feature, Queue, Store
from duto.control.locator import Location, Locator
from duto.errors import JobFailed, UsageError
from duto.model.checks import check_pipe_name
from duto.model.envelope import Envelope
from duto.model.jobs import JobRecord, State, depth_first, group_of, job_leaves_store
from duto.model.text import did_you_mean, listed

T = TypeVar("T")

MAX_ID_CHARACTERS = 100
LOST = "One of its messages was purged, deleted or received, so it can never be whole"


@dataclass(frozen=True)
class JobStatus:
    """How far a job has come, as `Job.status` gives it."""

    state: State
    pending: int
    """The messages that are left, dead letters included."""
    progress: tuple[float, float | None] | None
    """The latest `(done, total)` that one of its calls gave."""
    error: str | None


class Jobs:
    """Those of one store."""

    def __init__(self, locator: Locator, url: str) -> None:
        self.locator = locator
        self.url = url

    def call(self, action: Callable[[Store], T]) -> T:
        def on_store(broker: Queue) -> T:
            assert isinstance(broker, Store)
            return action(broker)

        return self.locator.connections.call(self.url, on_store)

    @property
    def may_be_elsewhere(self) -> bool:
        """Whether a job can have been committed, and not yet have reached the store."""
        return bool(self.locator.sandbox or self.locator.database)

    def read(self, id: str, *, with_replies: bool = False) -> JobRecord | None:
        if (record := self._read(id, with_replies)) is not None or not self.may_be_elsewhere:
            return record
        if self.locator.sandbox:
            self.locator.collect_committed()
        elif self.locator.database is not None:
            from duto.control.relay import fetch_job

            fetch_job(self.locator, self.locator.database, id)
        return self._read(id, with_replies)

    def _read(self, id: str, with_replies: bool) -> JobRecord | None:
        group = group_of(id)
        return self.call(lambda store: store.jobs([group], with_replies=with_replies)).get(group)

    def require(self, id: str, *, with_replies: bool = False) -> JobRecord:
        if (record := self.read(id, with_replies=with_replies)) is None:
            raise unknown(id)
        return record

    def cancel(self, ids: Sequence[str]) -> int:
        """Counts those that had not ended. A repeat finishes what an interrupted call began."""
        groups = list(map(group_of, ids))
        count = self.call(lambda store: store.cancel_jobs(groups))
        known = self.call(lambda store: store.jobs(groups))
        if cancelled := [group for group, job in known.items() if job.state == "cancelled"]:
            for location in self._locations():
                location.call_and_sweep(partial(self._remove, location.pipe, cancelled))
        return count

    def retry(self, ids: Sequence[str]) -> None:
        """Their dead letters."""
        groups = list(map(group_of, ids))
        for location in self._locations():
            location.call(partial(_retry, location.pipe, groups))

    def _remove(self, pipe: str, groups: list[str], broker: Queue) -> None:
        topology = self.locator.topology()
        if pipe in topology.readers or not topology.feeders(pipe):
            broker.purge(pipe, groups)
            broker.delete_dead(pipe, groups)

    def _locations(self) -> Iterator[Location]:
        """The store's pipes, upstream first."""
        specs = self.locator.topology().in_flow_order()
        known = [pipe for spec in specs for pipe in (spec.pipe, *spec.to)]
        for pipe in dict.fromkeys([*known, *self.call(Store.pipes)]):
            if (location := self.locator.locate_on(self.url, pipe)) is not None:
                yield location


def _retry(pipe: str, groups: list[str], broker: Queue) -> int:
    return broker.retry_dead(pipe, groups)


def find(locator: Locator, id: object) -> Jobs:
    """The store that knows this job."""
    if not isinstance(id, str):
        raise UsageError(f"A job's id is text, such as job.id, not {id!r:.100}.")
    if id.isascii() and id.isalnum() and len(id) <= MAX_ID_CHARACTERS:
        for url in locator.urls:
            if traits_of(url).is_store and (jobs := Jobs(locator, url)).read(id):
                return jobs
    raise unknown(id)


def unknown(id: str) -> UsageError:
    return UsageError(
        f"Job {id!r:.120} is unknown: it was never submitted to this store, its transaction has "
        "not committed, or its outcome has expired. An outcome is kept for submit()'s `keep`, "
        "which is one day by default."
    )


def check_route(locator: Locator, location: Location, reply: str | None) -> None:
    """Refuse a job that, by the filters known here, could not work."""
    pipe, traits = location.pipe, traits_of(location.url)
    if Feature.JOIN not in traits.features:
        traits.require("jobs", pipe)
    if reply is not None:
        check_pipe_name(reply)
    topology = locator.topology(reaching=(pipe, reply))
    reached = topology.downstream(pipe)
    if reply is not None:
        if reply == pipe or reply in topology.readers:
            raise UsageError(
                f"reply={reply!r} must name a pipe that no filter reads, where the job's results "
                "arrive, and not the one that it is submitted to."
            )
        if pipe in topology.readers and reply not in reached:
            ends = sorted(reached - topology.readers.keys())
            raise UsageError(
                f"No filter leads from {pipe!r} to reply={reply!r} (its results arrive in: "
                f"{listed(ends)}).{did_you_mean(reply, ends)}"
            )
    for counted in reached:
        is_counted = counted == reply or counted in topology.readers
        if is_counted and locator.locate_on(location.url, counted) is None:
            raise job_leaves_store(counted)


def status_of(record: JobRecord) -> JobStatus:
    progress = tuple(msgspec.json.decode(record.progress)) if record.progress else None
    return JobStatus(record.state, record.pending, progress, _error_of(record))


def _error_of(record: JobRecord) -> str | None:
    if record.fault == "cancelled":
        return "The job was cancelled"
    return record.death[1] if record.death else LOST if record.fault else None


def failure_of(id: str, record: JobRecord) -> JobFailed | None:
    if (error := _error_of(record)) is None:
        return None
    failure = JobFailed(id, record.state, error)
    if record.death:
        pipe, _, traceback = record.death
        failure.add_note(f"It has a dead letter in {pipe!r}. Retrying that revives the job.")
        if traceback:
            failure.add_note(traceback)
    return failure


def replies_of(id: str, record: JobRecord | None) -> list[Envelope]:
    """Of a job that is no longer running."""
    if record is None:
        raise unknown(id)
    if failure := failure_of(id, record):
        raise failure
    return depth_first(record.replies)


def only_one(id: str, replies: Collection[T]) -> T | None:
    if len(replies) > 1:
        raise UsageError(
            f"Job {id} gave {len(replies):,} replies, not one. Ask for them all: results(), or "
            "many=True in map."
        )
    return next(iter(replies), None)
