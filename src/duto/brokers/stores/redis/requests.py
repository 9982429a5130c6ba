"""What the script is asked. Lua sees each struct as a table, with no field for a `None`."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from duto.brokers.stores.redis.bundles import BUNDLE_BYTES, BUNDLE_MESSAGES, Receipts, bundle
from duto.model.envelope import DEFAULT_PRIORITY, Membership, Outgoing, pack
from duto.model.records import (
    MAX_GROWTH,
    Claim,
    Delivery,
    Lease,
    Round,
    Settlement,
    Tally,
    stored_bytes,
)


class Details(Struct, omit_defaults=True, gc=False):
    """What the script must know of a record, since it never opens an envelope."""

    size: int
    priority: int = DEFAULT_PRIORITY
    delay: float = 0.0
    key: str | None = None
    dedupe: str | None = None
    id: str | None = None
    groups: list[str] | None = None
    """The groups that count it."""
    part_of: str | None = None
    """The group whose join it has reached."""
    opens_group: bool = False
    trace: str | None = None
    count: int | None = None
    """Set for a bundle, whose messages are plain: they have none of the above."""


class Batch(Struct):
    """New messages for one pipe. Their records go as blobs."""

    pipe: str
    details: list[Details]


class Marks(Struct, gc=False):
    attempts: int
    strikes: int
    alone: bool


class Settled(Struct):
    pipe: str
    done: Receipts
    left: list[tuple[str, int]]
    """How many of those done were members of each group."""
    put_back: list[dict[str, object]]
    dead: list[dict[str, object]]


class Exchange(Struct, kw_only=True):
    """A `Round`. Its blobs are the outputs, the note and the entries, in that order."""

    lease: Lease
    number: int
    confirmed: int
    """The latest round that the server is known to have stored."""
    is_repeat: bool
    pipes: list[str]
    """All that the round may touch, to be checked first."""
    recover: bool
    outputs: list[Batch]
    settled: list[Settled]
    claims: list[Claim]
    watch: list[str]
    note_size: int | None
    tallies: dict[str, Tally]
    entries: list[dict[str, object]]
    last: bool


def batches(messages: Iterable[Outgoing], blobs: list[bytes]) -> list[Batch]:
    """Sort messages by pipe, and add their records to `blobs`."""
    by_pipe: dict[str, list[Outgoing]] = {}
    for message in messages:
        by_pipe.setdefault(message.pipe, []).append(message)
    return [Batch(pipe, _records(additions, blobs)) for pipe, additions in by_pipe.items()]


def exchange(
    round: Round, blobs: list[bytes], *, confirmed: int, is_repeat: bool, journal_bytes: float
) -> Exchange:
    outputs = batches(round.outputs, blobs)
    if round.note is not None:
        blobs.append(round.note)
    blobs += [entry.data for entry in round.entries]
    pipes = {*round.settled, *round.watch, *round.tallies, *(claim.pipe for claim in round.claims)}
    return Exchange(
        lease=round.lease,
        number=round.number,
        confirmed=confirmed,
        is_repeat=is_repeat,
        pipes=[*pipes.union(member.join for member in _memberships(_done(round)))],
        recover=round.recover,
        outputs=outputs,
        settled=[_settled(pipe, settlement) for pipe, settlement in round.settled.items()],
        claims=round.claims,
        watch=list(round.watch),
        note_size=None if round.note is None else len(round.note),
        tallies=round.tallies,
        entries=[
            {
                "journal": entry.journal,
                "size": len(entry.data),
                "keep_seconds": entry.keep_seconds,
                "keep_bytes": min(entry.keep_bytes, journal_bytes),
            }
            for entry in round.entries
        ],
        last=round.last,
    )


def grows(round: Round) -> bool:
    """Whether a round adds so much more than it removes that a full server should refuse it."""
    inputs = [e for delivery in _done(round) for e in (delivery.envelope, *(delivery.parts or ()))]
    added = stored_bytes([output.envelope for output in round.outputs])
    return added > MAX_GROWTH * stored_bytes(inputs)


def _done(round: Round) -> list[Delivery]:
    return [delivery for settlement in round.settled.values() for delivery in settlement.done]


def _memberships(deliveries: list[Delivery]) -> list[Membership]:
    return [member for d in deliveries if d.envelope.groups for member in d.envelope.groups]


def _records(messages: list[Outgoing], blobs: list[bytes]) -> list[Details]:
    details: list[Details] = []
    plain: list[bytes] = []
    plain_bytes = 0

    def close_bundle() -> None:
        nonlocal plain_bytes
        if plain:
            blobs.append(bundle(plain))
            details.append(Details(len(blobs[-1]), count=len(plain)))
            plain.clear()
            plain_bytes = 0

    for message in messages:
        envelope = message.envelope
        packed = pack(envelope)
        if (
            len(packed) < BUNDLE_BYTES
            and envelope.priority == DEFAULT_PRIORITY
            and envelope.key is None
            and envelope.dedupe is None
            and envelope.original is None
            and not (envelope.groups or message.delay)
        ):
            plain.append(packed)
            plain_bytes += len(packed)
            if plain_bytes >= BUNDLE_BYTES or len(plain) == BUNDLE_MESSAGES:
                close_bundle()
        else:
            close_bundle()
            blobs.append(packed)
            details.append(_details(message, len(packed)))
    close_bundle()
    return details


def _details(message: Outgoing, size: int) -> Details:
    envelope = message.envelope
    details = Details(size, envelope.priority, message.delay, envelope.key, envelope.dedupe)
    if envelope.dedupe is not None:
        details.id = envelope.id
    if envelope.original is not None:
        details.opens_group, details.id, details.trace = True, envelope.id, envelope.trace
    if envelope.groups:
        details.groups = [member.group for member in envelope.groups]
        details.part_of = next((m.group for m in envelope.groups if m.join == message.pipe), None)
    return details


def _settled(pipe: str, settlement: Settlement) -> Settled:
    left = Counter(member.group for member in _memberships(settlement.done))
    return Settled(
        pipe,
        done=Receipts.of([delivery.receipt for delivery in settlement.done]),
        left=list(left.items()),
        put_back=[
            {"receipt": back.delivery.receipt, "delay": back.delay, "marks": _marks(back.delivery)}
            for back in settlement.put_back
        ],
        dead=[
            {
                "receipt": death.delivery.receipt,
                "attempts": death.delivery.attempts,
                "error": death.error,
                "traceback": death.traceback,
            }
            for death in settlement.dead
        ],
    )


def _marks(delivery: Delivery) -> Marks:
    return Marks(delivery.attempts, delivery.strikes, delivery.alone)
