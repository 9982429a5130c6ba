"""What goes to a broker and what comes back."""

import math
from collections.abc import Iterable, Iterator
from itertools import count, repeat

from msgspec import Struct, field

from duto.model.bundle import Bundle
from duto.model.envelope import MIB, Envelope, Outgoing
from duto.model.jobs import job_of
from duto.model.sources import SourceState

CLAIM_BYTES = 8 * MIB
"""A claim or a page of messages ends with the message that takes it past this size.

In a claim, a message that calls a join counts with its parts.
"""
MAX_GROWTH = 2
"""A hop that adds over this many times what it removes must wait for a full broker."""
SUSPECT_LIMITS = (128, 8, 1)
"""By strikes. Each step costs a runner's life, so the search narrows faster than by halves."""
_OVERHEAD_BYTES = 300


def most_suspects(strikes: int) -> int:
    """How many messages with this many strikes, one or more, a runner's claim may have."""
    return SUSPECT_LIMITS[min(strikes, len(SUSPECT_LIMITS)) - 1]


class Lease(Struct, frozen=True):
    """The right to hold claimed messages. Its id is the fencing token, and is never reused."""

    id: str
    seconds: float
    is_runner: bool = True
    """Otherwise a receiver, which takes messages out of the pipeline."""


class Delivery(Struct, array_like=True, omit_defaults=True, gc=False, tag=2):
    """A claimed message."""

    receipt: int | str
    """The broker's own handle for it."""
    envelope: Envelope
    attempts: int = 0
    """Attempts already spent."""
    strikes: int = 0
    """Runners in a row that died while they held it."""
    alone: bool = False
    """It was in a call that failed with the culprit unknown."""
    parts: list[Envelope] | None = None
    """For a message with `envelope.original`: the parts of its group, sorted by path."""
    part_bundles: list[Bundle] | None = None
    """More of its parts, in any order."""
    source: SourceState | None = None
    """For a tick. The runner adds it."""

    def parts_bytes(self) -> int:
        bodies = sum(len(part.body) for part in self.parts or ())
        return bodies + sum(len(bundle.packed) for bundle in self.part_bundles or ())

    def each_part(self) -> Iterator[Envelope]:
        yield from self.parts or ()
        for bundle in self.part_bundles or ():
            yield from bundle.envelopes()


Claimed = list[Delivery | Bundle]


def stored_bytes(items: Iterable[Delivery | Outgoing | Bundle]) -> int:
    """About what these messages take in a broker."""
    total = 0
    for item in items:
        if isinstance(item, Bundle):
            total += len(item.packed)
            continue
        total += len(item.envelope.body) + _OVERHEAD_BYTES
        if isinstance(item, Delivery) and item.parts is not None:
            total += item.parts_bytes() + _OVERHEAD_BYTES * len(item.parts)
    return total


def deliveries(claimed: Iterable[Delivery | Bundle]) -> list[Delivery]:
    """A bundle's messages can be settled one by one, like any others."""
    found: list[Delivery] = []
    for item in claimed:
        if isinstance(item, Bundle):
            found += map(
                Delivery, count(item.first), item.envelopes(), repeat(0), repeat(item.strikes)
            )
        else:
            found.append(item)
    return found


class PutBack(Struct, gc=False):
    """A message to queue again, with the delivery's `attempts`, `strikes` and `alone`."""

    delivery: Delivery
    delay: float = 0.0


class Death(Struct, gc=False):
    """A message to keep as a dead letter, with the delivery's `attempts`."""

    delivery: Delivery
    error: str
    traceback: str = ""


class Settlement(Struct):
    """What became of messages claimed from one pipe."""

    done: list[Delivery] = []
    put_back: list[PutBack] = []
    dead: list[Death] = []
    done_bundles: list[Bundle] = []
    """Claimed bundles, or slices of them, whose messages are all done."""
    returned_bundles: list[Bundle] = []
    """Those to queue again just as they were claimed."""


def jobs_among(items: Iterable[Delivery | Bundle]) -> set[str]:
    found = {job_of(item if isinstance(item, Bundle) else item.envelope) for item in items}
    return {job for job in found if job is not None}


