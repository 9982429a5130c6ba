"""Passing the outbox's messages on to their brokers."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from duto.brokers import redact, traits_of
from duto.brokers.interface import Queue
from duto.control.locator import Locator
from duto.database import outbox, tables
from duto.database.base import Database
from duto.database.links import Link
from duto.database.outbox import Address, Row
from duto.database.sql import Query, digest, summary
from duto.model.envelope import new_id
from duto.model.records import ForwardedHop
from duto.system import clock

log = logging.getLogger("duto")

SOURCE = "/outbox"
"""What a store's receipts name in place of a pipe."""
TURN_SECONDS = 5.0
REST_SECONDS = 1.0
WARN_SECONDS = 30.0


def address_of(locator: Locator) -> Address:
    return Address(digest(locator.name), digest(redact(locator.url)))


def fetch_job(locator: Locator, database: Database, job_id: str) -> None:
    """Pass on a job that waits in the outbox, behind the rows before it.

    The rows stay for a runner to delete, since the caller may hold the database's only lock.
    """
    database.identity()
    last = database.has_tables and database.aside(lambda link: outbox.row_of_job(link, job_id))
    if not last:
        return
    address, after = address_of(locator), 0
    while after < last and (
        rows := database.aside(partial(outbox.oldest, address=address, after=after))
    ):
        for pipe, same in _by_pipe(rows).items():
            if traits_of((location := locator.locate(pipe)).url).is_store:
                location.call(partial(_forward, same))
        after = rows[-1].id


class Relay:
    """Any number may work at once.

    A store drops a row that it was given before. A plain queue cannot, so there they take turns.
    """

    def __init__(self, locator: Locator, database: Database) -> None:
        self._locator = locator
        self._database = database
        self._address = address_of(locator)
        self._takes_turns = not all(traits_of(url).is_store for url in locator.urls)
        self._turn = f"relay {self._address.pipeline.hex()}"
        self._resting: dict[str, float] = {}
        """Until when, for each pipe whose broker has failed. The other pipes go on."""
        self._warned_at = -math.inf

    def deliver(self) -> bool:
        """All that has been committed by now. False if there was nothing."""
        self._database.ensure_tables()
        aside = partial(self._database.aside, keep=True)
        oldest = partial(self._oldest, clock.now())  # A pipe that fails now rests until the end.
        rows, last = aside(partial(self._look, oldest))
        found = bool(rows)
        while rows:
            held = None
            if self._takes_turns:
                while (held := aside(self._take_turn)) is None:
                    clock.sleep(0.05)
                rows = aside(oldest)
            aside(partial(self._finish, self._pass_on(rows), held))
            rows = aside(oldest) if rows and rows[-1].id < last else []
        return found

    def warn(self, error: BaseException) -> None:
        if clock.now() - self._warned_at > WARN_SECONDS:
            self._warned_at = clock.now()
            log.warning("The outbox cannot be relayed now, and is tried again: %s.", summary(error))

    def _look(self, oldest: Callable[[Link], list[Row]], link: Link) -> tuple[list[Row], int]:
        rows = oldest(link)
        return rows, outbox.newest_id(link) if rows else 0

    def _oldest(self, now: float, link: Link) -> list[Row]:
        resting = [pipe for pipe, until in self._resting.copy().items() if until > now]
        return outbox.oldest(link, self._address, skipping=resting)

    def _pass_on(self, rows: list[Row]) -> list[Row]:
        passed = []
        for pipe, same in _by_pipe(rows).items():
            try:
                location = self._locator.locate(pipe)
                with location.connections.borrow(location.url) as broker:
                    _forward(same, broker)
            except Exception as error:
                self._resting[pipe] = clock.now() + REST_SECONDS
                self.warn(error)
            else:
                passed += same
        return passed

    def _take_turn(self, link: Link) -> str | None:
        [(now,)] = link.execute(Query(f"SELECT {link.dialect.now}")).rows
        old = tables.read_state(link, self._turn)
        if old and 0 < float(old.split()[0]) - float(now) <= TURN_SECONDS:
            return None
        new = f"{float(now) + TURN_SECONDS - 0.01:.3f} {new_id()}"
        return new if tables.swap_state(link, self._turn, old, new) else None

    def _finish(self, passed: list[Row], held: str | None, link: Link) -> None:
        outbox.remove(link, passed)
        if held:
            tables.swap_state(link, self._turn, held, "")


def _by_pipe(rows: list[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row.pipe].append(row)
    return found


def _forward(rows: Sequence[Row], broker: Queue) -> None:
    messages = [row.message() for row in rows]
    broker.forward([ForwardedHop(SOURCE, each.envelope.id, [each]) for each in messages])
