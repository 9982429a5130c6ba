"""Deleting the receipts of messages that can no longer come again.

A receipt must outlast its message, which may lie dead for months. Each day's look through the pipe
renews the receipts of the messages that it finds. But no broker shows a message that is delayed or
in flight. So unless a look has provably seen all, age is counted in looks, and not in time during
which nobody was looking.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain, islice

import msgspec

from duto.brokers.interface import RECEIPT_SECONDS, Queue, Store
from duto.control.locator import Location
from duto.database import receipts, tables
from duto.database.base import Database
from duto.database.links import Link
from duto.database.sql import Query
from duto.model.plan import FilterSpec

DAY = 24 * 3600
MESSAGES_READ = 200_000
"""A pipe that holds more is left for later."""


def sweep(
    database: Database,
    pipeline: str,
    spec: FilterSpec,
    location: Location,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Does nothing if another look was taken in the last day."""
    database.ensure_tables()
    owner = receipts.owner_of(pipeline, spec.pipe)
    name = f"looks {owner.hex()}"
    now, record = database.aside(partial(_read_looks, name))
    looks = msgspec.json.decode(record or "[]", type=list[float])
    if looks and now - looks[-1] < DAY:
        return
    needed = math.ceil((RECEIPT_SECONDS + 1.25 * max([spec.backoff, *spec.backoffs])) / DAY)
    before = looks[-needed] if len(looks) >= needed else 0.0
    if looks:
        living, is_all = location.call(partial(_living, spec.pipe))
        if living is None:
            return
        database.aside(lambda link: receipts.renew(link, list(living)))
        if is_all:
            before = now - RECEIPT_SECONDS
    latest = msgspec.json.encode([*looks, now][-needed:]).decode()
    if database.aside(lambda link: tables.swap_state(link, name, record, latest)) and before:
        after: bytes | None = b""
        while after is not None and not should_stop():
            drop = partial(receipts.drop_older, owner=owner, before=before, after=after)
            after = database.aside(drop)


def _read_looks(name: str, link: Link) -> tuple[float, str | None]:
    [(now,)] = link.execute(Query(f"SELECT {link.dialect.now}")).rows
    return float(now), tables.read_state(link, name)


def _living(pipe: str, broker: Queue) -> tuple[set[bytes] | None, bool]:
    """The ids of the receipts that the pipe's messages would have, and whether none is hidden."""
    first = _visible(pipe, broker)
    if len(first) >= MESSAGES_READ:
        return None, False
    if not isinstance(broker, Store):
        return first, False
    depth, second = broker.depths([pipe])[pipe], _visible(pipe, broker)
    # What was there both before and after was there at the count.
    return first | second, len(first & second) == depth.load + depth.dead


def _visible(pipe: str, broker: Queue) -> set[bytes]:
    envelopes = chain((letter.envelope for letter in broker.dead_letters(pipe)), broker.peek(pipe))
    is_store = isinstance(broker, Store)
    return {receipts.id_of(pipe, e, is_store) for e in islice(envelopes, MESSAGES_READ)}