class Claim(Struct):
    """A request for up to `limit` ready messages: highest priority first, then oldest."""

    pipe: str
    limit: int
    rate: float | None = None
    """Messages a second, shared by all leases. A message with a `cost` counts as that many."""
    calls: int | None = None
    """Stores: the most calls that all leases together may hold messages for."""
    call_size: int = 1
    """The messages of one call. A lease with any part of a call's worth takes a whole call."""
    limit_per_key: int | None = None
    """In a fair pipe: the most messages of one key that may be in flight."""
    rate_per_key: float | None = None
    """In a fair pipe: as `rate`, for each key."""


class Tally(Struct):
    """Running totals of the hops that read one pipe."""

    processed: int = 0
    dropped: int = 0
    failed: int = 0


class Entry(Struct):
    """An addition to a journal, which then loses its oldest entries past either bound."""

    journal: str
    data: bytes
    keep_seconds: float
    keep_bytes: int


class Write(Struct, omit_defaults=True):
    """A change to a named value. One that is missing or expired starts as `Value()`."""

    name: str
    data: bytes | None = None
    """Replaces its data, unless this is None."""
    add: int = 0
    """Added to its count."""
    delete: bool = False
    keep: float | None = None
    """Seconds from now until it expires. With None it never does, whatever it was given before."""
    expect: int | None = None
    """The version that it had before this commit, or the whole commit is refused."""


class Value(Struct):
    data: bytes = b""
    count: int = 0
    version: int = 0
    """The number of writes since it was last missing."""


class Depth(Struct):
    """How many messages a pipe has in each state. Parked parts are in none."""

    ready: int = 0
    """Claimable now, including those whose delay has passed."""
    held: int = 0
    """Behind another message of their key, in an ordered pipe."""
    delayed: int = 0
    in_flight: int = 0
    dead: int = 0

    @property
    def load(self) -> int:
        """What counts against a capacity."""
        return self.ready + self.held + self.delayed + self.in_flight

    @property
    def work(self) -> int:
        """What will move with no one's help. A held message waits for one of these, or the dead."""
        return self.ready + self.delayed + self.in_flight


class Round(Struct, kw_only=True):
    """One commit. Its steps happen in the order of these fields."""

    lease: Lease
    number: int
    """Counts from 1, which opens the lease. Every round renews it."""
    jobs: dict[str, str] = {}
    """Stores: the jobs that must not have ended, each with its new progress or an empty text."""
    recover: bool = False
    """Put back the messages of expired leases. A receiver does so only for receivers."""
    outputs: list[Outgoing | Bundle] = []
    """Only a store takes bundles."""
    settled: dict[str, Settlement] = {}
    claims: list[Claim] = []
    watch: dict[str, int] = {}
    """Pipes whose depth to report. Counting a state may stop at the number given."""
    note: bytes | None = None
    """Stores: what the runner says of itself, if it has changed."""
    tallies: dict[str, Tally] = {}
    """Stores: added to each pipe's totals."""
    entries: list[Entry] = []
    """Stores: appended to their journals."""
    writes: list[Write] = []
    """Stores: applied in order, as by `write`. Their versions are checked after `jobs`."""
    last: bool = False
    """Close the lease, and put back unchanged whatever it still holds."""

    @property
    def needs_sync(self) -> bool:
        """Otherwise it only claims and reports: if a power cut undoes it, no message is lost."""
        return bool(self.outputs or self.settled or self.writes or self.last)


class Reply(Struct, kw_only=True):
    now: float
    """The broker's clock."""
    claimed: dict[str, Claimed] = {}
    """Has no entry for a pipe that gave nothing."""
    depths: dict[str, Depth] = {}
    ready_in: dict[str, float] = {}
    """For a claim that came up short: seconds until a delay ends or the rate allows more."""


class Space(Struct):
    """How much more a broker can hold."""

    free_bytes: float = math.inf
    """Infinite if it has no limit, or does not tell."""
    shortage: str | None = None
    """If little or none is left: the cause and the remedy."""


class ForwardedHop(Struct):
    """The outputs of one hop whose input is on another broker."""

    source: str
    input_id: str
    """With `source`, it names the hop's receipt."""
    outputs: list[Outgoing]


class DeadLetter(Struct):
    envelope: Envelope
    attempts: int
    error: str
    traceback: str
    died_at: float


class Group(Struct):
    """A split whose join has not been called yet."""

    id: str
    trace: str
    opened_at: float
    arrived: int
    pending: int


class OpenGroups(Struct):
    count: int = 0
    oldest: list[Group] = field(default_factory=list)
