"""PostgreSQL, as the state machine needs a store: on a clock that it sets, with a fault to find."""

from functools import cache

from duto.brokers.stores.postgres import PostgresStore, schema


class Subject:
    def __init__(self, server, monkeypatch):
        self._server = server
        self._monkeypatch = monkeypatch
        self._url = None
        server.sql("CREATE TABLE IF NOT EXISTS public.model_clock AS SELECT 0::float8 AS now")
        self._replace(
            "date_part('epoch', clock_timestamp())", "(SELECT now FROM public.model_clock)"
        )

    def _replace(self, old, new):
        source = schema.routine_source()
        assert source.count(old) == 1
        self._monkeypatch.setattr(schema, "routine_source", lambda: source.replace(old, new))
        self._monkeypatch.setattr(schema, "routines", cache(schema.routines.__wrapped__))

    def reset(self):
        """Begin an empty store."""
        if self._url:
            self._server.sql(f"DROP SCHEMA {self._url.partition('namespace=')[2]} CASCADE")
        self._url = self._server.new_url()

    def open(self):
        """Another connection to it."""
        return PostgresStore(self._url, create=True)

    def set_time(self, now):
        self._server.sql("UPDATE public.model_clock SET now = %s", now)

    def plant_fault(self):
        """Recovery forgets to add a strike."""
        self._replace("strikes = strikes + _strike", "strikes = strikes")
