"""A collected batch: one message whose body is a MessagePack array of its members' envelopes.

A `collect` is two filters. The first seals messages into batches, in a pipe of its own, and the
second is the user's code. Users see one filter and one pipe.
"""

from collections.abc import Iterable, Sequence

import msgspec

from duto.model.envelope import MIB, Envelope, Membership, derived_id, new_id, pack
from duto.model.jobs import SHARED, is_job

BATCH = "application/vnd.duto.batch"
PIPE_SUFFIX = ".batches"
NAME_SUFFIX = ":collect"
MAX_BATCH_BYTES = 16 * MIB
"""A batch closes with the member that takes it past this."""

ONLY_JOBS = Membership("/", SHARED, b"")
NOT_ONLY_JOBS = Membership("/", f"{SHARED} with others", b"")
"""One of these two comes first among the groups of a batch that is not one job's own."""

_unpack = msgspec.msgpack.Decoder(list[Envelope]).decode


def is_shared(membership: Membership) -> bool:
    return membership.join == ONLY_JOBS.join


def members_of(body: bytes) -> list[Envelope]:
    return _unpack(body)


def size_of(batch: Envelope) -> int:
    """Its hint holds this, since the runner reads no body."""
    return int(batch.hint) if batch.content_type == BATCH and batch.hint else 1


def seal(members: Sequence[Envelope], pipe: str) -> Envelope:
    """It inherits what its members have in common."""
    first = members[0]
    # Another program's trace may be any text, and a batch's id goes into the names of files.
    keeps_trace = first.trace.isascii() and first.trace.isalnum() and len(first.trace) < 100
    keeps_trace = keeps_trace and all(member.trace == first.trace for member in members)
    trace = first.trace if keeps_trace else new_id()
    batch = Envelope(derived_id(first.id, trace, 0, pipe), trace, pack(members), BATCH)
    batch.hint = str(len(members))
    batch.priority = max([member.priority for member in members])
    if first.key is not None and all(member.key == first.key for member in members):
        batch.key = first.key
    if first.headers:
        batch.headers = _common_headers(first.headers, members)
    if any(member.groups for member in members):
        batch.groups = _jobs(members)
    return batch


def _common_headers(headers: dict[str, str], members: Iterable[Envelope]) -> dict[str, str] | None:
    for member in members:
        own = member.headers or {}
        headers = {name: value for name, value in headers.items() if own.get(name) == value}
    return headers or None


def _jobs(members: Sequence[Envelope]) -> list[Membership]:
    jobs: dict[str, Membership] = {}
    has_others = False
    for member in members:
        has_others |= not member.groups or member.groups[0].group == NOT_ONLY_JOBS.group
        for membership in member.groups or ():
            if is_job(membership.group):
                jobs.setdefault(membership.group, membership)
    if not has_others and all(member.trace == members[0].trace for member in members):
        return members[0].groups or []
    return [NOT_ONLY_JOBS if has_others else ONLY_JOBS, *jobs.values()]
