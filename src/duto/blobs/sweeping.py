"""Deleting the blobs that crashes, purges, dropped repeats and expired jobs leave behind."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice

from duto.blobs.store import RETENTION_SECONDS, BlobStore, Writer, age_of, job_id_in
from duto.brokers.interface import Queue, Store
from duto.model.jobs import group_of

MESSAGES_READ = 100_000
"""A pipe that holds more is left for later."""


def sweep(blob_store: BlobStore, broker: Queue, pipe: str, committed: Collection[str] = ()) -> None:
    """Delete what no message refers to and no writer can still commit, if that can be proved."""
    listed = blob_store.listing()
    if replies := [name for name, writer in listed.items() if writer is Writer.REPLY]:
        _sweep_replies(blob_store, broker, replies)
    if len(replies) == len(listed):
        return
    is_store = isinstance(broker, Store)
    before = _contents(broker, pipe)
    depths = broker.depths([pipe, *broker.pipes()] if isinstance(broker, Store) else [pipe])
    if isinstance(broker, Store) and broker.open_groups(pipe, 1).count:
        return
    # What was there both before and after was there at the count. If it is all, none is hidden.
    present = before & _contents(broker, pipe)
    has_parts = any(is_join_call for _, _, is_join_call in present)
    if has_parts or len(present) != depths[pipe].load + depths[pipe].dead:
        return
    hops_have_ended = is_store and not any(depth.in_flight for depth in depths.values())
    in_use = {blob for _, blob, _ in present}
    blob_store.delete(
        name
        for name, writer in listed.items()
        if name not in in_use
        and writer is not Writer.REPLY
        and (
            name in committed
            or (writer is Writer.HOP and hops_have_ended)
            or age_of(name) > RETENTION_SECONDS
        )
    )


def _sweep_replies(blob_store: BlobStore, broker: Queue, names: list[str]) -> None:
    if isinstance(broker, Store):
        jobs = {name: group_of(job_id_in(name)) for name in names}
        known = broker.jobs(list(set(jobs.values())))
        kept = {job for job, record in known.items() if record.state != "cancelled"}
        blob_store.delete(name for name, job in jobs.items() if job not in kept)


@contextmanager
def sweeping_after(blob_store: BlobStore | None, broker: Queue, pipe: str) -> Iterator[None]:
    """For removals that do not say which messages they took."""
    committed = {blob for _, blob, _ in _contents(broker, pipe) if blob} if blob_store else set()
    yield
    if blob_store is not None:
        sweep(blob_store, broker, pipe, committed)


def _contents(broker: Queue, pipe: str) -> set[tuple[str, str | None, bool]]:
    envelopes = chain((letter.envelope for letter in broker.dead_letters(pipe)), broker.peek(pipe))
    return {(e.id, e.blob, e.original is not None) for e in islice(envelopes, MESSAGES_READ)}
