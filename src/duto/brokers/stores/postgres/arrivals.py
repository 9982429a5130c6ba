"""Sending inside a caller's transaction, as a statement that any driver can run."""

from collections.abc import Sequence

import psycopg
from msgspec import json

from duto.brokers.stores.postgres import faults
from duto.brokers.stores.postgres.replies import Sent
from duto.brokers.stores.postgres.requests import Request
from duto.brokers.stores.postgres.store import PostgresStore
from duto.errors import DutoError
from duto.model.envelope import Outgoing

ID_QUERY = (
    "SELECT current_database()::text, pg_get_functiondef(p.oid) "
    "FROM pg_proc AS p JOIN pg_namespace AS n ON n.oid = pronamespace "
    "WHERE proname = 'store_id' AND nspname = CAST(? AS text)"
)
"""Reads a store's id from the catalog, which cannot fail and so abort the transaction."""


class Arrival:
    """Making one may use the store's own connection. Its methods do no I/O."""

    def __init__(self, store: PostgresStore, messages: Sequence[Outgoing]) -> None:
        store._check_format_for(messages)
        if pipes := {message.pipe for message in messages} - store._pipes_created:
            store._create_pipes(pipes)
        self._store, self._messages, self._store_id = store, messages, store._store_id
        self.namespace = store._address.namespace
        # Bytes both ways, whatever the caller's encoding.
        self.statement = store._schema.qualify(
            "SELECT convert_to("
            "{schema}.arrive{version}(convert_from(?, 'UTF8')::jsonb, ?)::text, 'UTF8')"
        )
        request, bodies = Request(store._schema.format).to_arrive(messages, self._store_id)
        self.values = request.encode(), bytes(bodies)

    def is_in_database(self, name: str, definition: str) -> bool:
        """Given a row of `ID_QUERY`."""
        database, _, token = self._store_id.rpartition(" ")
        return name == database and token in definition

    def ids(self, reply: bytes | None) -> list[str]:
        if reply is None:
            self._store._pipes_created.clear()
            raise faults.wrong_database(self._store._address)
        return json.decode(reply, type=Sent).stamp(self._messages)

    def explain(self, sqlstate: str, text: str) -> DutoError:
        # The store may have been dropped and set up again since its id was read.
        self._store._pipes_created.clear()
        try:
            error = psycopg.errors.lookup(sqlstate)(text)
        except KeyError:
            error = psycopg.OperationalError(text)
        is_closed = not sqlstate or sqlstate.startswith(("08", "57P"))
        return faults.explain_for_caller(error, self._store._address, is_closed=is_closed)
