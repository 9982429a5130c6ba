"""Every hop that came of one message, and where its descendants are now."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec import Struct

from duto.brokers.interface import Queue, Store
from duto.control.catalog import Catalog
from duto.errors import UsageError
from duto.model import history
from duto.model.envelope import Envelope, derived_id
from duto.model.history import Ending, Step, StepBatch

MESSAGES_SEARCHED = 20_000
"""In each pipe, and again among its dead letters."""

_DERIVED = re.compile(r"(.+)-[0-9a-f]{16}", re.DOTALL)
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


class Descendant(Struct):
    """A message that no hop has consumed."""

    id: str
    parent: str | None
    pipe: str
    state: str
    """`ready`, `dead`, `parked` for its join, `gone` (received or purged), or `pending`: delayed,
    in flight, on another broker, or too far back to see."""


class Trace(Struct):
    trace: str
    hops: list[Hop]
    """Oldest first."""
    now: list[Descendant]


def read_trace(broker: Queue, wanted: str) -> Trace:
    """`wanted` is the id of any message of the tree, or a `dedupe` key."""
    if not isinstance(broker, Store):
        raise UsageError(
            f"{broker.title} keeps no history, so a trace needs a store: SQLite, PostgreSQL or "
            "Redis. Put the pipeline there, with only its edge pipes on this broker."
        )
    if not isinstance(wanted, str) or not wanted or not wanted.isprintable():
        raise UsageError(f"A trace takes a message's id or dedupe key, not {wanted!r:.100}.")
    trace = _trace_of(wanted)
    tried = list(_tries(broker, trace))
    if not tried and (keyed := _newest_with_key(broker, wanted)):
        trace = _trace_of(keyed)
        tried = list(_tries(broker, trace))
    if not tried:
        return _before_any_hop(broker, wanted)
    tried.reverse()  # Into the order of their commits, which settles ties.
    tried.sort(key=lambda pair: pair[0].started_at)
    given = {
        derived_id(step.id, trace, position, pipe): (step.id, pipe)
        for _, step in tried
        for position, pipe in enumerate(step.outputs)
    }
    ended: dict[str, float] = {}
    for hop, step in tried:
        hop.parent = step.original or given.get(hop.id, (None,))[0]
        hop.waited = max(0.0, hop.started_at - ended.get(hop.id, step.sent_at))
        ended[hop.id] = hop.started_at + hop.took
    hops = [hop for hop, _ in tried]
    return Trace(trace, hops, _descendants(broker, hops, given))


def _trace_of(id: str) -> str:
    return derived[1] if (derived := _DERIVED.fullmatch(id)) else id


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
        for step in reversed(batch.steps):
            started_at = ended_at - step.took
            if batch.is_serial:
                ended_at = started_at
            if step.id.startswith(trace) and trace in (step.id, _trace_of(step.id)):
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
                return Trace(envelope.trace, [], [Descendant(envelope.id, None, pipe, state)])
    raise UsageError(
        f"No hop is on record for {wanted!r:.100}. Check the id; or the message is delayed, far "
        "back in its pipe or in its first call, or its history has made way for newer."
    )


def _descendants(
    store: Store, hops: list[Hop], given: dict[str, tuple[str, str]]
) -> list[Descendant]:
    catalog = Catalog(store)
    latest = {hop.id: hop for hop in hops}
    joined = {(hop.pipe, hop.parent) for hop in hops}
    joins = {join.pipe for join in catalog.topology.joins}
    loose = [
        Descendant(hop.id, hop.parent, hop.pipe, "pending")
        for hop in latest.values()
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
    for descendant in loose:
        is_here = descendant.pipe not in catalog.pipes or not catalog.pipes[descendant.pipe].url
        if descendant.state == "pending" and is_here:
            sought[descendant.pipe][descendant.id] = descendant
    for pipe, missing in sought.items():
        _look_for(store, pipe, missing, latest)
    return loose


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
