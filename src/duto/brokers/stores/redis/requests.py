"""What the script is asked. Lua sees each struct or dict as a table, with no field for a `None`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import asdict

from duto.brokers.stores.redis.client import Argument
from duto.model.bundle import Bundle
from duto.model.envelope import DEFAULT_PRIORITY, Outgoing, pack
from duto.model.jobs import NO_PIPE, is_job, jobs_waiting_for
from duto.model.records import MAX_GROWTH, Delivery, Round, Settlement, Write, stored_bytes

Request = dict[str, Any]
LARGE_BYTES = 8 * 1024


class Addition(Struct, omit_defaults=True, gc=False):
    """A new record, and what the script must know of it, since it never opens an envelope."""

    pipe: str
    packed: Raw | Argument
    priority: int = DEFAULT_PRIORITY
    delay: float = 0.0
    key: str | None = None
    """For a bundle, its keys as JSON."""
    dedupe: str | None = None
    id: str | None = None
    groups: list[str] | None = None
    """The groups that count it."""
    part_of: str | None = None
    """The group whose join it has reached."""
    opens_group: bool = False
    trace: str | None = None
    keep: float | None = None
    cost: float | None = None
    debounce: float = 0.0
    count: int = 1
    sizes: Raw | None = None

    def set_groups(self, groups: list[tuple[str, str]]) -> None:
        self.groups = [group for _, group in groups]
        self.part_of = next((group for join, group in groups if join == self.pipe), None)


class Run(Struct, omit_defaults=True, order=True, gc=False):
    """Messages that are or were in bundles, by their sequence numbers."""

    priority: int
    first: int
    beyond: int
    groups: list[str] | None = None
    """Those to discard, if the run is purged."""


class Receipts(Struct, omit_defaults=True):
    """A single message goes by its ticket. A bundle loses its own when it is cut."""

    tickets: list[str] = []
    runs: list[Run] = []

    @classmethod
    def of(cls, singles: Iterable[Delivery], bundles: Iterable[Bundle] = ()) -> "Receipts":
        tickets, runs = [], [Run(b.priority, b.first, b.first + len(b)) for b in bundles]
        for delivery in singles:
            if isinstance(receipt := delivery.receipt, str):
                tickets.append(receipt)
            else:
                runs.append(Run(delivery.envelope.priority, receipt, receipt + 1))
        return cls(tickets, merged(runs))


def merged(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in sorted(runs):
        last = joined[-1] if joined else None
        if last and (last.priority, last.beyond, last.groups) == (
            run.priority,
            run.first,
            run.groups,
        ):
            last.beyond = run.beyond
        else:
            joined.append(run)
    return joined


def binary(data: bytes) -> Raw:
    """Bytes as a MessagePack string, since Lua's decoder has no binary type."""
    return Raw(b"\xdb" + len(data).to_bytes(4) + data)


def additions(outputs: Iterable[Outgoing | Bundle]) -> list[Addition]:
    return [_of_bundle(o) if isinstance(o, Bundle) else _of_message(o) for o in outputs]


def _of_bundle(bundle: Bundle) -> Addition:
    new = Addition(bundle.pipe, _carried(bundle.packed), bundle.priority)
    new.count, new.sizes = len(bundle), binary(bundle.sizes)
    if bundle.keys:
        new.key = json.encode(bundle.keys).decode()
    if bundle.groups:
        new.set_groups(bundle.groups)
    return new


def _of_message(message: Outgoing) -> Addition:
    envelope, packed = message.envelope, _carried(pack(message.envelope))
    new = Addition(message.pipe, packed, envelope.priority, message.delay, envelope.key)
    new.keep, new.cost, new.debounce = message.keep, envelope.cost, message.debounce or 0.0
    if envelope.dedupe is not None:
        new.dedupe, new.id = envelope.dedupe, envelope.id
    if envelope.original is not None:
        new.opens_group, new.id, new.trace = True, envelope.id, envelope.trace
    if envelope.groups:
        new.set_groups([(member.join, member.group) for member in envelope.groups])
    return new


def _carried(packed: bytes) -> Raw | Argument:
    return binary(packed) if len(packed) < LARGE_BYTES else Argument(packed)


def writes(changes: Sequence[Write]) -> list[Request]:
    return [asdict(w) | {"data": None if w.data is None else binary(w.data)} for w in changes]


def exchange(round: Round, most_journal_bytes: float) -> Request:
    pipes = {*round.settled, *round.watch, *round.tallies, *(claim.pipe for claim in round.claims)}
    left = {pipe: _memberships(settlement) for pipe, settlement in round.settled.items()}
    joins = {join for each in left.values() for join, id in each if not is_job(id)}
    return asdict(round) | {
        # All that the round may touch, to be checked first.
        "pipes": pipes | joins - {NO_PIPE},
        "outputs": additions(round.outputs),
        "settled": [_settled(pipe, each, left[pipe]) for pipe, each in round.settled.items()],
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
    settled = round.settled.values()
    removed = sum(stored_bytes(each.done) + stored_bytes(each.done_bundles) for each in settled)
    return stored_bytes(round.outputs) > MAX_GROWTH * removed


def _memberships(settlement: Settlement) -> Counter[tuple[str, str]]:
    """How many of those done were in each group, by its join's pipe and its id."""
    counts = Counter(
        (m.join, m.group) for d in settlement.done if d.envelope.groups for m in d.envelope.groups
    )
    for bundle in settlement.done_bundles:
        counts.update(dict.fromkeys(bundle.groups or (), len(bundle)))
    return counts


def _settled(pipe: str, settlement: Settlement, left: Counter[tuple[str, str]]) -> Request:
    done = Receipts.of(settlement.done, settlement.done_bundles)
    returned = Receipts.of((), settlement.returned_bundles)
    put_back: list[Request] = [
        {
            "receipts": Receipts.of([back.delivery]),
            "delay": back.delay,
            "marks": {m: getattr(back.delivery, m) for m in ("attempts", "strikes", "alone")},
        }
        for back in settlement.put_back
    ]
    dead: list[Request] = [
        {
            "receipts": Receipts.of([death.delivery]),
            "attempts": death.delivery.attempts,
            "error": death.error,
            "traceback": death.traceback,
            "jobs": jobs_waiting_for(death.delivery.envelope) or None,
        }
        for death in settlement.dead
    ]
    receipts = [done, returned, *(each["receipts"] for each in put_back + dead)]
    return {
        "pipe": pipe,
        # All together, so that a bundle is cut once however its messages part.
        "runs": [run for each in receipts for run in each.runs],
        "done": done,
        "left": {group: count for (_, group), count in left.items()},
        "returned": returned,
        "put_back": put_back,
        "dead": dead,
    }
