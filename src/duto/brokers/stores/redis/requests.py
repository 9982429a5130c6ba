"""What the script is asked. Lua sees each struct or dict as a table, with no field for a `None`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import asdict

from duto.brokers.stores.redis.bundles import (
    BUNDLE_BYTES,
    BUNDLE_MESSAGES,
    ONE_MESSAGE,
    Receipts,
    bundle,
)
from duto.brokers.stores.redis.client import Argument
from duto.model.envelope import DEFAULT_PRIORITY, Membership, Outgoing, pack
from duto.model.records import MAX_GROWTH, Delivery, Round, Settlement, Write, stored_bytes

Request = dict[str, Any]
LARGE_BYTES = 256 * 1024


class Addition(Struct, omit_defaults=True, gc=False):
    """A new record, and what the script must know of it, since it never opens an envelope."""

    pipe: str
    record: Raw | Argument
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
    count: int = 1
    """More for a bundle, whose messages are plain: they have none of the above."""


def binary(data: bytes) -> Raw:
    """Bytes as a MessagePack string, since Lua's decoder has no binary type."""
    return Raw(b"\xdb" + len(data).to_bytes(4) + data)


def additions(messages: Iterable[Outgoing]) -> list[Addition]:
    made: list[Addition] = []
    plain: dict[str, list[bytes]] = {}
    plain_bytes: dict[str, int] = {}

    def close_bundle(pipe: str) -> None:
        packed = plain.pop(pipe)
        made.append(Addition(pipe, binary(bundle(packed)), count=len(packed)))

    for message in messages:
        pipe, envelope = message.pipe, message.envelope
        packed = pack(envelope)
        if (
            len(packed) < BUNDLE_BYTES
            and envelope.priority == DEFAULT_PRIORITY
            and envelope.key is None
            and envelope.dedupe is None
            and envelope.original is None
            and not (envelope.groups or message.delay)
        ):
            if pipe not in plain:
                plain[pipe], plain_bytes[pipe] = [], 0
            plain[pipe].append(packed)
            plain_bytes[pipe] += len(packed)
            if plain_bytes[pipe] >= BUNDLE_BYTES or len(plain[pipe]) == BUNDLE_MESSAGES:
                close_bundle(pipe)
        else:
            if pipe in plain:
                close_bundle(pipe)
            made.append(_addition(message, packed))
    for pipe in list(plain):
        close_bundle(pipe)
    return made


def _addition(message: Outgoing, packed: bytes) -> Addition:
    pipe, envelope, data = message.pipe, message.envelope, ONE_MESSAGE + packed
    record = binary(data) if len(data) < LARGE_BYTES else Argument(data)
    new = Addition(pipe, record, envelope.priority, message.delay, envelope.key, envelope.dedupe)
    if envelope.dedupe is not None:
        new.id = envelope.id
    if envelope.original is not None:
        new.opens_group, new.id, new.trace = True, envelope.id, envelope.trace
    if envelope.groups:
        new.groups = [member.group for member in envelope.groups]
        new.part_of = next((m.group for m in envelope.groups if m.join == pipe), None)
    return new


def writes(changes: Sequence[Write]) -> list[Request]:
    return [asdict(w) | {"data": None if w.data is None else binary(w.data)} for w in changes]


def exchange(round: Round, most_journal_bytes: float) -> Request:
    pipes = {*round.settled, *round.watch, *round.tallies, *(claim.pipe for claim in round.claims)}
    return asdict(round) | {
        # All that the round may touch, to be checked first.
        "pipes": pipes.union(member.join for member in _memberships(_done(round))),
        "outputs": additions(round.outputs),
        "settled": [_settled(pipe, settlement) for pipe, settlement in round.settled.items()],
        "watch": list(round.watch),
        "note": None if round.note is None else binary(round.note),
        "entries": [
            asdict(e)
            | {"data": binary(e.data), "keep_bytes": min(e.keep_bytes, most_journal_bytes)}
            for e in round.entries
        ],
        "writes": writes(round.writes),
    }


def grows(round: Round) -> bool:
    """Whether a round adds so much more than it removes that a full server should refuse it."""
    inputs = [e for delivery in _done(round) for e in (delivery.envelope, *(delivery.parts or ()))]
    added = stored_bytes([output.envelope for output in round.outputs])
    return added > MAX_GROWTH * stored_bytes(inputs)


def _done(round: Round) -> list[Delivery]:
    return [delivery for settlement in round.settled.values() for delivery in settlement.done]


def _memberships(deliveries: list[Delivery]) -> list[Membership]:
    return [member for d in deliveries if d.envelope.groups for member in d.envelope.groups]


def _settled(pipe: str, settlement: Settlement) -> Request:
    return {
        "pipe": pipe,
        "done": Receipts.of([delivery.receipt for delivery in settlement.done]),
        # How many of those done were members of each group.
        "left": Counter(member.group for member in _memberships(settlement.done)),
        "put_back": [
            {
                "receipts": Receipts.of([back.delivery.receipt]),
                "delay": back.delay,
                "marks": {m: getattr(back.delivery, m) for m in ("attempts", "strikes", "alone")},
            }
            for back in settlement.put_back
        ],
        "dead": [
            {
                "receipts": Receipts.of([death.delivery.receipt]),
                "attempts": death.delivery.attempts,
                "error": death.error,
                "traceback": death.traceback,
            }
            for death in settlement.dead
        ],
    }
