"""Leases: opening, fencing, renewing and recovering, inside one transaction."""

import os
import socket
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import apsw
import msgspec

from duto.brokers.stores.ranges import Range, ranges_in_order
from duto.brokers.stores.sqlite.queue import Queues
from duto.errors import LeaseLost
from duto.model.records import Lease, Reply, Round


class LeaseRow(NamedTuple):
    number: int
    expires_at: float
    round: int


class Leases:
    def __init__(self, db: apsw.Connection, now: float, queues: Queues) -> None:
        self._db = db
        self._now = now
        self._queues = queues

    def enter(self, round: Round) -> LeaseRow:
        lease = round.lease
        found = self._db.execute(
            "SELECT number, expires_at, round FROM leases WHERE id = ?", (lease.id,)
        ).get
        if found is not None:
            return LeaseRow(*found)
        if round.number > 1:
            raise LeaseLost("The lease ran out, and its messages were handed on.")
        self._db.execute(
            "INSERT INTO leases (id, is_runner, machine, pid, expires_at) VALUES (?, ?, ?, ?, 0)",
            (lease.id, lease.is_runner, _machine(), os.getpid()),
        )
        return LeaseRow(self._db.last_insert_rowid(), 0, 0)

    def renew(self, number: int, round: Round, reply: Reply) -> None:
        claimed = msgspec.json.encode(ranges_in_order(chain(*reply.claimed.values())))
        self._db.execute(
            "UPDATE leases SET expires_at = ?, round = ?, last_claimed = ?, "
            "note = coalesce(?, note) WHERE number = ?",
            (self._now + round.lease.seconds, round.number, claimed, round.note, number),
        )

    def repeat(self, number: int, round: Round) -> Reply:
        """The round had committed although it reported a fault."""
        kept = self._db.execute("SELECT last_claimed FROM leases WHERE number = ?", (number,)).get
        ranges = msgspec.json.decode(kept, type=list[Range])
        receipts = [seq for first, last in ranges for seq in range(first, last + 1)]
        reply = Reply(now=self._now)
        for claim in round.claims:
            held = {d.receipt: d for d in self._queues.in_flight(claim.pipe, number)}
            if again := [held[receipt] for receipt in receipts if receipt in held]:
                reply.claimed[claim.pipe] = [*again]
        return reply

    def close(self, number: int, *, strike: bool) -> None:
        self._queues.release_lease(number, strike=strike)
        self._db.execute("DELETE FROM leases WHERE number = ?", (number,))

    def recover(self, own: Lease, *, expired: bool, dead: bool) -> None:
        """Close the leases that have expired, or whose process on this machine is dead."""
        others = self._db.execute(
            "SELECT number, is_runner, machine, pid, expires_at FROM leases "
            "WHERE id != ? AND is_runner <= ?",
            (own.id, own.is_runner),
        )
        for number, is_runner, machine, pid, expires_at in list(others):
            if (expired and expires_at < self._now) or (dead and _is_dead(machine, pid)):
                self.close(number, strike=is_runner)

    def live_runners(self) -> dict[str, bytes | None]:
        """Their notes, by lease id."""
        rows = self._db.execute(
            "SELECT id, note, machine, pid FROM leases WHERE is_runner AND expires_at >= ?",
            (self._now,),
        )
        return {id: note for id, note, machine, pid in rows if not _is_dead(machine, pid)}


@cache
def _machine() -> str:
    """Names the space in which process ids mean something. Containers each have their own."""
    with suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _is_dead(machine: str, pid: int) -> bool:
    if machine != _machine() or pid == os.getpid():
        return False
    import psutil  # Slow to import, and a sender never needs it.

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return not psutil.pid_exists(pid)
