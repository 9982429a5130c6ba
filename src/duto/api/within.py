"""Sending inside the caller's transaction: straight to the pipe, or by way of the outbox."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from duto.brokers import traits_of
from duto.control.locator import Location, Locator
from duto.control.relay import address_of
from duto.database import outbox, tables
from duto.database.base import Database
from duto.database.links import Link, Steps, alink_to, aperform, is_django, link_to, perform
from duto.database.sql import POSTGRESQL, SQLITE, Query, is_outage, sqlstate, summary
from duto.errors import BrokerError, BrokerUnavailable, DutoError, UsageError
from duto.model.envelope import Outgoing
from duto.worker.current import note_outbox

if TYPE_CHECKING:
    from duto.brokers.stores.postgres.arrivals import Arrival

_known: weakref.WeakKeyDictionary[object, dict[str, Any]] = weakref.WeakKeyDictionary()
"""What was found out about each of the application's connections."""


def send(
    locator: Locator, location: Location, connection: object, messages: Sequence[Outgoing]
) -> list[str]:
    """Gives the messages' ids, or for a repeated dedupe key the first's."""
    link = link_to(connection)
    return perform(_steps(locator, location, link, messages), link)


async def asend(
    locator: Locator, location: Location, connection: object, messages: Sequence[Outgoing]
) -> list[str]:
    if is_django(connection):
        from duto.database.on_django import on_orm_thread

        return await on_orm_thread(connection, lambda own: send(locator, location, own, messages))
    link = await alink_to(connection)
    return await aperform(_steps(locator, location, link, messages), link)


def _steps(
    locator: Locator, location: Location, link: Link, messages: Sequence[Outgoing]
) -> Steps[list[str]]:
    database = locator.database
    try:
        if locator.sandbox:
            yield from locator.uncommitted.add(link, database, messages)
            note_outbox(locator)
            return (yield from _or_firsts(location, messages, [m.envelope.id for m in messages]))
        if link.dialect is POSTGRESQL and traits_of(location.url).title == POSTGRESQL.title:
            try:
                arrival = yield partial(_arrival, location, messages)
            except BrokerUnavailable:
                if database is None:
                    raise
            else:
                if database is None or (yield from _holds_store(link, location.url, arrival)):
                    return (yield from _arrive(link, arrival))
        if database is None:
            raise UsageError(
                f"connection= is to {link.dialect.title}, and pipe {location.pipe!r} is not in "
                "that database. That needs a pipe on PostgreSQL, or Pipeline(database=...), with "
                "which runners relay the message from a table there."
            )
        ids = yield from _to_outbox(locator, database, link, messages)
        return (yield from _or_firsts(location, messages, ids))
    except DutoError:
        raise
    except Exception as error:
        if database is not None:
            database.has_tables = False  # They may have been dropped.
        remedy = "Repeat its transaction" if is_outage(error) else "Roll its transaction back"
        raise BrokerError(
            f"Cannot send on the given connection: {summary(error)}. {remedy}."
        ) from error


def _arrival(location: Location, messages: Sequence[Outgoing]) -> "Arrival":
    from duto.brokers.stores.postgres import PostgresStore

    with location.connections.borrow(location.url) as store:
        assert isinstance(store, PostgresStore)
        return store.arrival(messages)


def _arrive(link: Link, arrival: "Arrival") -> Steps[list[str]]:
    try:
        [(reply,)] = (yield Query(arrival.statement, arrival.values)).rows
    except Exception as error:
        raise arrival.explain(sqlstate(error), summary(error)) from error
    return arrival.ids(reply)


def _holds_store(link: Link, url: str, arrival: "Arrival") -> Steps[bool]:
    from duto.brokers.stores.postgres.arrivals import ID_QUERY

    if url not in (known := _known_of(link)):
        rows = (yield Query(ID_QUERY, [arrival.namespace])).rows
        known[url] = any(arrival.is_in_database(*row) for row in rows)
    return bool(known[url])


def _to_outbox(
    locator: Locator, database: Database, link: Link, messages: Sequence[Outgoing]
) -> Steps[list[str]]:
    identity = database.identity() if database.has_tables else (yield database.identity)
    if "name" not in (known := _known_of(link)):
        known["name"] = (yield Query(link.dialect.own_name)).rows[0][0]
    if identity != (link.dialect, known["name"]) or not known["name"]:
        raise UsageError(_out_of_reach(identity[0].title, identity[1], link, known["name"]))
    if link.dialect is SQLITE and not database.has_tables:
        for definition in tables.definitions(SQLITE):  # noqa: UP028 - a list takes no answers.
            yield definition
    ids = yield from outbox.add(link.dialect, address_of(locator), messages)
    note_outbox(locator)
    return ids


def _out_of_reach(title: str, name: str, link: Link, own_name: str) -> str:
    if not own_name and link.dialect is SQLITE:
        return (
            "connection= is to a database in memory, which no runner can read. Use a file or, "
            "in a test, duto.testing.sandbox."
        )
    return (
        f"connection= is to the {link.dialect.title} database {own_name!r}, but runners relay "
        f"messages only from that of database=, the {title} database {name!r}. Connect to that."
    )


def _known_of(link: Link) -> dict[str, Any]:
    try:
        return _known.setdefault(link.session, {})
    except TypeError:  # It has no weak references, so it is asked each time.
        return {}


def _or_firsts(
    location: Location, messages: Sequence[Outgoing], ids: list[str]
) -> Steps[list[str]]:
    """The store drops a repeated dedupe key when it is relayed. This asks it beforehand."""
    if len(messages) == 1 and messages[0].envelope.dedupe is not None:
        return (yield partial(_first, location, messages)) or ids
    return ids


def _first(location: Location, messages: Sequence[Outgoing]) -> list[str]:
    with suppress(BrokerUnavailable), location.connections.borrow(location.url) as broker:
        return broker.send(messages, capacity=0)  # Only a repeat needs no room.
    return []
