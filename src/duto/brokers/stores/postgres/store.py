"""PostgreSQL as a store. Each commit is one call of a routine, so one round trip."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import json
from psycopg.rows import TupleRow

from duto.brokers.interface import too_old_to
from duto.brokers.stores.paging import Cursor, PagedStore, State
from duto.brokers.stores.postgres import address
from duto.brokers.stores.postgres.arrivals import Arrival
from duto.brokers.stores.postgres.replies import Exchanged, Page, Sent
from duto.brokers.stores.postgres.session import Session
from duto.brokers.stores.postgres.vacuum import Vacuum
from duto.errors import BrokerUnavailable, LeaseLost, UsageError
from duto.model.bundle import count_of
from duto.model.envelope import Envelope, Outgoing, pack, unpack_all
from duto.model.jobs import NEWS, JobRecord, is_job, job_of
from duto.model.records import (
    CLAIM_BYTES,
    Depth,
    ForwardedHop,
    Group,
    OpenGroups,
    Reply,
    Round,
    Tally,
    Value,
    Write,
    deliveries,
)

T = TypeVar("T")

_RISKS_WHEN_OFF = {
    "fsync": "a power cut can lose messages and corrupt the database",
    "full_page_writes": "a power cut can corrupt the database on most file systems",
    "autovacuum": "Duto's tables will grow and slow down",
    "track_counts": "autovacuum cannot work, and Duto's tables will grow and slow down",
}


class PostgresStore(PagedStore):
    title = "PostgreSQL"

    def __init__(self, url: str, *, create: bool) -> None:
        self._address = address.parse(url)
        self._session = Session(self._address, create=create)
        self._schema = self._session.schema
        self._vacuum = Vacuum(self._address)
        self._pipes_of_interest: set[str] = set()
        self._pipes_created: set[str] = set()
        self._store_id = ""

    def _ask(self, operation: str, answer: type[T], **request: object) -> T:
        reply, _ = self._session.call(operation, lambda _: (json.encode(request).decode(), b""))
        return json.decode(reply, type=answer)

    def _select(self, statement: str, *arguments: object) -> list[TupleRow]:
        """Read the tables with no routine, which needs a check of the format of its own."""
        self.format()
        return self._session.query(statement, *arguments)

    def format(self) -> int:
        self._session.run(self._schema.follow)
        return self._schema.format

    def upgrade(self, progress: Callable[[int, int], None]) -> bool:
        return self._session.run(lambda connection: self._schema.upgrade(connection, progress))

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        if not messages:
            return []
        self._check_format_for(messages)
        reply, _ = self._session.call("send", lambda request: request.to_send(messages, capacity))
        return json.decode(reply, type=Sent).stamp(messages)

    def arrival(self, messages: Sequence[Outgoing]) -> Arrival:
        """A send for the caller to run in its own transaction."""
        self._check_format_for(messages)
        if pipes := {message.pipe for message in messages} - self._pipes_created:
            self._create_pipes(pipes)
        forget = self._pipes_created.clear
        return Arrival(self._address, self._schema, self._store_id, messages, forget)

    def _check_format_for(self, messages: Iterable[Outgoing]) -> None:
        if (
            new := next((m for m in messages if m.keep or m.debounce), None)
        ) and self._is_format_1():
            raise too_old_to("keep jobs" if new.keep else "debounce messages")

    def _create_pipes(self, pipes: set[str]) -> None:
        """On Duto's own connection: in the caller's transaction, it would hold up every runner."""
        for is_last_try in (not self._session.is_open, True):
            try:
                self._store_id = self._ask("create_pipes", str, pipes=pipes)
                break
            except BrokerUnavailable:
                # An idle connection may have ended, and nobody repeats a send of this kind.
                if is_last_try:
                    raise
        self._pipes_created |= pipes

    def forward(self, hops: Sequence[ForwardedHop]) -> None:
        self._check_format_for(output for hop in hops for output in hop.outputs)
        reply, _ = self._session.call("forward", lambda request: request.to_forward(hops))
        if isinstance(new := json.decode(reply), list):
            self.forward([hops[number] for number in sorted(new)])

    def exchange(self, round: Round) -> Reply:
        if round.writes:
            self._require_upgrade()
        self._listen([*round.watch, *(claim.pipe for claim in round.claims)])
        reply, payload = self._session.call("exchange", lambda request: request.to_exchange(round))
        if reply == "null":
            raise LeaseLost("The lease ran out, and its messages were handed on.")
        answer = json.decode(reply, type=Exchanged).reply(payload)
        if round.last:
            self._session.is_listening = False
        elif round.lease.is_runner:
            self._vacuum.note_claims(sum(map(count_of, answer.claimed.values())))
        return answer

    def _listen(self, pipes: list[str]) -> None:
        self._pipes_of_interest.update(pipes)
        self._session.announcements()  # The call that follows sees all that they tell of.
        if not self._session.is_listening:
            self._session.listen()

    def changed(self) -> bool:
        return not self._pipes_of_interest.isdisjoint(self._session.announcements())

    def news_socket(self) -> int | None:
        return self._session.news_socket()

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        limits = dict.fromkeys(pipes)
        found = self._ask("depths", dict[str, Depth], pipes=list(limits), limits=limits)
        return {pipe: found[pipe] for pipe in pipes}

    def peek(self, pipe: str) -> Iterator[Envelope]:
        self._admit_all(pipe)
        yield from super().peek(pipe)

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        self._admit_all(pipe)
        return super().purge(pipe, ids)

    def _admit_all(self, pipe: str) -> None:
        while self._ask("admit", bool, pipes=[pipe]):
            pass

    def _page(self, pipe: str, state: State, after: Cursor) -> tuple[list[Any], Cursor]:
        if state == "not_due" and self._is_format_1():  # Its routines cannot read them.
            return [], None
        request = json.encode({"pipe": pipe, "state": state, "after": after}).decode()
        reply, payload = self._session.call("read", lambda _: (request, b""))
        page = json.decode(reply, type=Page)
        if state == "dead":
            return list(page.facts.dead_letters(payload)), page.next
        return [delivery.envelope for delivery in deliveries(page.facts.items(payload))], page.next

    def _sweep_page(
        self, pipe: str, state: State, ids: set[str] | None, after: Cursor, *, revive: bool
    ) -> tuple[int, Cursor]:
        keyed = None if ids is None else dict.fromkeys(ids)
        request = {"pipe": pipe, "state": state, "ids": keyed, "revive": revive, "after": after}
        page = self._ask("sweep", Page, **request, names_messages=not all(map(is_job, ids or ())))
        return page.count, page.next

    def _correct_page(self, pipe: str, corrected: Envelope, after: Cursor) -> tuple[int, Cursor]:
        if self._is_format_1():
            raise too_old_to("correct a dead letter")
        request = {"pipe": pipe, "state": "dead", "ids": {corrected.id: None}, "after": after}
        encoded = json.encode(request | {"revive": True}).decode(), pack(corrected)
        page = json.decode(self._session.call("correct", lambda _: encoded)[0], type=Page)
        return page.count, page.next

    def _discard_groups(self, pipe: str) -> bool:
        return self._ask("discard_groups", bool, pipe=pipe)

    def set_ordered(self, pipe: str, ordered: bool) -> None:
        self._ask("set_ordered", object, pipe=pipe, ordered=ordered)

    def set_fair(self, pipe: str, fair: bool) -> None:
        if not self._is_format_1():
            self._ask("set_fair", object, pipe=pipe, fair=fair)
        elif fair:
            raise too_old_to("have fair pipes")

    def open_groups(self, pipe: str, limit: int) -> OpenGroups:
        quantity = "{schema}.quantity_of{version}(sizes)" if self.format() > 1 else "1"
        rows = self._session.query(
            "SELECT total.count, oldest.* "
            "FROM (SELECT count(*) FROM {schema}.groups WHERE pipe = %s) AS total LEFT JOIN ("
            "  SELECT id, trace, opened_at,"
            f"    (SELECT coalesce(sum({quantity}), 0)"
            "      FROM {schema}.parts WHERE group_id = id), pending, number"
            "  FROM {schema}.groups WHERE pipe = %s ORDER BY number LIMIT %s"
            ") AS oldest ON true ORDER BY number",
            *(pipe, pipe, limit),
        )
        return OpenGroups(rows[0][0], [Group(*row[1:-1]) for row in rows if row[1] is not None])

    def jobs(self, ids: Sequence[str], *, with_replies: bool = False) -> dict[str, JobRecord]:
        if self._is_format_1():
            return {}
        request = json.encode({"ids": ids, "with_replies": with_replies}).decode()
        reply, payload = self._session.call("jobs", lambda _: (request, b""))
        found, count = json.decode(reply, type=tuple[dict[str, JobRecord], int])
        for envelope in unpack_all(count, payload):
            found[job_of(envelope) or ""].replies.append(envelope)
        return found

    def cancel_jobs(self, ids: Sequence[str]) -> int:
        return 0 if self._is_format_1() else self._ask("cancel_jobs", int, ids=ids)

    def forget_jobs(self, ids: Sequence[str]) -> int:
        return 0 if self._is_format_1() else self._ask("forget_jobs", int, ids=ids)

    def listen_for_jobs(self) -> None:
        self._listen([NEWS])

    def tallies(self) -> dict[str, Tally]:
        rows = self._select(
            "SELECT name, processed, dropped, failed FROM {schema}.pipes ORDER BY 1"
        )
        return {name: Tally(*totals) for name, *totals in rows}

    def runners(self) -> dict[str, bytes]:
        live = "note IS NOT NULL AND expires_at >= {schema}.clock{version}()"
        return dict(self._select("SELECT id, note FROM {schema}.leases WHERE " + live))

    def values(self, prefixes: Sequence[str]) -> dict[str, Value]:
        columns, unexpired = "name, value", ""
        if self.format() > 1:
            columns += ", count, version"
            unexpired = "AND coalesce(expires_at > {schema}.clock{version}(), true)"
        rows = self._session.query(
            f"SELECT {columns} FROM {{schema}}.records, unnest(%s::text[]) AS prefix "
            f"WHERE name BETWEEN prefix AND prefix || %s {unexpired}",
            *(list(prefixes), "\U0010ffff" * 2),
        )
        return {name: Value(*value) for name, *value in rows}

    def write(self, writes: Sequence[Write]) -> None:
        are_plain = all(
            w in (Write(w.name, w.data or b""), Write(w.name, delete=True)) for w in writes
        )
        if are_plain and self.format() == 1:
            self._session.call("write_records", lambda r: r.to_write_in_format_1(writes))
        elif writes:
            self._require_upgrade()
            self._session.call("write", lambda request: request.to_write(writes))

    def _is_format_1(self) -> bool:
        return not (self._session.is_open and self._schema.format > 1) and self.format() == 1

    def _require_upgrade(self) -> None:
        if self._is_format_1():
            raise UsageError(
                f"The store at {self._address.shown} is in format 1, which cannot keep counts, "
                "expiry or versions of named values. Run `duto migrate`."
            )

    def journal(self, name: str) -> Iterator[bytes]:
        before = 2**62
        while rows := self._select(
            "SELECT ends_at, data FROM ("
            "  SELECT ends_at, data, max(ends_at) OVER () AS newest FROM ("
            "    SELECT ends_at, data FROM {schema}.journals WHERE name = %s AND ends_at < %s"
            "    ORDER BY ends_at DESC LIMIT 500) AS page"
            ") AS sized WHERE ends_at >= newest - %s ORDER BY ends_at DESC",
            *(name, before, CLAIM_BYTES),
        ):
            before = rows[-1][0]
            yield from (data for _, data in rows)

    def warnings(self) -> list[str]:
        switched_off = self._select("SELECT name FROM pg_settings WHERE setting = 'off'")
        return [
            f"{self._address.shown} has {name} off, so {risk}. Set {name} = on in postgresql.conf."
            for name, risk in _RISKS_WHEN_OFF.items()
            if (name,) in switched_off
        ]

    def close(self) -> None:
        self._session.close()
