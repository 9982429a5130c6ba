"""Sending inside a caller's transaction, as a statement that any driver can run."""

from collections.abc import Callable, Sequence

import psycopg
from msgspec import json

from duto.brokers.stores.postgres import faults
from duto.brokers.stores.postgres.address import Address
from duto.brokers.stores.postgres.replies import Sent
from duto.brokers.stores.postgres.requests import Request
from duto.brokers.stores.postgres.schema import Schema
from duto.errors import DutoError
from duto.model.envelope import Outgoing

ID_QUERY = (
    "SELECT current_database()::text, pg_get_functiondef(p.oid) "
    "FROM pg_proc AS p JOIN pg_namespace AS n ON n.oid = pronamespace "
    "WHERE proname = 'store_id' AND nspname = CAST(? AS text)"
)
"""Reads a store's id from the catalog, which cannot fail and so abort the transaction."""


class Arrival:
    """Its methods do no I/O. `forget_store` is called when the store may have been set up anew."""

    def __init__(
        self,
        address: Address,
        schema: Schema,
        store_id: str,
        messages: Sequence[Outgoing],
        forget_store: Callable[[], None],
    ) -> None:
        self._address, self._store_id, self._messages = address, store_id, messages
        self._forget_store = forget_store
        self.namespace = address.namespace
        # Bytes both ways, whatever the caller's encoding.
        self.statement = schema.qualify(
            "SELECT convert_to("
            "{schema}.arrive{version}(convert_from(?, 'UTF8')::jsonb, ?)::text, 'UTF8')"
        )
        request, bodies = Request(schema.format).to_arrive(messages, store_id)
        self.values = request.encode(), bytes(bodies)

    def is_in_database(self, name: str, definition: str) -> bool:
        """Given a row of `ID_QUERY`."""
        database, _, token = self._store_id.rpartition(" ")
        return name == database and token in definition

    def ids(self, reply: bytes | None) -> list[str]:
        if reply is None:
            self._forget_store()
            raise faults.wrong_database(self._address)
        return json.decode(reply, type=Sent).stamp(self._messages)

    def explain(self, sqlstate: str, text: str) -> DutoError:
        self._forget_store()
        try:
            error = psycopg.errors.lookup(sqlstate)(text)
        except KeyError:
            error = psycopg.OperationalError(text)
        is_closed = not sqlstate or sqlstate.startswith(("08", "57P"))
        return faults.explain_for_caller(error, self._address, is_closed=is_closed)
