"""SQLite, as the state machine needs a store: on a clock that it sets, and with a fault to find."""

from contextlib import closing

import apsw

from duto.brokers import SQLITE_PREFIX
from duto.brokers.stores.sqlite import SqliteStore
from duto.brokers.stores.sqlite.pipes import Pipes


class Subject:
    def __init__(self, server, monkeypatch):
        self._server = server
        self._monkeypatch = monkeypatch

    def reset(self):
        """Begin an empty store."""
        self._url = self._server.new_url()

    def open(self):
        """Another connection to it."""
        return SqliteStore(self._url, create=True, clock=lambda: self._now)

    def set_time(self, now):
        self._now = now

    def lanes(self, pipe):
        query = "SELECT count(*) FROM lanes JOIN pipe_state AS p ON pipe = id WHERE p.name = ?"
        with closing(apsw.Connection(self._url.removeprefix(SQLITE_PREFIX))) as db:
            return db.execute(query, (pipe,)).get

    def plant_fault(self):
        """The count that a capacity is checked against never falls."""
        add_load = Pipes.add_load
        self._monkeypatch.setattr(
            Pipes, "add_load", lambda *given: given[2] > 0 and add_load(*given)
        )
