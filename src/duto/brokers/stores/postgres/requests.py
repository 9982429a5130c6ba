"""What goes to the server's routines: JSON, which refers to spans of one string of bytes."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

from msgspec import Struct

from duto.brokers.stores.ranges import runs
from duto.errors import BrokerError
from duto.model.envelope import MIB, Envelope, Outgoing, pack
from duto.model.records import ForwardedHop, Round, Settlement

MAX_COMMIT_BYTES = 900 * MIB
"""The server drops a connection that sends it 1 GiB at once."""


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
        self.fields: dict[str, Any] = {}
        self._chunks: list[bytes] = []
        self._size = 0
        self._additions: list[_Addition] = []
        self._targets: set[str] = set()
        self._exclusive: set[str] = set()
        self._groups: set[str] = set()
        self._has_dedupe = False

    def attach(self, data: bytes) -> tuple[int, int]:
        """The start, counted from 1, and the size of this data among the bodies."""
        start = self._size + 1
        self._chunks.append(data)
        self._size += len(data)
        return start, len(data)

    def bodies(self) -> bytes:
        if self._size > MAX_COMMIT_BYTES:
            raise BrokerError(
                f"One commit of {self._size // MIB} MiB is over PostgreSQL's limit of "
                f"{MAX_COMMIT_BYTES // MIB} MiB. Send or yield less at once."
            )
        return b"".join(self._chunks)

    def document(self) -> dict[str, Any]:
        return {
            "additions": self._additions,
            "targets": self._targets,
            "exclusive": self._exclusive,
            "groups": self._groups,
            "has_dedupe": self._has_dedupe,
            **self.fields,
        }

    def add(self, messages: Iterable[Outgoing], parcel: int | None = None) -> None:
        for message in messages:
            pipe, envelope = message.pipe, message.envelope
            start, size = self.attach(pack(envelope))
            addition = _Addition(
                start,
                size,
                pipe,
                envelope.id,
                -envelope.priority,
                message.delay or None,
                envelope.key,
                envelope.dedupe,
                parcel,
            )
            self._additions.append(addition)
            self._targets.add(pipe)
            if envelope.dedupe is not None:
                self._has_dedupe = True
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
            "put_back": {
                back.delivery.receipt: {
                    "attempts": back.delivery.attempts,
                    "strikes": back.delivery.strikes,
                    "alone": back.delivery.alone,
                    "delay": back.delay,
                }
                for back in settlement.put_back
            },
            "dead": {
                death.delivery.receipt: {
                    "attempts": death.delivery.attempts,
                    "error": death.error,
                    "traceback": death.traceback,
                }
                for death in settlement.dead
            },
        }

    @classmethod
    def to_send(cls, messages: Sequence[Outgoing], capacity: int | None) -> "Request":
        request = cls()
        request.add(messages)
        ids = pack([message.envelope.id for message in messages])
        request.fields = {"capacity": capacity, "token": blake2b(ids, digest_size=16).hexdigest()}
        return request

    @classmethod
    def to_forward(cls, parcels: Sequence[ForwardedHop]) -> "Request":
        request = cls()
        receipts: dict[tuple[str, str], dict[str, object]] = {}
        for number, parcel in enumerate(parcels):
            scope, key = f"from {parcel.source}", parcel.input_id
            if (scope, key) not in receipts:
                receipts[scope, key] = {"number": number, "scope": scope, "key": key}
                request._exclusive.add(scope)
                request.add(parcel.outputs, number)
        request.fields = {"parcels": list(receipts.values())}
        return request

    @classmethod
    def to_exchange(cls, round: Round) -> "Request":
        request = cls()
        request.add(round.outputs)
        request._exclusive.update(claim.pipe for claim in round.claims if claim.rate is not None)
        claimed = [claim.pipe for claim in round.claims]
        request.fields = {
            "lease": round.lease,
            "number": round.number,
            "recover": round.recover,
            "pipes": request._targets.union(claimed, round.settled, round.tallies),
            "settled": {
                pipe: request._settle(settlement)
                for pipe, settlement in round.settled.items()
                if settlement.done or settlement.put_back or settlement.dead
            },
            "claims": round.claims,
            "watch": round.watch,
            "note": None if round.note is None else request.attach(round.note),
            "tallies": round.tallies,
            "entries": [
                {
                    "journal": entry.journal,
                    "data": request.attach(entry.data),
                    "keep_seconds": entry.keep_seconds,
                    "keep_bytes": entry.keep_bytes,
                }
                for entry in round.entries
            ],
            "last": round.last,
        }
        return request
