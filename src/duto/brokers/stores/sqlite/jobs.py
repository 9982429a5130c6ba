"""Jobs, inside one transaction. A statement takes many, since each gives up the GIL."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import apsw
import msgspec

from duto.brokers.interface import EXPIRED_JOBS_A_CALL, too_old_to
from duto.brokers.stores.sqlite.bundles import unpack_bundle
from duto.errors import Conflict
from duto.model.envelope import unpack
from duto.model.jobs import JobRecord, jobs_waiting_for
from duto.model.records import Death

_RUNNING = "expires_at = 9e999"
_GIVEN = "(SELECT value FROM json_each(:ids))"
_decode_records = msgspec.json.Decoder(dict[str, JobRecord]).decode


class Jobs:
    def __init__(self, db: apsw.Connection, now: float, format: int) -> None:
        self._db = db
        self._now = now
        self._exist = format > 1
        self._changes: Counter[str] = Counter()
        self._lost: set[str] = set()
        self._replies: list[tuple[str, int, int, int]] = []
        """Each one's job, its count of messages, and its span in `_packed`."""
        self._packed = bytearray()

    def open(self, job: str, keep: float) -> bool:
        """Counts its first message. False if the job is known."""
        if not self._exist:
            raise too_old_to("keep jobs")
        self._db.execute("INSERT OR IGNORE INTO jobs (id, keep) VALUES (?, ?)", (job, keep))
        if self._db.changes():
            return True
        if self.read([job], with_replies=False):
            return False
        self._remove([job])
        return self.open(job, keep)

    def count(self, job: str, change: int) -> None:
        self._changes[job] += change

    def lose(self, job: str) -> None:
        self._changes[job] -= 1
        self._lost.add(job)

    def park(self, job: str, count: int, packed: bytes) -> None:
        self._replies.append((job, count, len(self._packed) + 1, len(packed)))
        self._packed += packed

    def note_deaths(self, pipe: str, deaths: Iterable[Death]) -> None:
        for delivery in (death.delivery for death in deaths):
            if jobs := jobs_waiting_for(delivery.envelope):
                self._db.execute(
                    "INSERT OR IGNORE INTO job_deaths SELECT ?, value, ? FROM json_each(?)",
                    (delivery.receipt, pipe, _json(jobs)),
                )

    def commit(self) -> None:
        """Write the replies and the counts, and end the jobs that count none."""
        if self._replies:
            self._db.execute(
                "INSERT INTO parts SELECT jobs.id, x'', substr(?, value ->> 2, value ->> 3), "
                f"value ->> 1 FROM json_each(?) JOIN jobs ON jobs.id = value ->> 0 AND {_RUNNING}",
                (self._packed, _json(self._replies)),
            )
        if self._lost:
            self._run(
                f"UPDATE jobs SET fault = 'lost' WHERE id IN {_GIVEN} AND {_RUNNING}", self._lost
            )
        if changes := {job: change for job, change in self._changes.items() if change}:
            self._run(
                "UPDATE jobs SET pending = pending + value, "
                "expires_at = iif(pending + value, expires_at, :now + keep) "
                f"FROM json_each(:ids) WHERE jobs.id = key AND {_RUNNING}",
                changes,
            )
        self._changes, self._lost, self._replies, self._packed = Counter(), set(), [], bytearray()

    def require_running(self, jobs: Mapping[str, str]) -> None:
        """And note their progress."""
        if not jobs:
            return
        ended = self._run(
            "SELECT key FROM json_each(:ids) "
            f"WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.id = key AND {_RUNNING})",
            jobs,
        )
        if names := sorted(job for (job,) in ended):
            raise Conflict(names)
        if progress := {job: text for job, text in jobs.items() if text}:
            statement = "UPDATE jobs SET progress = value FROM json_each(:ids) WHERE jobs.id = key"
            self._run(statement, progress)

    def read(self, ids: Sequence[str], *, with_replies: bool) -> dict[str, JobRecord]:
        if not self._exist:
            return {}
        records = self._run(
            f"SELECT json_group_object(id, json_array(pending, json(iif({_RUNNING}, 'false', "
            "'true')), fault, progress, json((SELECT json_array(pipe, error, traceback) "
            f"FROM job_deaths JOIN deaths USING (seq) WHERE job = id AND {_RUNNING} LIMIT 1)))) "
            f"FROM jobs WHERE id IN {_GIVEN} AND expires_at > :now",
            ids,
        )
        found = _decode_records(records.get)
        if with_replies and (done := [id for id, job in found.items() if job.state == "done"]):
            query = f"SELECT group_id, count, envelope FROM parts WHERE group_id IN {_GIVEN}"
            for id, count, packed in self._run(query, done):
                found[id].replies += (
                    unpack_bundle(packed).envelopes() if count > 1 else [unpack(packed)]
                )
        return found

    def cancel(self, ids: Sequence[str]) -> int:
        if not self._exist:
            return 0
        rows = self._run(
            "UPDATE jobs SET fault = 'cancelled', pending = 0, expires_at = :now + keep "
            f"WHERE id IN {_GIVEN} AND {_RUNNING} RETURNING id",
            ids,
        )
        cancelled = [id for (id,) in rows]
        self._run(f"DELETE FROM parts WHERE group_id IN {_GIVEN}", cancelled)
        return len(cancelled)

    def forget(self, ids: Sequence[str]) -> int:
        if not self._exist:
            return 0
        found = self._db.execute(
            "SELECT json_group_array(id) FROM "
            "(SELECT id FROM jobs WHERE expires_at < 9e999 AND expires_at <= ? LIMIT ?)",
            (self._now, EXPIRED_JOBS_A_CALL),
        )
        expired = msgspec.json.decode(found.get)
        self._remove([*ids, *expired])
        return len(expired)

    def _remove(self, ids: Sequence[str]) -> None:
        self._run(
            f"DELETE FROM jobs WHERE id IN {_GIVEN}; DELETE FROM parts WHERE group_id IN {_GIVEN}",
            ids,
        )

    def _run(self, statement: str, ids: object) -> apsw.Cursor:
        return self._db.execute(statement, {"ids": _json(ids), "now": self._now})


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
