"""What goes to the server's routines: JSON, which refers to spans of one string of bytes."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict

from duto.brokers.stores.ranges import runs
from duto.errors import BrokerError
from duto.model.envelope import MIB, Envelope, Outgoing, pack
from duto.model.records import Death, Entry, ForwardedHop, PutBack, Round, Settlement, Write

MAX_COMMIT_BYTES = 900 * MIB
"""The server drops a connection that sends it 1 GiB at once."""

Encoded = tuple[str, bytearray]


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


class Request:
    """Gathers a commit's messages, and notes which pipes it must have to itself."""

    def __init__(self) -> None:
        self._bodies = bytearray()
        self._additions: list[_Addition] = []
        self._targets: set[str] = set()
        self._exclusive: set[str] = set()
        self._groups: set[str] = set()
        self._has_dedupe = False

    def to_send(self, messages: Sequence[Outgoing], capacity: int | None) -> Encoded:
        self._add(messages)
        pipe, ids = messages[0].pipe, pack([message.envelope.id for message in messages])
        token = blake2b(ids, digest_size=16).hexdigest()
        self._exclusive.add(f"send {token}")
        if capacity is not None:
            # Not the pipe's own lock: runners need not wait for a sender.
            self._exclusive.add(f"room in {pipe}")
        parcel = {"number": 0, "scope": f"sent to {pipe}", "key": token}
        return self._encode(capacity=capacity, token=token, parcels=[parcel])

    def to_arrive(self, messages: Sequence[Outgoing], store: str) -> Encoded:
        self._add(messages)
        return self._encode(store=store)

    def to_forward(self, hops: Sequence[ForwardedHop]) -> Encoded:
        parcels: dict[tuple[str, str], object] = {}
        for number, hop in enumerate(hops):
            scope, key = f"from {hop.source}", hop.input_id
            if (scope, key) not in parcels:
                parcels[scope, key] = {"number": number, "scope": scope, "key": key}
                self._exclusive.add(scope)
                self._add(hop.outputs, number)
        return self._encode(parcels=list(parcels.values()))

    def to_write(self, writes: Sequence[Write]) -> Encoded:
        return self._encode(writes=self._attach_data(writes))

    def to_write_in_format_1(self, writes: Sequence[Write]) -> Encoded:
        spans = {write.name: None if write.delete else self._attach(write.data) for write in writes}
        return json.encode(spans).decode(), self._bodies

    def to_exchange(self, round: Round) -> Encoded:
        self._add(round.outputs)
        self._exclusive.update(claim.pipe for claim in round.claims if claim.rate is not None)
        claimed = [claim.pipe for claim in round.claims]
        changes = {
            "outputs": None,
            "pipes": self._targets.union(claimed, round.settled, round.tallies),
            "settled": {
                pipe: self._settle(settlement)
                for pipe, settlement in round.settled.items()
                if settlement.done or settlement.put_back or settlement.dead
            },
            "note": self._attach(round.note),
            "entries": self._attach_data(round.entries),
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
            "targets": self._targets,
            "exclusive": self._exclusive,
            "groups": self._groups,
            "has_dedupe": self._has_dedupe,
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

    def _add(self, messages: Iterable[Outgoing], parcel: int | None = None) -> None:
        for message in messages:
            pipe, envelope = message.pipe, message.envelope
            start, packed = len(self._bodies) + 1, pack(envelope)
            self._bodies += packed
            addition = _Addition(start, len(packed), pipe, envelope.id, -envelope.priority)
            addition.delay, addition.key = message.delay or None, envelope.key
            addition.parcel = parcel
            self._additions.append(addition)
            self._targets.add(pipe)
            if envelope.dedupe is not None:
                addition.dedupe, self._has_dedupe = envelope.dedupe, True
                self._exclusive.add(pipe)
            if envelope.groups or envelope.original is not None:
                self._add_to_groups(addition, envelope)

    def _add_to_groups(self, addition: _Addition, envelope: Envelope) -> None:
        self._touch_groups(envelope)
        for member in envelope.groups or ():
            if member.join == addition.pipe:
                addition.part_of, addition.path = member.group, member.path.hex()
                return
        if envelope.groups:
            addition.groups = [member.group for member in envelope.groups]
        if envelope.original is not None:
            addition.opens_trace = envelope.trace
            self._groups.add(envelope.id)
            self._exclusive.add(addition.pipe)

    def _touch_groups(self, envelope: Envelope) -> None:
        for member in envelope.groups or ():
            self._groups.add(member.group)
            self._exclusive.add(member.join)

    def _settle(self, settlement: Settlement) -> dict[str, Any]:
        for delivery in settlement.done:
            if delivery.envelope.groups:
                self._touch_groups(delivery.envelope)
        done = sorted([int(delivery.receipt) for delivery in settlement.done])
        return {
            "done": list(runs(done)) if done else [],
            "put_back": {back.delivery.receipt: _marks(back) for back in settlement.put_back},
            "dead": {death.delivery.receipt: _marks(death) for death in settlement.dead},
        }


def _marks(outcome: PutBack | Death) -> dict[str, Any]:
    fields = asdict(outcome)
    delivery = fields.pop("delivery")
    marks = {"attempts": delivery.attempts, "strikes": delivery.strikes, "alone": delivery.alone}
    return fields | marks
