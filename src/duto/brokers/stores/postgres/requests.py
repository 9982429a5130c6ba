"""What goes to the server's routines: JSON, which refers to spans of one string of bytes."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from operator import attrgetter
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict, astuple

from duto.brokers.stores.ranges import ranges_of
from duto.errors import BrokerError
from duto.model.bundle import Bundle, bundled, count_of, one_by_one
from duto.model.envelope import MIB, Membership, Outgoing, pack
from duto.model.jobs import NO_PIPE, is_job, jobs_waiting_for
from duto.model.records import (
    Death,
    Delivery,
    Entry,
    ForwardedHop,
    PutBack,
    Round,
    Settlement,
    Write,
)

MAX_COMMIT_BYTES = 900 * MIB
"""The server drops a connection that sends it 1 GiB at once."""

Encoded = tuple[str, bytes | bytearray]


class _Addition(Struct, omit_defaults=True, gc=False):
    """The schema's type `addition`."""

    start: int
    size: int
    pipe: str
    id: str
    rank: int
    delay: float | None = None
    key: str | None = None
    dedupe: str | None = None
    parcel: int | None = None
    groups: list[str] | None = None
    opens_trace: str | None = None
    part_of: str | None = None
    path: str | None = None
    sizes: str | None = None
    keys: list[str | None] | None = None
    keep: float | None = None
    cost: float | None = None
    debounce: float | None = None


