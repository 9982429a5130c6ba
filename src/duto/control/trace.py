"""Every hop that came of one message, and where its descendants are now."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec import Struct

from duto.brokers.interface import Queue, Store
from duto.control.catalog import Catalog
from duto.errors import UsageError
from duto.model import history
from duto.model.batches import PIPE_SUFFIX
from duto.model.envelope import Envelope, derived_id, qualified_id, trace_of
from duto.model.history import Ending, Step, StepBatch
from duto.model.jobs import group_of

MESSAGES_SEARCHED = 20_000
"""In each pipe, and again among its dead letters."""

BATCHES_FOLLOWED = 20

_decode = msgspec.msgpack.Decoder(list[StepBatch]).decode


class Hop(Struct, kw_only=True):
    filter: str
    attempt: int
    outcome: Ending
    waited: float
    took: float
    id: str
    parent: str | None = None
    """The id of the message whose hop gave this one."""
    pipe: str
    started_at: float
    error: str
    batch: str | None = None
    """The id of the batch that this hop sealed the message into."""


class Descendant(Struct):
    """A message that no hop has consumed."""

    id: str
    parent: str | None
    pipe: str
    state: str
    """`ready`, `dead`, `parked` for its join, its job's `reply`, `gone` (received, purged or
    expired with its job), `pending` (delayed, in flight, on another broker, or too far back to
    see), or `unknown`: its hop may be off record, or it may be a reply of an unfinished job."""


class Trace(Struct):
    trace: str
    hops: list[Hop]
    """Oldest first."""
    now: list[Descendant]
    is_partial: bool = False
    """Some hop is not on record, so there may be other descendants."""


def read_trace(broker: Queue, wanted: str) -> Trace:
    """`wanted` is the id of any message of the tree, or a `dedupe` key."""
    if not isinstance(broker, Store):
        raise UsageError(
            f"{broker.title} keeps no history, so a trace needs a store: SQLite, PostgreSQL or "
            "Redis. Put the pipeline there, with only its edge pipes on this broker."
        )
    if not isinstance(wanted, str) or not wanted or not wanted.isprintable():
        raise UsageError(f"A trace takes a message's id or dedupe key, not {wanted!r:.100}.")
    trace = trace_of(wanted)
    tried = list(_tries(broker, trace))
    if not tried and (keyed := _newest_with_key(broker, wanted)):
        trace = trace_of(keyed)
        tried = list(_tries(broker, trace))
    if not tried:
        return _before_any_hop(broker, wanted)
    _follow_batches(broker, trace, tried)
    tried.reverse()  # Into the order of their commits, which settles ties.
    tried.sort(key=lambda pair: pair[0].started_at)
    given = {
        derived_id(qualified_id(step.id, step.fingerprint), own, position, pipe): (step.id, pipe)
        for _, step in tried
        for own in [trace if step.id == trace else trace_of(step.id)]
        for position, pipe in enumerate(step.outputs)
    }
    given |= {
        hop.batch: (hop.id, hop.pipe + PIPE_SUFFIX) for hop, _ in reversed(tried) if hop.batch
    }
    last_tries: dict[tuple[str, str], Hop] = {}  # Other programs may give one id to many bodies.
    for hop, step in tried:
        hop.parent = step.original or given.get(hop.id, (None,))[0]
        before = last_tries.get((hop.id, step.fingerprint))
        ready_at = before.started_at + before.took if before else step.sent_at
        hop.waited = max(0.0, hop.started_at - ready_at)
        last_tries[hop.id, step.fingerprint] = hop
    hops = [hop for hop, _ in tried]
    ids = {hop.id for hop in hops}
    # A batch of several traces' messages begins a trace of its own.
    roots = [hop for hop in hops if hop.id != trace and hop.parent not in ids]
    is_partial = any(trace in ids or not hop.pipe.endswith(PIPE_SUFFIX) for hop in roots)
    now = _descendants(broker, list(last_tries.values()), given, is_partial)
    _mark_replies(broker, trace, now)
    return Trace(trace, hops, now, is_partial)


def _follow_batches(store: Store, trace: str, tried: list[tuple[Hop, Step]]) -> None:
    """Add the hops of the batches that its messages went into, and of what came of those."""
    followed = {trace}
    for hop, _ in tried:  # It grows meanwhile.
        if hop.batch and trace_of(hop.batch) not in followed and len(followed) <= BATCHES_FOLLOWED:
            followed.add(trace_of(hop.batch))
            tried += _tries(store, trace_of(hop.batch))


def _mentioning(store: Store, text: str) -> Iterator[StepBatch]:
    needle = text.encode()
    for entry in store.journal(history.JOURNAL):
        if needle in entry:
            yield from _decode(entry)


def _newest_with_key(store: Store, key: str) -> str | None:
    steps = (step for batch in _mentioning(store, key) for step in batch.steps)
    return next((step.id for step in steps if step.dedupe == key), None)


def _tries(store: Store, trace: str) -> Iterator[tuple[Hop, Step]]:
    for batch in _mentioning(store, trace):
        ended_at = batch.ended_at
        if batch.plain and trace not in "".join(batch.plain.ids):
            continue
        for step in reversed(batch.all_steps()):
            started_at = ended_at - step.took
            if batch.is_serial:
                ended_at = started_at
            if step.id.startswith(trace) and trace in (step.id, trace_of(step.id)):
                is_dropped = step.ending is Ending.DONE and not step.outputs and batch.has_outputs
                hop = Hop(
                    filter=batch.filter,
                    attempt=step.attempt,
                    outcome=Ending.DROPPED if is_dropped else step.ending,
                    waited=0.0,
                    took=step.took,
                    id=step.id,
                    pipe=batch.pipe,
                    started_at=max(started_at, step.sent_at),
                    error=step.error,
                    batch=batch.sealed_into,
                )
                yield hop, step


def _visible(store: Store, pipe: str) -> Iterator[tuple[Envelope, str]]:
    for letter in islice(store.dead_letters(pipe), MESSAGES_SEARCHED):
        yield letter.envelope, "dead"
    for envelope in islice(store.peek(pipe), MESSAGES_SEARCHED):
        yield envelope, "ready"


def _before_any_hop(store: Store, wanted: str) -> Trace:
    for pipe in store.pipes():
        for envelope, state in _visible(store, pipe):
            if wanted in (envelope.id, envelope.trace, envelope.dedupe):
                now = [Descendant(envelope.id, None, pipe, state)]
                return Trace(envelope.trace, [], now, is_partial=envelope.id != envelope.trace)
    raise UsageError(
        f"No hop is on record for {wanted!r:.100}. Check the id; or the message is delayed, far "
        "back in its pipe or in its first call, or its history was lost or has made way for newer."
    )


def _descendants(
    store: Store, hops: list[Hop], given: dict[str, tuple[str, str]], is_partial: bool
) -> list[Descendant]:
    catalog = Catalog(store)
    latest = {hop.id: hop for hop in hops}
    joined = {(hop.pipe, hop.parent) for hop in hops}
    joins = {join.pipe for join in catalog.topology.joins}
    loose = [
        Descendant(hop.id, hop.parent, hop.pipe, "pending")
        for hop in hops
        if hop.outcome not in (Ending.DONE, Ending.DROPPED)
    ]
    for id, (parent, pipe) in given.items():
        if id in latest:
            continue
        if pipe not in joins:
            loose.append(Descendant(id, parent, pipe, "pending"))
        elif not any((pipe, ancestor) in joined for ancestor in _lineage(parent, latest)):
            loose.append(Descendant(id, parent, pipe, "parked"))
    sought: dict[str, dict[str, Descendant]] = defaultdict(dict)
    elsewhere = {pipe for pipe, options in catalog.pipes.items() if options.url}
    for descendant in loose:
        if descendant.state == "pending" and descendant.pipe not in elsewhere:
            sought[descendant.pipe][descendant.id] = descendant
    for pipe, missing in sought.items():
        _look_for(store, pipe, missing, latest)
    gaps = _gaps(store)
    for descendant in loose:
        last_seen = latest.get(descendant.id) or latest[str(descendant.parent)]
        may_be_off_record = gaps.get(descendant.pipe, 0.0) >= last_seen.started_at or (
            is_partial and (descendant.pipe in elsewhere or descendant.state == "parked")
        )
        if may_be_off_record and descendant.state not in ("ready", "dead"):
            descendant.state = "unknown"
    return loose


def _mark_replies(store: Store, trace: str, descendants: list[Descendant]) -> None:
    group = group_of(trace)
    if (job := store.jobs([group], with_replies=True).get(group)) is None:
        return
    replies, readers = {reply.id for reply in job.replies}, Catalog(store).topology.readers
    for descendant in descendants:
        if descendant.id in replies:
            descendant.state = "reply"
        elif job.state in ("running", "failed") and descendant.pipe not in readers:
            # A store shows a job's replies only once it is done.
            descendant.state = "ready" if descendant.state == "ready" else "unknown"


def _gaps(store: Store) -> dict[str, float]:
    """For each pipe that has lost history, the time of the latest hop that it lost."""
    gaps: dict[str, float] = {}
    for entry in store.journal(history.GAPS_JOURNAL):
        for pipe, at in msgspec.msgpack.decode(entry, type=dict[str, float]).items():
            gaps[pipe] = max(at, gaps.get(pipe, at))
    return gaps


def _lineage(id: str | None, latest: dict[str, Hop]) -> Iterator[str]:
    while id in latest:
        yield id
        id = latest[id].parent


def _look_for(
    store: Store, pipe: str, missing: dict[str, Descendant], latest: dict[str, Hop]
) -> None:
    depth = store.depths([pipe])[pipe]
    seen = 0
    for envelope, state in _visible(store, pipe):
        seen += 1
        if found := missing.pop(envelope.id, None):
            found.state = state
            if not missing:
                return
    for id, descendant in missing.items():
        if seen == depth.load + depth.dead:
            descendant.state = "gone"
        elif id in latest and latest[id].outcome is Ending.DEAD and depth.dead > MESSAGES_SEARCHED:
            descendant.state = "dead"
