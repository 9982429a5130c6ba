"""What can only be learnt by reading through pipes: their busiest keys, and the jobs in them."""

from collections import Counter
from collections.abc import Generator, Iterator
from itertools import islice

import msgspec
from msgspec import Struct

from duto.brokers.interface import Queue, Store
from duto.control.jobs import status_of
from duto.control.locator import Locator
from duto.control.whereabouts import contents
from duto.errors import UsageError
from duto.model import history
from duto.model.envelope import trace_of
from duto.model.jobs import GROUP_SUFFIX, JobRecord, State, group_of, jobs_waiting_for

KEYS_LISTED = 20
STEP = 20_000
JOBS_LISTED = 200
MESSAGES_SEARCHED = 20_000
"""For jobs, in each pipe."""
TRACES_SEARCHED = 2000


class KeyCount(Struct):
    key: str
    waiting: int


class Keys(Struct):
    keys: list[KeyCount] = []
    read: int = 0
    without_key: int = 0
    is_complete: bool = False


class ListedJob(Struct):
    id: str
    state: State
    pending: int
    progress: tuple[float, float | None] | None
    error: str | None
    dead_in: str | None
    """The pipe of one of its dead letters."""


class JobList(Struct):
    jobs: list[ListedJob] = []
    """Those that have not ended first, then the newest."""
    is_complete: bool = False
    """The search has ended. A store has no list of its jobs, so there may still be others."""


def count_keys(locator: Locator, pipe: str) -> Generator[Keys]:
    """Of the ready messages. Gives the figures so far, again and again."""
    location = locator.locate(pipe)
    counts: Counter[str | None] = Counter()
    yield Keys()
    with location.connections.borrow(location.url) as broker:
        depth = _store(broker, "counting keys").depths([pipe])[pipe]
        # Only as many as are waiting now, since a busy pipe may fill faster than it is read.
        keys = (envelope.key for envelope in islice(broker.peek(pipe), depth.ready + depth.held))
        while True:
            counts.update(step := list(islice(keys, STEP)))
            busiest = [KeyCount(k, n) for k, n in counts.most_common(KEYS_LISTED + 1) if k]
            yield Keys(busiest[:KEYS_LISTED], counts.total(), counts[None], len(step) < STEP)
            if len(step) < STEP:
                return


def find_jobs(locator: Locator) -> Generator[JobList]:
    """Those with a message near the front of a pipe, or with a recent hop."""
    found: dict[str, ListedJob] = {}

    def listing(*, is_complete: bool) -> JobList:
        jobs = sorted(found.values(), key=lambda job: (job.pending > 0, job.id), reverse=True)
        return JobList(jobs[:JOBS_LISTED], is_complete)

    yield JobList()
    with locator.connections.borrow(locator.url) as broker:
        store = _store(broker, "a job")
        for groups in _candidates(store):
            found |= {group: listed_job(group, job) for group, job in store.jobs(groups).items()}
            yield listing(is_complete=False)
    yield listing(is_complete=True)


def listed_job(group: str, record: JobRecord) -> ListedJob:
    status = status_of(record)
    return ListedJob(
        group.removesuffix(GROUP_SUFFIX),
        *(status.state, status.pending, status.progress, status.error),
        dead_in=record.death[0] if record.death else None,
    )


def _candidates(store: Store) -> Iterator[list[str]]:
    traces: dict[str, None] = {}
    for entry in islice(store.journal(history.JOURNAL), TRACES_SEARCHED):
        for batch in msgspec.msgpack.decode(entry, type=list[history.StepBatch]):
            traces |= dict.fromkeys(trace_of(step.id) for step in batch.all_steps())
        if len(traces) >= TRACES_SEARCHED:
            break
    yield list(map(group_of, islice(traces, TRACES_SEARCHED)))
    for pipe in store.pipes():
        envelopes = (e for e, _ in islice(contents(store, pipe), MESSAGES_SEARCHED))
        groups = dict.fromkeys(group for e in envelopes for group in jobs_waiting_for(e))
        yield list(islice(groups, JOBS_LISTED))


def _store(broker: Queue, need: str) -> Store:
    if not isinstance(broker, Store):
        raise UsageError(
            f"{broker.title} is a plain queue, and {need} needs SQLite, PostgreSQL or Redis."
        )
    return broker