class Request:
    """Gathers a commit's messages, and notes which pipes it must have to itself."""

    def __init__(self, format: int) -> None:
        self._has_bundles = format > 1
        self._quantity = 0
        self._bodies = bytearray()
        self._additions: list[_Addition] = []
        self._targets: set[str] = set()
        self._exclusive: set[str] = set()
        self._groups: set[str] = set()
        self._has_debounce = False
        self._has_dedupe = self._adds_members = self._opens_jobs = self._has_replies = False

    def to_send(self, messages: Sequence[Outgoing], capacity: int | None) -> Encoded:
        self._add(bundled(messages) if self._has_bundles else messages)
        pipe, ids = messages[0].pipe, pack([message.envelope.id for message in messages])
        token = blake2b(ids, digest_size=16).hexdigest()
        self._exclusive.add(f"send {token}")
        if capacity is not None:
            # Not the pipe's own lock: runners need not wait for a sender.
            self._exclusive.add(f"room in {pipe}")
        parcel = {"number": 0, "scope": f"sent to {pipe}", "key": token}
        return self._encode(capacity=capacity, token=token, parcels=[parcel])

    def to_arrive(self, messages: Sequence[Outgoing], store: str) -> Encoded:
        are_free = all(m.envelope.key is None and m.envelope.dedupe is None for m in messages)
        self._add(bundled(messages) if self._has_bundles and are_free else messages)
        return self._encode(store=store)

    def to_forward(self, hops: Sequence[ForwardedHop]) -> Encoded:
        parcels: dict[tuple[str, str], object] = {}
        outputs: list[Outgoing] = []
        for number, hop in enumerate(hops):
            scope, key = f"from {hop.source}", hop.input_id
            if (scope, key) not in parcels:
                parcels[scope, key] = {"number": number, "scope": scope, "key": key}
                self._exclusive.add(scope)
                if self._has_bundles:
                    outputs += hop.outputs
                else:
                    self._add(hop.outputs, number)
        self._add(bundled(outputs))
        return self._encode(parcels=list(parcels.values()))

    def to_write(self, writes: Sequence[Write]) -> Encoded:
        return self._encode(writes=self._attach_data(writes))

    def to_write_in_format_1(self, writes: Sequence[Write]) -> Encoded:
        spans = {write.name: None if write.delete else self._attach(write.data) for write in writes}
        return json.encode(spans).decode(), self._bodies

    def to_exchange(self, round: Round) -> Encoded:
        self._add(round.outputs if self._has_bundles else list(one_by_one(round.outputs)))
        self._exclusive.update(c.pipe for c in round.claims if (c.rate, c.calls) != (None, None))
        claimed = [claim.pipe for claim in round.claims]
        changes = {
            "outputs": None,
            "needs_sync": round.needs_sync,
            "pipes": self._targets.union(claimed, round.settled, round.tallies),
            "settled": {
                pipe: self._settle(settlement)
                for pipe, settlement in round.settled.items()
                if any(astuple(settlement))
            },
            "note": self._attach(round.note),
            "entries": self._attach_data(sorted(round.entries, key=attrgetter("journal"))),
            "writes": self._attach_data(round.writes),
        }
        return self._encode(**asdict(round) | changes)

    def _encode(self, **fields: object) -> Encoded:
        if (size := len(self._bodies)) > MAX_COMMIT_BYTES:
            raise BrokerError(
                f"One commit of {size // MIB} MiB is over PostgreSQL's limit of "
                f"{MAX_COMMIT_BYTES // MIB} MiB. Send or yield less at once."
            )
        fields |= {
            "additions": self._additions,
            "quantity": self._quantity,
            "targets": self._targets,
            "exclusive": self._exclusive,
            "groups": self._groups,
            "has_dedupe": self._has_dedupe,
            "has_debounce": self._has_debounce,
            "adds_members": self._adds_members,
            "opens_jobs": self._opens_jobs,
            "has_replies": self._has_replies,
        }
        return json.encode(fields).decode(), self._bodies

    def _attach(self, data: bytes | None) -> tuple[int, int] | None:
        """The start, counted from 1, and the size of this data among the bodies."""
        if data is None:
            return None
        self._bodies += data
        return len(self._bodies) - len(data) + 1, len(data)

    def _attach_data(self, records: Iterable[Entry | Write]) -> list[dict[str, Any]]:
        return [asdict(record) | {"data": self._attach(record.data)} for record in records]

    def _add(self, items: Sequence[Outgoing | Bundle], parcel: int | None = None) -> None:
        self._quantity += count_of(items)
        for item in items:
            addition = self._bundle(item) if isinstance(item, Bundle) else self._message(item)
            addition.parcel = parcel
            self._additions.append(addition)
            if addition.part_of and is_job(addition.part_of):
                self._has_replies = True
            else:
                self._targets.add(item.pipe)
                is_member = addition.groups or addition.part_of or addition.opens_trace
                self._adds_members |= bool(is_member) and addition.keep is None

    def _bundle(self, bundle: Bundle) -> _Addition:
        addition = self._addition(bundle.pipe, bundle.packed, "", bundle.priority)
        addition.sizes, addition.keys = f"\\x{bundle.sizes.hex()}", bundle.keys
        if bundle.groups:
            self._add_to_groups(addition, [Membership(*group, b"") for group in bundle.groups])
        return addition

    def _message(self, message: Outgoing) -> _Addition:
        pipe, envelope = message.pipe, message.envelope
        addition = self._addition(pipe, pack(envelope), envelope.id, envelope.priority)
        addition.delay, addition.key = message.delay or None, envelope.key
        addition.cost = envelope.cost
        if message.debounce:
            addition.delay = addition.debounce = message.debounce
            self._has_debounce = True
            self._exclusive.add(pipe)
        if envelope.dedupe is not None:
            addition.dedupe, self._has_dedupe = envelope.dedupe, True
            self._exclusive.add(pipe)
        if message.keep is not None:
            addition.keep, self._opens_jobs = message.keep, True
        if envelope.groups:
            self._add_to_groups(addition, envelope.groups)
        if envelope.original is not None and addition.part_of is None:
            addition.opens_trace = envelope.trace
            self._touch_group(pipe, envelope.id)
        return addition

    def _addition(self, pipe: str, packed: bytes, id: str, priority: int) -> _Addition:
        start = len(self._bodies) + 1
        self._bodies += packed
        return _Addition(start, len(packed), pipe, id, -priority)

    def _add_to_groups(self, addition: _Addition, memberships: list[Membership]) -> None:
        for member in memberships:
            self._touch_group(member.join, member.group)
            if member.join == addition.pipe and addition.part_of is None:
                addition.part_of, addition.path = member.group, member.path.hex()
        if addition.part_of is None:
            addition.groups = [member.group for member in memberships]

    def _touch_group(self, join: str, group: str) -> None:
        if join != NO_PIPE and not is_job(group):
            self._groups.add(group)
            self._exclusive.add(join)

    def _settle(self, settlement: Settlement) -> dict[str, Any]:
        for delivery in settlement.done:
            for member in delivery.envelope.groups or ():
                self._touch_group(member.join, member.group)
        for bundle in settlement.done_bundles:
            for group in bundle.groups or ():
                self._touch_group(*group)
        put_back = {int(each.delivery.receipt): _marks(each) for each in settlement.put_back}
        dead = {int(each.delivery.receipt): _marks(each) for each in settlement.dead}
        if not self._has_bundles:
            return {"done": ranges_of(settlement.done), "put_back": put_back, "dead": dead}
        marks = put_back | dead
        return {
            "done": _edges([*settlement.done, *settlement.done_bundles]),
            "returned": _edges(settlement.returned_bundles),
            "kept": _array([edge for number in sorted(marks) for edge in (number, number + 1)]),
            "marks": marks,
            "fails_jobs": any(jobs_waiting_for(each.delivery.envelope) for each in settlement.dead),
        }


def _edges(claimed: Iterable[Delivery | Bundle]) -> str:
    """Where ranges meet there is none, so that no bundle is cut there."""
    edges: set[int] = set()
    for first, last in ranges_of(claimed):
        edges ^= {first, last + 1}
    return _array(sorted(edges))


def _array(numbers: list[int]) -> str:
    """As the server writes one, which it reads much faster than JSON."""
    return "{" + json.encode(numbers).decode()[1:-1] + "}"


def _marks(outcome: PutBack | Death) -> dict[str, Any]:
    fields = asdict(outcome)
    delivery = fields.pop("delivery")
    marks = {"attempts": delivery.attempts, "strikes": delivery.strikes, "alone": delivery.alone}
    return fields | marks
