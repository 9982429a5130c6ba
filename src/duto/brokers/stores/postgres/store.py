"""PostgreSQL as a store. Each commit is one call of a routine in `sql/`, so one round trip."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import psycopg
from psycopg import sql
from psycopg.rows import tuple_row

from duto.brokers.interface import Store
from duto.brokers.stores.postgres import address, faults
from duto.brokers.stores.postgres.replies import Exchanged, Facts, Page, Sent, Swept
from duto.brokers.stores.postgres.requests import Request
from duto.brokers.stores.postgres.session import Session
from duto.brokers.stores.postgres.vacuum import Vacuum
from duto.errors import BrokerUnavailable, LeaseLost, UsageError
from duto.model.envelope import Envelope, Outgoing
from duto.model.records import (
    CLAIM_BYTES,
    DeadLetter,
    Depth,
    ForwardedHop,
    Group,
    OpenGroups,
    Reply,
    Round,
    Tally,
)

T = TypeVar("T")

_RISKS_WHEN_OFF = {
    "fsync": "a power cut can lose messages and corrupt the database",
    "full_page_writes": "a power cut can corrupt the database on most file systems",
    "autovacuum": "Duto's tables will grow and slow down",
    "track_counts": "autovacuum cannot work, and Duto's tables will grow and slow down",
}


class PostgresStore(Store):
    title = "PostgreSQL"

    def __init__(self, url: str, *, create: bool) -> None:
        self._address = address.parse(url)
        self._session = Session(self._address, create=create)
        self._vacuum = Vacuum(self._address)
        self._pipes_of_interest: set[str] = set()
        self._pipes_created: set[str] = set()
        self._store_id = ""

    def _ask(self, operation: str, answer: type[T], **request: object) -> T:
        return msgspec.json.decode(self._session.call(operation, request)[0], type=answer)

    def _commit(self, operation: str, request: Request) -> tuple[str, bytes]:
        return self._session.call(operation, request.document(), request.bodies())

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        if not messages:
            return []
        reply, _ = self._commit("send", Request.to_send(messages, capacity))
        return msgspec.json.decode(reply, type=Sent).stamp(messages)

    def send_within(self, connection: object, messages: Sequence[Outgoing]) -> list[str]:
        if not isinstance(connection, psycopg.Connection):
            kind = type(connection)
            raise UsageError(
                f"connection= takes a psycopg.Connection (psycopg 3, not async), "
                f"not a {kind.__module__}.{kind.__qualname__}."
            )
        # On Duto's own connection: in the caller's transaction, it would hold up every runner.
        if pipes := {message.pipe for message in messages} - self._pipes_created:
            self._store_id = self._create_pipes(pipes)
            self._pipes_created |= pipes
        if not messages:
            return []
        request = Request()
        request.add(messages)
        request.fields = {"store": self._store_id}
        if (reply := self._arrive(connection, request)) is None:
            raise faults.wrong_database(self._address)
        return msgspec.json.decode(reply, type=Sent).stamp(messages)

    def _create_pipes(self, pipes: set[str]) -> str:
        """Gives the store's id. Nobody repeats a send in a caller's transaction, so this does."""
        if self._session.is_open:
            # A restart, a timeout or a proxy may have ended the connection while it was idle.
            with suppress(BrokerUnavailable):
                return self._ask("create_pipes", str, pipes=pipes)
        return self._ask("create_pipes", str, pipes=pipes)

    def _arrive(self, connection: psycopg.Connection[Any], request: Request) -> bytes | None:
        # Bytes both ways and a cursor of our own, whatever the caller's encoding and factories.
        statement = sql.SQL(
            "SELECT convert_to({}(convert_from(%b, 'UTF8')::jsonb, %b)::text, 'UTF8')"
        ).format(sql.Identifier(self._address.namespace, "arrive"))
        arguments = (msgspec.json.encode(request.document()), request.bodies())
        try:
            with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
                cursor.execute(statement, arguments, prepare=False, binary=True)
                reply: bytes | None = cursor.fetchall()[0][0]
        except psycopg.Error as error:
            self._pipes_created.clear()
            raise faults.explain_for_caller(
                error, self._address, is_closed=connection.closed
            ) from error
        if reply is None:
            # The store may have been dropped and set up again since its id was read.
            self._pipes_created.clear()
        return reply

    def forward(self, parcels: Sequence[ForwardedHop]) -> None:
        self._commit("forward", Request.to_forward(parcels))

    def exchange(self, round: Round) -> Reply:
        self._pipes_of_interest.update(round.watch, [claim.pipe for claim in round.claims])
        self._session.announcements()  # This round sees all that they tell of.
        if not self._session.is_listening:
            self._session.listen()
        reply, payload = self._commit("exchange", Request.to_exchange(round))
        if reply == "null":
            raise LeaseLost("The lease ran out, and its messages were handed on.")
        exchanged = msgspec.json.decode(reply, type=Exchanged)
        if round.last:
            self._session.is_listening = False
        elif round.lease.is_runner:
            self._vacuum.note_claims(len(exchanged.facts.seqs))
        return exchanged.reply(payload)

    def changed(self) -> bool:
        return not self._pipes_of_interest.isdisjoint(self._session.announcements())

    def doorbell(self) -> int | None:
        return self._session.doorbell()

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        limits = dict.fromkeys(pipes)
        found = self._ask("depths", dict[str, Depth], pipes=list(limits), limits=limits)
        return {pipe: found[pipe] for pipe in pipes}

    def peek(self, pipe: str) -> Iterator[Envelope]:
        self._admit_all(pipe)
        for state in ("ready", "delayed", "held"):
            for facts, payload in self._pages(pipe, state):
                yield from (delivery.envelope for delivery in facts.deliveries(payload))

    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        for facts, payload in self._pages(pipe, "dead"):
            yield from facts.dead_letters(payload)

    def _pages(self, pipe: str, state: str) -> Iterator[tuple[Facts, bytes]]:
        request: dict[str, object] = {"pipe": pipe, "state": state}
        while True:
            reply, payload = self._session.call("read", request)
            page = msgspec.json.decode(reply, type=Page)
            yield page.facts, payload
            if page.next is None:
                return
            request["after"] = page.next

    def _admit_all(self, pipe: str) -> None:
        while self._ask("admit", bool, pipes=[pipe]):
            pass

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        self._admit_all(pipe)
        # Held ones go first, as removing a key's oldest message would move them.
        removed = sum(self._sweep(pipe, state, ids) for state in ("held", "delayed", "ready"))
        while ids is None and self._ask("discard_groups", bool, pipe=pipe):
            pass
        return removed

    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._sweep(pipe, "dead", ids, revive=True)

    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._sweep(pipe, "dead", ids)

    def _sweep(
        self, pipe: str, state: str, ids: Sequence[str] | None, *, revive: bool = False
    ) -> int:
        """Act on the chosen messages of one state, a page a commit, so that runners carry on."""
        wanted = None if ids is None else dict.fromkeys(ids)
        count, after = 0, None
        while wanted is None or count < len(wanted):
            swept = self._ask(
                "sweep", Swept, pipe=pipe, state=state, ids=wanted, revive=revive, after=after
            )
            count += swept.count
            if (after := swept.next) is None:
                break
        return count

    def pipes(self) -> list[str]:
        return list(self.tallies())

    def set_ordered(self, pipe: str, ordered: bool) -> None:
        self._session.call("set_ordered", {"pipe": pipe, "ordered": ordered})

    def open_groups(self, pipe: str, limit: int) -> OpenGroups:
        rows = self._session.query(
            "SELECT total.count, oldest.* "
            "FROM (SELECT count(*) FROM {schema}.groups WHERE pipe = %s) AS total LEFT JOIN ("
            "  SELECT id, trace, opened_at,"
            "    (SELECT count(*) FROM {schema}.parts WHERE group_id = id), pending, number"
            "  FROM {schema}.groups WHERE pipe = %s ORDER BY number LIMIT %s"
            ") AS oldest ON true ORDER BY number",
            (pipe, pipe, limit),
        )
        return OpenGroups(rows[0][0], [Group(*row[1:-1]) for row in rows if row[1] is not None])

    def tallies(self) -> dict[str, Tally]:
        rows = self._session.query(
            "SELECT name, processed, dropped, failed FROM {schema}.pipes ORDER BY name"
        )
        return {name: Tally(*totals) for name, *totals in rows}

    def runners(self) -> dict[str, bytes]:
        rows = self._session.query(
            "SELECT id, note FROM {schema}.leases "
            "WHERE note IS NOT NULL AND expires_at >= {schema}.clock()"
        )
        return dict(rows)

    def records(self) -> dict[str, bytes]:
        return dict(self._session.query("SELECT name, value FROM {schema}.records"))

    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        request = Request()
        spans = {
            name: None if value is None else request.attach(value)
            for name, value in records.items()
        }
        self._session.call("write_records", spans, request.bodies())

    def journal(self, name: str) -> Iterator[bytes]:
        before = 2**62
        while rows := self._session.query(
            "SELECT ends_at, data FROM ("
            "  SELECT ends_at, data, max(ends_at) OVER () AS newest FROM ("
            "    SELECT ends_at, data FROM {schema}.journals WHERE name = %s AND ends_at < %s"
            "    ORDER BY ends_at DESC LIMIT 500) AS page"
            ") AS sized WHERE ends_at >= newest - %s ORDER BY ends_at DESC",
            (name, before, CLAIM_BYTES),
        ):
            before = rows[-1][0]
            yield from (data for _, data in rows)

    def warnings(self) -> list[str]:
        switched_off = self._session.query(
            "SELECT name FROM pg_settings WHERE name = ANY (%s) AND setting = 'off'",
            (list(_RISKS_WHEN_OFF),),
        )
        return [
            f"{self._address.shown} has {name} off, so {_RISKS_WHEN_OFF[name]}. "
            f"Set {name} = on in postgresql.conf."
            for (name,) in switched_off
        ]

    def close(self) -> None:
        self._session.close()
