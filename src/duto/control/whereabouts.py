"""Where messages are now, or what took them out of their pipes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Literal

from msgspec import Struct

from duto.brokers.interface import Store
from duto.control.events import How, Removal
from duto.model.envelope import Envelope

GROUPS_SEARCHED = 1000
ARRIVALS_SEARCHED = 20_000
"""A search of a pipe that fills faster than it is read would otherwise never end."""

Seen = Literal["ready", "dead", "delayed", "in_flight"]

_WORDS = {
    "ready": "waits in",
    "pending": "was last seen on its way through",
    "delayed": "is delayed in",
    "in_flight": "is in flight, held by a runner or a receiver, from",
    "parked": "waits for its join in",
    "dead": "is a dead letter in",
    "gone": "was taken out of",
    "received": "was received, and so was taken out of",
    "deleted": "was deleted from the dead letters of",
    "purged": "was purged from",
    "discarded": "was discarded with the rest of its group, from",
    "reply": "is a reply of its job, from",
    "unknown": "has an unknown fate after",
}


class Descendant(Struct):
    """A message that no hop has consumed."""

    id: str
    parent: str | None
    pipe: str
    state: str
    """`ready`, `dead`, `parked` for its join, its job's `reply`, `gone` (received, purged or
    expired with its job), `pending` (delayed, in flight or on another broker), or `unknown`: its
    hop may be off record, or it may be a reply of an unfinished job."""
    detail: Literal["delayed", "in_flight", "discarded"] | How | None = None
    """Why it is `pending` or `gone`, if that is known."""

    @property
    def words(self) -> str:
        """To go between its id and its pipe."""
        return _WORDS[self.detail or self.state]

    def mark(self, seen: Seen) -> None:
        if seen == "delayed" or seen == "in_flight":
            self.state, self.detail = "pending", seen
        else:
            self.state = seen


def contents(store: Store, pipe: str) -> Iterator[tuple[Envelope, Seen]]:
    """All that a pipe has. One that moves meanwhile may be missed."""
    unready = set()
    for envelope, seen in store.unready(pipe):
        unready.add(envelope.id)
        yield envelope, seen
    for letter in store.dead_letters(pipe):
        yield letter.envelope, "dead"
    for envelope in islice(store.peek(pipe), store.depths([pipe])[pipe].load + ARRIVALS_SEARCHED):
        yield envelope, "ready"
    # Again, for those that were claimed while the rest were read.
    yield from (found for found in store.unready(pipe) if found[0].id not in unready)


def look_for(store: Store, pipe: str, missing: dict[str, Descendant]) -> bool:
    """Marks those that it finds, and takes them out. True if the rest are surely not there."""
    depth, count = store.depths([pipe])[pipe], 0
    for envelope, seen in contents(store, pipe):
        count += 1
        if found := missing.pop(envelope.id, None):
            found.mark(seen)
            if not missing:
                break
    return count == depth.load + depth.dead


def mark_removed(
    descendant: Descendant, removals: Sequence[Removal], since: float, *, was_dead: bool
) -> None:
    """For one that is not in its pipe, where it was at the time `since`."""
    here = [removal for removal in removals if removal.pipe == descendant.pipe]
    named = [removal.how for removal in here if descendant.id in (removal.ids or ())]
    sweeps = {removal.how for removal in here if removal.ids is None and removal.at >= since}
    if named:
        descendant.state, descendant.detail = "gone", named[0]
    elif sweeps == {"deleted" if was_dead else "purged"}:
        descendant.state, descendant.detail = "gone", sweeps.pop()


def mark_discarded(store: Store, trace: str, parked: Mapping[str, Sequence[Descendant]]) -> None:
    """For the parts, by their join's pipe, of a trace that has lost a message."""
    for pipe, parts in parked.items():
        groups = store.open_groups(pipe, GROUPS_SEARCHED)
        calls = (envelope for envelope, _ in contents(store, pipe))
        if any(g.trace == trace for g in groups.oldest) or any(c.trace == trace for c in calls):
            continue
        for part in parts:
            if groups.count > GROUPS_SEARCHED:
                part.state = "unknown"
            else:
                part.state, part.detail = "gone", "discarded"
