"""SQLite as a store: one file, shared by the processes of one machine."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from duto.brokers import DEFAULT_URL, SQLITE_PREFIX
from duto.brokers.interface import FORMAT
from duto.brokers.stores.paging import Cursor, PagedStore, State
from duto.brokers.stores.sqlite.database import Database
from duto.brokers.stores.sqlite.queue import EVERYTHING, PAGE, within_size
from duto.brokers.stores.sqlite.schema import DEAD, DELAYED, HELD, IN_FLIGHT, READY, migrate
from duto.brokers.stores.sqlite.transaction import Transaction
from duto.errors import UsageError
from duto.model.envelope import MIB, Envelope, Outgoing
from duto.model.jobs import JobRecord, is_among
from duto.model.records import (
    Depth,
    ForwardedHop,
    OpenGroups,
    Reply,
    Round,
    Space,
    Tally,
    Value,
    Write,
)
from duto.system.clock import wall

PROCESS_CHECK_SECONDS = 0.2
LEAST_FREE_BYTES = 32 * MIB
"""What the write-ahead log grows to between checkpoints."""
NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "afs", "9p", "ceph", "fuse.sshfs", "fuse.glusterfs")
_STATES = {"ready": READY, "delayed": DELAYED, "held": HELD, "dead": DEAD}
_STATES |= {"in_flight": IN_FLIGHT, "not_due": DELAYED}


class SqliteStore(PagedStore):
    title = "SQLite"

    def __init__(self, url: str, *, create: bool, clock: Callable[[], float] = wall) -> None:
        path = Path(url.removeprefix(SQLITE_PREFIX))
        if not url.startswith(SQLITE_PREFIX) or path.name in ("", ":memory:") or "?" in path.name:
            raise UsageError(
                f"{url!r} does not name a SQLite file. Write {DEFAULT_URL} for a relative path or "
                "sqlite:////data/duto.db for an absolute one, with no options."
            )
        self._database = Database(path, create=create)
        self._clock = clock
        self._processes_checked_at = -math.inf

    @contextmanager
    def _transaction(self, *, write: bool, sync: bool = True) -> Iterator[Transaction]:
        with self._database.transaction(write=write, sync=sync) as (db, format):
            tx = Transaction(db, self._clock(), format)
            yield tx
            tx.lanes.line_up()

    def format(self) -> int:
        with self._transaction(write=False) as tx:
            return tx.format

    def upgrade(self, progress: Callable[[int, int], None]) -> bool:
        with self._transaction(write=True) as tx:
            if tx.format < FORMAT:
                if tx.leases.live_runners():
                    return False
                migrate(tx.db, tx.format, progress)
        return True

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        with self._transaction(write=True) as tx:
            return tx.send(messages, capacity) if messages else []

    def forward(self, hops: Sequence[ForwardedHop]) -> None:
        with self._transaction(write=True) as tx:
            tx.forward(hops)

    def exchange(self, round: Round) -> Reply:
        with self._transaction(write=True, sync=round.needs_sync) as tx:
            changes_before = tx.db.total_changes()
            lease = tx.leases.enter(round)
            if lease.round == round.number:
                reply = tx.leases.repeat(lease.number, round)
            else:
                tx.jobs.require_running(round.jobs)
                tx.values.check(round.writes)
                self._recover(tx, round)
                reply = tx.apply(round, lease.number)
            if round.last:
                tx.leases.close(lease.number, strike=False)
            # An idle round writes nothing, so it costs no fsync and wakes no other runner.
            elif (
                tx.db.total_changes() != changes_before
                or round.note is not None
                or lease.expires_at - tx.now < round.lease.seconds * 0.8
            ):
                tx.leases.renew(lease.number, round, reply)
            reply.depths = {pipe: tx.queues.depth(pipe, most) for pipe, most in round.watch.items()}
        return reply

    def _recover(self, tx: Transaction, round: Round) -> None:
        check = round.number == 1 or tx.now - self._processes_checked_at > PROCESS_CHECK_SECONDS
        if check:
            self._processes_checked_at = tx.now
        if check or round.recover:
            tx.leases.recover(round.lease, expired=round.recover, dead=check)

    def changed(self) -> bool:
        return self._database.changed()

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        with self._transaction(write=False) as tx:
            return {pipe: tx.queues.depth(pipe) for pipe in pipes}

    def _page(self, pipe: str, state: State, after: Cursor) -> tuple[list[Any], Cursor]:
        with self._transaction(write=False) as tx:
            due = {"delayed": True, "not_due": False}.get(state)
            page = tx.queues.page(pipe, _STATES[state], after, due=due)
            read = [tx.queues.dead_letter(pipe, s) if state == "dead" else s.envelope for s in page]
        return read, page[-1] if page else None

    def _sweep_page(
        self, pipe: str, state: State, ids: set[str] | None, after: Cursor, *, revive: bool
    ) -> tuple[int, Cursor]:
        with self._transaction(write=True) as tx:
            page = tx.queues.page(pipe, _STATES[state], after)
            found = [stored for stored in page if is_among(stored.envelope, ids, shared=revive)]
            if found and revive:
                tx.queues.revive(pipe, found)
            elif found:
                tx.remove(pipe, _STATES[state], found)
        return len(found), page[-1] if page else None

    def _correct_page(self, pipe: str, corrected: Envelope, after: Cursor) -> tuple[int, Cursor]:
        with self._transaction(write=True) as tx:
            page = tx.queues.page(pipe, DEAD, after)
            found = [s._replace(envelope=corrected) for s in page if s.envelope.id == corrected.id]
            for stored in found:
                tx.queues.rewrite(stored.seq, corrected)
                tx.queues.revive(pipe, [stored])
        return len(found), page[-1] if page else None

    def _discard_groups(self, pipe: str) -> bool:
        with self._transaction(write=True) as tx:
            return tx.groups.discard_some(pipe)

    def set_ordered(self, pipe: str, ordered: bool) -> None:
        with self._transaction(write=True) as tx:
            tx.queues.set_ordered(pipe, ordered)

    def set_fair(self, pipe: str, fair: bool) -> None:
        with self._transaction(write=True) as tx:
            tx.queues.set_fair(pipe, fair)

    def open_groups(self, pipe: str, limit: int) -> OpenGroups:
        with self._transaction(write=False) as tx:
            return tx.groups.summary(pipe, limit)

    def jobs(self, ids: Sequence[str], *, with_replies: bool = False) -> dict[str, JobRecord]:
        with self._transaction(write=False) as tx:
            return tx.jobs.read(ids, with_replies=with_replies)

    def cancel_jobs(self, ids: Sequence[str]) -> int:
        with self._transaction(write=True) as tx:
            return tx.jobs.cancel(ids)

    def forget_jobs(self, ids: Sequence[str]) -> int:
        with self._transaction(write=True) as tx:
            return tx.jobs.forget(ids)

    def tallies(self) -> dict[str, Tally]:
        with self._transaction(write=False) as tx:
            return tx.pipes.tallies()

    def runners(self) -> dict[str, bytes]:
        with self._transaction(write=False) as tx:
            return {id: note for id, note in tx.leases.live_runners().items() if note is not None}

    def values(self, prefixes: Sequence[str]) -> dict[str, Value]:
        with self._transaction(write=False) as tx:
            return tx.values.read(prefixes)

    def write(self, writes: Sequence[Write]) -> None:
        with self._transaction(write=True) as tx:
            tx.values.check(writes)
            tx.values.write(writes)

    def journal(self, name: str) -> Iterator[bytes]:
        before = EVERYTHING
        while True:
            with self._transaction(write=False) as tx:
                rows = within_size(
                    tx.db.execute(
                        "SELECT position, data FROM journals WHERE name = ? AND position < ? "
                        f"ORDER BY position DESC LIMIT {PAGE}",
                        (name, before),
                    )
                )
            if not rows:
                return
            before = rows[-1][0]
            yield from (data for _, data in rows)

    def space(self) -> Space:
        path = self._database.path
        try:
            free = shutil.disk_usage(path).free
        except OSError:
            return Space()  # The next commit explains a missing file.
        if free >= LEAST_FREE_BYTES:
            return Space()
        return Space(
            shortage=f"The disk of {path} has {free / MIB:.1f} MiB free. On a full disk every "
            "filter waits, since even removing a message needs space. Free some."
        )

    def warnings(self) -> list[str]:
        import psutil  # Slow to import, and a sender never needs it.

        path = self._database.path.resolve()
        mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
        mount = max(mounts, key=lambda mount: len(mount.mountpoint), default=None)
        if path.drive.startswith("\\\\") and not path.drive.endswith(":"):
            kind = "a Windows share"  # Resolving gives a mapped drive's path in this form too.
        elif mount is not None and mount.fstype.startswith(NETWORK_FILE_SYSTEMS):
            kind = mount.fstype
        else:
            return []
        return [
            f"{path} is on a network file system ({kind}), where SQLite can corrupt it. "
            "Use a local disk, or PostgreSQL or Redis to share pipes between machines."
        ]

    def close(self) -> None:
        self._database.close()
