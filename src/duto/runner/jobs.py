"""Keeping cancelled jobs out of a runner's commits and calls. These run on a broker's thread."""

from collections.abc import Iterable, Iterator
from itertools import chain

from duto.brokers.interface import Store
from duto.errors import Conflict
from duto.model.bundle import Bundle, bundled, one_by_one
from duto.model.envelope import Outgoing
from duto.model.jobs import group_of, job_of
from duto.model.records import Delivery, Reply, Round, Settlement, jobs_among

CHECK_SECONDS = 0.25
"""For how long a job that was seen running is taken to be."""


class JobGuard:
    def __init__(self) -> None:
        self.has_jobs = False
        """Until a job's message is claimed, nothing here costs a call."""

    def exchange(self, store: Store, round: Round, held: set[str]) -> tuple[Reply, set[str]]:
        """Commit a round, less what comes of cancelled jobs.

        Also gives the jobs that are cancelled, among those `held` and those that it claimed.
        """
        if self.has_jobs:
            settled = chain.from_iterable(map(_settled, round.settled.values()))
            round.jobs = dict.fromkeys(jobs_among(settled), "") | round.jobs
        while True:
            try:
                reply = store.exchange(round)
                break
            except Conflict as conflict:
                if not round.jobs.keys() & conflict.names:
                    raise
                _withdraw(round, set(conflict.names))
        claimed = [item for items in reply.claimed.values() for item in items if _is_of_job(item)]
        self.has_jobs |= bool(claimed)
        doubtful = held | jobs_among(item for item in claimed if not _is_fresh(item, reply.now))
        known = store.jobs(list(doubtful)) if doubtful else {}
        return reply, {
            job for job in doubtful if job not in known or known[job].fault == "cancelled"
        }


def _is_of_job(item: Delivery | Bundle) -> bool:
    carrier = item if isinstance(item, Bundle) else item.envelope
    return carrier.groups is not None and job_of(carrier) is not None


def _is_fresh(item: Delivery | Bundle, now: float) -> bool:
    """Only a running job gains messages, but a cancelled one's join may yet be called."""
    if isinstance(item, Bundle):
        return now - item.sent_at < CHECK_SECONDS
    return now - item.envelope.sent_at < CHECK_SECONDS and item.envelope.original is None


def _settled(settlement: Settlement) -> Iterator[Delivery | Bundle]:
    yield from settlement.done
    yield from (*settlement.done_bundles, *settlement.returned_bundles)
    yield from (each.delivery for each in settlement.put_back)
    yield from (each.delivery for each in settlement.dead)


def _withdraw(round: Round, jobs: set[str]) -> None:
    """Leave only the removal of these jobs' messages."""
    round.jobs = {job: progress for job, progress in round.jobs.items() if job not in jobs}
    round.outputs = bundled(_outside(round.outputs, jobs))
    for each in round.settled.values():
        each.done += [b.delivery for b in each.put_back if job_of(b.delivery.envelope) in jobs]
        each.done += [d.delivery for d in each.dead if job_of(d.delivery.envelope) in jobs]
        each.done_bundles += [b for b in each.returned_bundles if job_of(b) in jobs]
        each.put_back = [b for b in each.put_back if job_of(b.delivery.envelope) not in jobs]
        each.dead = [d for d in each.dead if job_of(d.delivery.envelope) not in jobs]
        each.returned_bundles = [b for b in each.returned_bundles if job_of(b) not in jobs]


def _outside(outputs: Iterable[Outgoing | Bundle], jobs: set[str]) -> Iterator[Outgoing]:
    """By trace, since an output that leaves the pipeline or reaches a join names no job."""
    return (o for o in one_by_one(outputs) if group_of(o.envelope.trace) not in jobs)
