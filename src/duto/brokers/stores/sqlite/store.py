"""SQLite as a store: one file, shared by the processes of one machine."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from duto.brokers import DEFAULT_URL, SQLITE_PREFIX
from duto.brokers.interface import Store
from duto.brokers.stores.sqlite.database import Database
from duto.brokers.stores.sqlite.queue import (
    DEAD,
    DELAYED,
    EVERYTHING,
    HELD,
    IN_FLIGHT,
    PAGE,
    READY,
    Stored,
    within_size,
)
from duto.brokers.stores.sqlite.transaction import Transaction
from duto.errors import UsageError
from duto.model.envelope import MIB, Envelope, Outgoing
from duto.model.records import (
    DeadLetter,
    Depth,
    ForwardedHop,
    OpenGroups,
    Reply,
    Round,
    Space,
    Tally,
)
from duto.system.clock import wall

PROCESS_CHECK_SECONDS = 0.2
LEAST_FREE_BYTES = 32 * MIB
"""What the write-ahead log grows to between checkpoints."""
NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "afs", "9p", "ceph", "fuse.sshfs", "fuse.glusterfs")


class SqliteStore(Store):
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
    def _transaction(self, *, write: bool) -> Iterator[Transaction]:
        with self._database.transaction(write=write) as db:
            yield Transaction(db, self._clock())

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        with self._transaction(write=True) as tx:
            if capacity is None:
                return tx.add(messages)
            return tx.add(messages, capacity - tx.queues.depth(messages[0].pipe, capacity).load)

    def forward(self, parcels: Sequence[ForwardedHop]) -> None:
        with self._transaction(write=True) as tx:
            tx.forward(parcels)

    def exchange(self, round: Round) -> Reply:
        with self._transaction(write=True) as tx:
            changes_before = tx.db.total_changes()
            lease = tx.leases.enter(round)
            if lease.round == round.number:
                reply = self._repeat(tx, round, lease.number)
            else:
                reply = self._apply(tx, round, lease.number)
            if round.last:
                tx.leases.close(lease.number, strike=False)
            # An idle round writes nothing, so it costs no fsync and wakes no other runner.
            elif (
                tx.db.total_changes() != changes_before
                or round.note is not None
                or lease.expires_at - tx.now < round.lease.seconds * 0.8
            ):
                tx.leases.renew(lease.number, round, _receipts(reply))
            reply.depths = {pipe: tx.queues.depth(pipe, most) for pipe, most in round.watch.items()}
        return reply

    def _apply(self, tx: Transaction, round: Round, lease: int) -> Reply:
        check = round.number == 1 or tx.now - self._processes_checked_at > PROCESS_CHECK_SECONDS
        if check:
            self._processes_checked_at = tx.now
        if check or round.recover:
            tx.leases.recover(round.lease, expired=round.recover, dead=check)
        return tx.apply(round, lease)

    def _repeat(self, tx: Transaction, round: Round, lease: int) -> Reply:
        """The round had committed although it reported a fault: free what it claimed."""
        claimed = tx.db.execute("SELECT last_claimed FROM leases WHERE number = ?", (lease,)).get
        tx.db.execute(
            f"UPDATE queue SET state = {READY}, place = -priority "
            f"WHERE pipe IN (SELECT id FROM pipes) AND state = {IN_FLIGHT} AND place = ? "
            "AND seq IN (SELECT value FROM json_each(CAST(? AS TEXT)))",
            (lease, claimed),
        )
        return tx.apply(Round(lease=round.lease, number=round.number, claims=round.claims), lease)

    def changed(self) -> bool:
        return self._database.changed()

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        with self._transaction(write=False) as tx:
            return {pipe: tx.queues.depth(pipe) for pipe in pipes}

    def peek(self, pipe: str) -> Iterator[Envelope]:
        for state in (READY, DELAYED, HELD):
            page: list[Stored] = []
            while True:
                with self._transaction(write=False) as tx:
                    page = tx.queues.page(pipe, state, _last(page), due_only=state == DELAYED)
                if not page:
                    break
                yield from (stored.envelope for stored in page)

    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        page: list[Stored] = []
        while True:
            with self._transaction(write=False) as tx:
                page = tx.queues.page(pipe, DEAD, _last(page))
                letters = [_dead_letter(tx, pipe, stored) for stored in page]
            if not letters:
                return
            yield from letters

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        # Held ones go first, as removing a key's oldest message would move them.
        removed = sum(self._remove(pipe, state, ids) for state in (HELD, DELAYED, READY))
        if ids is None:
            with self._transaction(write=True) as tx:
                tx.groups.discard_all(pipe)
        return removed

    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._sweep(pipe, DEAD, ids, lambda tx, found: tx.queues.revive(pipe, found))

    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._remove(pipe, DEAD, ids)

    def _remove(self, pipe: str, state: int, ids: Sequence[str] | None) -> int:
        return self._sweep(pipe, state, ids, lambda tx, found: tx.remove(pipe, state, found))

    def _sweep(
        self,
        pipe: str,
        state: int,
        ids: Sequence[str] | None,
        act: Callable[[Transaction, list[Stored]], None],
    ) -> int:
        """Act on the chosen messages of one state, a page a commit, so that runners carry on."""
        wanted = None if ids is None else set(ids)
        count = 0
        page: list[Stored] = []
        while wanted is None or count < len(wanted):
            with self._transaction(write=True) as tx:
                page = tx.queues.page(pipe, state, _last(page))
                if found := [s for s in page if wanted is None or s.envelope.id in wanted]:
                    act(tx, found)
            if not page:
                break
            count += len(found)
        return count

    def pipes(self) -> list[str]:
        with self._transaction(write=False) as tx:
            return [name for (name,) in tx.db.execute("SELECT name FROM pipes")]

    def set_ordered(self, pipe: str, ordered: bool) -> None:
        with self._transaction(write=True) as tx:
            tx.queues.set_ordered(pipe, ordered)

    def open_groups(self, pipe: str, limit: int) -> OpenGroups:
        with self._transaction(write=False) as tx:
            return tx.groups.summary(pipe, limit)

    def tallies(self) -> dict[str, Tally]:
        with self._transaction(write=False) as tx:
            rows = tx.db.execute("SELECT name, processed, dropped, failed FROM pipes")
            return {name: Tally(*totals) for name, *totals in rows}

    def runners(self) -> dict[str, bytes]:
        with self._transaction(write=False) as tx:
            return tx.leases.notes()

    def records(self) -> dict[str, bytes]:
        with self._transaction(write=False) as tx:
            return dict(tx.db.execute("SELECT name, value FROM records"))

    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        with self._transaction(write=True) as tx:
            for name, value in records.items():
                if value is None:
                    tx.db.execute("DELETE FROM records WHERE name = ?", (name,))
                else:
                    tx.db.execute("INSERT OR REPLACE INTO records VALUES (?, ?)", (name, value))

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


def _last(page: list[Stored]) -> Stored | None:
    return page[-1] if page else None


def _receipts(reply: Reply) -> bytes:
    return msgspec.json.encode([d.receipt for claimed in reply.claimed.values() for d in claimed])


def _dead_letter(tx: Transaction, pipe: str, stored: Stored) -> DeadLetter:
    details = tx.db.execute(
        "SELECT attempts, error, traceback, died_at FROM queue JOIN deaths USING (seq) "
        f"WHERE pipe = ? AND state = {DEAD} AND place = 0 AND seq = ?",
        (tx.queues.pipe(pipe).id, stored.seq),
    ).get
    return DeadLetter(stored.envelope, *details)
