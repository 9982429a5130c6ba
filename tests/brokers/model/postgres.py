"""PostgreSQL, as the state machine needs a store: on a clock that it sets, with a fault to find."""

import weakref
from functools import cache

import psycopg

from duto.brokers.stores.postgres import PostgresStore, schema


class Subject:
    def __init__(self, server, monkeypatch):
        self._server = server
        self._monkeypatch = monkeypatch
        self._url = None
        self._admin = psycopg.connect(server.url(), autocommit=True)
        weakref.finalize(self, self._admin.close)
        self._admin.execute(
            "CREATE TABLE IF NOT EXISTS public.model_clock AS SELECT 0::float8 AS now"
        )
        self._replace(
            "date_part('epoch', clock_timestamp())", "(SELECT now FROM public.model_clock)"
        )

    def _replace(self, old, new):
        source = schema.routine_source()
        assert source.count(old) == 1
        self._monkeypatch.setattr(schema, "routine_source", lambda: source.replace(old, new))
        self._monkeypatch.setattr(schema, "routines", cache(schema.routines.__wrapped__))

    def reset(self):
        """Begin an empty store. Emptying messages adds to `loads`, so that goes last."""
        if self._url is None:
            self._url = self._server.new_url()
            return
        tables = self._admin.execute(
            "SELECT schemaname || '.' || tablename FROM pg_tables "
            "WHERE schemaname = %s AND tablename <> 'duto_format' ORDER BY tablename = 'loads'",
            [self._url.partition("namespace=")[2]],
        )
        self._admin.execute("; ".join(f"DELETE FROM {table}" for (table,) in tables))

    def open(self):
        """Another connection to it."""
        return PostgresStore(self._url, create=True)

    def set_time(self, now):
        self._admin.execute("UPDATE public.model_clock SET now = %s", [now])

    def lanes(self, pipe):
        query = f"SELECT FROM {self._url.partition('namespace=')[2]}.lanes WHERE pipe = %s"
        return self._admin.execute(query, [pipe]).rowcount

    def plant_fault(self):
        """Recovery forgets to add a strike."""
        self._replace("strikes = strikes + _strike", "strikes = strikes")
