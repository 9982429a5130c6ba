"""A job: a group that counts all that comes of one message, and whose outcome is kept."""

from collections.abc import Container, Iterable
from typing import Literal

from msgspec import Struct

from duto.errors import UsageError
from duto.model.bundle import Bundle
from duto.model.envelope import Envelope

DEFAULT_KEEP_SECONDS = 24 * 3600
GROUP_SUFFIX = "/job"
"""Tells a job's group from a join's, whose id ends with a digest."""
SHARED = "shared"
"""A group that never opens. It comes first in a message that several jobs wait for, so that the
message is none's own, and outlives the cancelling of any."""
NO_PIPE = "/"
"""The `join` of a membership in such a group."""
NEWS = "/jobs"
"""What a store announces, in place of a pipe's name, when a job ends or fails."""

State = Literal["running", "done", "failed", "cancelled"]


class JobRecord(Struct, array_like=True, gc=False):
    """What a store knows of a job."""

    pending: int
    """Its messages in pipes, dead ones included, and the calls of joins that wait for parts."""
    has_ended: bool
    fault: Literal["", "lost", "cancelled"]
    """It is lost if one of its messages was purged, deleted or received."""
    progress: str
    """The latest that a round gave."""
    death: tuple[str, str, str] | None = None
    """The pipe, error and traceback of one of its dead letters."""
    replies: list[Envelope] = []
    """In no order, and only if it is done and they were asked for."""

    @property
    def state(self) -> State:
        if self.fault == "cancelled":
            return "cancelled"
        if self.fault or self.death:
            return "failed"
        return "done" if self.has_ended else "running"


def group_of(job_id: str) -> str:
    """A job's id is that of its first message. Stores and runners go by this name."""
    return job_id + GROUP_SUFFIX


def is_job(group: str) -> bool:
    return group.endswith(GROUP_SUFFIX)


def job_of(item: Envelope | Bundle) -> str | None:
    """The group of the job that it belongs to, which comes before any other."""
    if not item.groups:
        return None
    first = item.groups[0]
    group = first[1] if isinstance(first, tuple) else first.group
    return group if group.endswith(GROUP_SUFFIX) else None


def jobs_waiting_for(envelope: Envelope) -> list[str]:
    """Its own job, or those that share it."""
    return [member.group for member in envelope.groups or () if is_job(member.group)]


def is_among(envelope: Envelope, ids: Container[str] | None, *, shared: bool = False) -> bool:
    """Whether these ids name it. A job's stands for its own messages, and for `shared` ones."""
    if ids is None or envelope.id in ids or job_of(envelope) in ids:
        return True
    return shared and any(job in ids for job in jobs_waiting_for(envelope))


def depth_first(replies: Iterable[Envelope]) -> list[Envelope]:
    return sorted(replies, key=lambda reply: reply.groups[0].path if reply.groups else b"")


def job_leaves_store(pipe: str) -> UsageError:
    return UsageError(
        f"A job is counted in one store, but this one would go on in {pipe!r}, on another broker. "
        "Put its pipes on one store, or use send()."
    )
