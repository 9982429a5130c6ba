"""Groups that wait for a join, inside one transaction. Those of jobs are passed to `Jobs`."""

from collections import Counter
from typing import Any

import apsw
from msgspec.structs import replace

from duto.brokers.stores.sqlite.bundles import unpack_bundle
from duto.brokers.stores.sqlite.jobs import Jobs
from duto.model.bundle import Bundle
from duto.model.envelope import Envelope, Outgoing, pack, unpack
from duto.model.jobs import is_job
from duto.model.records import Delivery, Group, OpenGroups


class Groups:
    def __init__(self, db: apsw.Connection, now: float, count_column: str, jobs: Jobs) -> None:
        self._jobs = jobs
        self._count = count_column
        self._db = db
        self._now = now
        self._changes: Counter[str] = Counter()

    def absorb(self, message: Outgoing) -> bool:
        """Count a new message in its groups. True if it waits here, and is not to be queued."""
        envelope = message.envelope
        envelope.sent_at = self._now
        if message.keep is not None and envelope.groups:
            return not self._jobs.open(envelope.groups[0].group, message.keep)
        if envelope.original is not None and not self._open(message):
            return True
        for member in envelope.groups or ():
            if member.join == message.pipe and is_job(member.group):
                self._jobs.park(member.group, 1, pack(envelope))
                return True
            if member.join == message.pipe:
                self._db.execute(
                    "INSERT INTO parts (group_id, path, envelope) "
                    "SELECT id, ?, ? FROM groups WHERE id = ?",
                    (member.path, pack(envelope), member.group),
                )
                return self._db.changes() > 0
            self._changes[member.group] += 1
        return envelope.original is not None

    def absorb_bundle(self, bundle: Bundle) -> bool:
        """As `absorb`."""
        for join, group in bundle.groups or ():
            if join == bundle.pipe and is_job(group):
                self._jobs.park(group, len(bundle), pack(bundle))
                return True
            if join == bundle.pipe:
                self._db.execute(
                    "INSERT INTO parts SELECT id, x'', ?, ? FROM groups WHERE id = ?",
                    (pack(replace(bundle, sent_at=self._now)), len(bundle), group),
                )
                return self._db.changes() > 0
            self._changes[group] += len(bundle)
        return False

    def _open(self, caller: Outgoing) -> bool:
        """False if the group is open already."""
        envelope, row = caller.envelope, (caller.pipe, caller.envelope.trace, self._now)
        self._db.execute("INSERT OR IGNORE INTO groups VALUES (?, ?, ?, ?, 0)", (envelope.id, *row))
        if not self._db.changes():
            return False
        waiting = envelope.id, pack(envelope)
        self._db.execute("INSERT INTO parts (group_id, envelope) VALUES (?, ?)", waiting)
        self._changes[envelope.id] += 0
        return True

    def leave(self, envelope: Envelope) -> None:
        """A hop has consumed this message."""
        for member in envelope.groups or ():
            self._changes[member.group] -= 1
        if envelope.original is not None:
            self._drop_parts(envelope.id)

    def leave_bundle(self, bundle: Bundle) -> None:
        for _, group in bundle.groups or ():
            self._changes[group] -= len(bundle)

    def discard(self, envelope: Envelope) -> None:
        """This message has left the pipeline, so its groups can never be whole."""
        if envelope.original is not None:
            self._drop_parts(envelope.id)
        for member in envelope.groups or ():
            if is_job(member.group):
                self._jobs.lose(member.group)
            else:
                self._discard_group(member.group)

    def discard_some(self, pipe: str) -> bool:
        found = list(self._db.execute("SELECT id FROM groups WHERE pipe = ? LIMIT 500", (pipe,)))
        for (group,) in found:
            self._discard_group(group)
        self._jobs.commit()
        return bool(found)

    def complete(self) -> list[Outgoing]:
        """Write the counts, and give the messages that can now call their joins, oldest first."""
        callers = {}
        for group, change in self._changes.items():
            if is_job(group):
                self._jobs.count(group, change)
                continue
            found = self._db.execute(
                "UPDATE groups SET pending = pending + ? WHERE id = ? RETURNING pipe, pending",
                (change, group),
            ).get
            if found is not None and found[1] == 0:
                number, caller = self._close(group)
                callers[number] = Outgoing(found[0], unpack(caller))
        self._changes.clear()
        self._jobs.commit()
        return [callers[number] for number in sorted(callers)]

    def add_parts(self, call: Delivery) -> None:
        rows = self._db.execute(
            f"SELECT {self._count}, envelope FROM parts WHERE group_id = ? ORDER BY path",
            (call.envelope.id,),
        )
        call.parts, call.part_bundles = [], []
        for count, packed in rows:
            if count > 1:
                call.part_bundles.append(unpack_bundle(packed))
            else:
                call.parts.append(unpack(packed))

    def summary(self, pipe: str, limit: int) -> OpenGroups:
        count = self._db.execute("SELECT count(*) FROM groups WHERE pipe = ?", (pipe,)).get
        rows = self._db.execute(
            "SELECT id, trace, opened_at, "
            f"(SELECT coalesce(sum({self._count}), 0) FROM parts "
            "WHERE group_id = groups.id AND path NOT NULL), pending "
            "FROM groups WHERE pipe = ? ORDER BY opened_at LIMIT ?",
            (pipe, limit),
        )
        return OpenGroups(count, [Group(*row) for row in rows])

    def _close(self, group: str) -> Any:
        """The number and bytes of its waiting message, or None if it is not open."""
        return self._db.execute(
            "DELETE FROM groups WHERE id = ?;"
            "DELETE FROM parts WHERE group_id = ? AND path IS NULL RETURNING rowid, envelope",
            (group, group),
        ).get

    def _discard_group(self, group: str) -> None:
        if closed := self._close(group):
            self.discard(unpack(closed[1]))

    def _drop_parts(self, group: str) -> None:
        self._db.execute("DELETE FROM parts WHERE group_id = ?", (group,))
