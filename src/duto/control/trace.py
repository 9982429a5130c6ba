"""Every hop that came of one message, and where its descendants are now."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator

import msgspec
from msgspec import Struct

from duto.brokers.interface import Queue, Store
from duto.control import events
from duto.control.catalog import Catalog
from duto.control.whereabouts import Descendant, contents, look_for, mark_discarded, mark_removed
from duto.errors import UsageError
from duto.model import history
from duto.model.batches import PIPE_SUFFIX
from duto.model.envelope import derived_id, qualified_id, trace_of
from duto.model.history import Ending, Step, StepBatch
from duto.model.jobs import group_of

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


class Trace(Struct):
    """Every hop that came of one message, and where its descendants are now."""

    trace: str
    hops: list[Hop]
    """Oldest first."""
    now: list[Descendant]
    is_partial: bool = False
    """Some hop is not on record, so there may be other descendants."""
    edits: list[events.Edit] = []
    """The bodies that its dead letters had before they were corrected."""


def read_trace(broker: Queue, wanted: str) -> Trace:
    """`wanted` is the id of any message of the tree, or a `dedupe` key."""
    *_, whole = follow_trace(broker, wanted)
    return whole


def follow_trace(broker: Queue, wanted: str) -> Generator[Trace]:
    """Gives its hops at once, and then the whole, since deep pipes are slow to search."""
    if not isinstance(broker, Store):
        raise UsageError(
            f"{broker.title} keeps no history, so a trace needs a store: SQLite, PostgreSQL or "
            "Redis. Put the pipeline there, with only its edge pipes on this broker."
        )
    if not isinstance(wanted, str) or not wanted or not wanted.isprintable():
        raise UsageError(f"A trace takes a message's id or dedupe key, not {wanted!r:.100}.")
    trace, tried = _recorded(broker, wanted)
    if not tried:
        yield Trace(trace, [], [])
        if found := _before_any_hop(broker, wanted):
            yield found
            return
        trace, tried = _recorded(broker, wanted)  # It may have had a hop during the search.
    if not tried:
        raise UsageError(
            f"No hop is on record for {wanted!r:.100}, and no such message was found in a pipe. "
            "Check the id. If it is right, the message has left, and its history was lost, has "
            "expired or has made way for newer."
        )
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
    edits = events.edits(broker, trace)
    yield Trace(trace, hops, [], is_partial, edits)
    now = _descendants(broker, list(last_tries.values()), given, is_partial)
    _mark_replies(broker, trace, now)
    if any(descendant.state == "gone" for descendant in now):
        parked = [descendant for descendant in now if descendant.state == "parked"]
        mark_discarded(broker, trace, _by_pipe(parked))
    yield Trace(trace, hops, now, is_partial, edits)


def _recorded(store: Store, wanted: str) -> tuple[str, list[tuple[Hop, Step]]]:
    trace = trace_of(wanted)
    tried = list(_tries(store, trace))
    if not tried and (keyed := _newest_with_key(store, wanted)):
        trace = trace_of(keyed)
        tried = list(_tries(store, trace))
    return trace, tried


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


def _before_any_hop(store: Store, wanted: str) -> Trace | None:
    trace = trace_of(wanted)
    for pipe in store.pipes():
        for envelope, seen in contents(store, pipe):
            if wanted in (envelope.id, envelope.trace, envelope.dedupe):
                (found := Descendant(envelope.id, None, pipe, "pending")).mark(seen)
                is_partial, edits = envelope.id != envelope.trace, events.edits(store, found.id)
                return Trace(envelope.trace, [], [found], is_partial, edits)
    for removal in events.removals(store, [trace]):
        if wanted in (removal.ids or ()):
            found = Descendant(wanted, None, removal.pipe, "gone", removal.how)
            return Trace(trace, [], [found], is_partial=wanted != trace)
    return None


def _by_pipe(descendants: list[Descendant]) -> dict[str, list[Descendant]]:
    found = defaultdict(list)
    for descendant in descendants:
        found[descendant.pipe].append(descendant)
    return found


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
    elsewhere = {pipe for pipe, options in catalog.pipes.items() if options.url}
    sought = [d for d in loose if d.state == "pending" and d.pipe not in elsewhere]
    for pipe, descendants in _by_pipe(sought).items():
        _look_for(store, pipe, descendants, latest)
    gaps = _gaps(store)
    for descendant in loose:
        last_seen = latest.get(descendant.id) or latest[str(descendant.parent)]
        may_be_off_record = gaps.get(descendant.pipe, 0.0) >= last_seen.started_at or (
            is_partial and (descendant.pipe in elsewhere or descendant.state == "parked")
        )
        if may_be_off_record and not (descendant.state in ("ready", "dead") or descendant.detail):
            descendant.state = "unknown"
    return loose


def _mark_replies(store: Store, trace: str, descendants: list[Descendant]) -> None:
    group = group_of(trace)
    if (job := store.jobs([group], with_replies=True).get(group)) is None:
        return
    replies, readers = {reply.id for reply in job.replies}, Catalog(store).topology.readers
    for descendant in descendants:
        if descendant.id in replies:
            descendant.state, descendant.detail = "reply", None
        elif job.state in ("running", "failed") and descendant.pipe not in readers:
            # A store shows a job's replies only once it is done.
            descendant.detail = None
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


def _look_for(store: Store, pipe: str, sought: list[Descendant], latest: dict[str, Hop]) -> None:
    missing = {descendant.id: descendant for descendant in sought}
    is_sure = look_for(store, pipe, missing)
    removals = list(events.removals(store, list(set(map(trace_of, missing))))) if missing else []
    for id, descendant in missing.items():
        descendant.state = "gone" if is_sure else "pending"
        last = latest.get(id) or latest[str(descendant.parent)]
        was_dead = last.id == id and last.outcome is Ending.DEAD
        # In a pipe that is moving, only a removal that names it is proof.
        since = last.started_at if is_sure or was_dead else math.inf
        mark_removed(descendant, removals, since, was_dead=was_dead)
