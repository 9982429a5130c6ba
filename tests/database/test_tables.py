"""Making Duto's tables, and removing receipts from them."""

import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec
import psycopg
import pytest

import duto
from duto.control.receipts import DAY, sweep
from duto.database import database_of, receipts, tables
from duto.database.sql import POSTGRESQL
from duto.model.envelope import Envelope
from tests.database.workers import insert, worker
from tests.project import eventually
from tests.servers.postgres import PASSWORD

[DOCUMENTED] = re.findall(
    r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/database.md").read_text("utf-8"), re.S
)


def test_many_may_create_the_tables_at_once(site):
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: database_of(site.connect).ensure_tables(), range(6)))
    assert site.sql("SELECT name, value FROM duto_state") == [("format", "1")]


def test_the_documented_tables_serve_a_user_who_may_create_none(postgres_site, store_url):
    site, user = postgres_site, f"shop_{uuid.uuid4().hex}"
    made = [query.sql.replace("IF NOT EXISTS ", "") for query in tables.definitions(POSTGRESQL)]
    assert " ".join(DOCUMENTED.split()).split("; ")[:3] == made[:3]
    site.sql(
        f"CREATE USER {user} PASSWORD '{PASSWORD}'; REVOKE CREATE ON SCHEMA public FROM PUBLIC"
    )
    url = site.server.url(site.name, user)
    app = duto.Pipeline(url=store_url, database=lambda: psycopg.connect(url))
    app.filter("in", transaction=True, name="book")(lambda n, db: insert(db, n) and None)
    with worker(app, "book") as call:
        assert "in a migration" in call(1)[0]
        site.sql(DOCUMENTED)
        site.sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {user}")
        assert call(1) == [[]]
        with psycopg.connect(url) as connection:
            app.pipe("in").send(2, connection=connection)
    assert (site.ledger(), site.count("duto_outbox")) == ([1], 1)


def test_a_runner_refuses_the_tables_of_a_newer_duto(project, sqlite_site):
    database_of(sqlite_site.connect).ensure_tables()
    sqlite_site.sql("UPDATE duto_state SET value = '2'")
    project.write(
        f"""
        app = duto.Pipeline(database={sqlite_site.connect_code})
        app.filter("in", name="f")(lambda n: None)
        """
    )
    assert "written by a newer Duto (format 2" in project.drain(code=2).stderr


class Shelf:
    """A pipe with a receipt for each of its messages, and one for a message that has gone."""

    def __init__(self, site, url):
        self.site, self.app = site, duto.Pipeline(url=url, database=site.connect)
        self.app.filter("in", transaction=True, name="book")(print)
        self.pipe, self.names = self.app.pipe("in"), {}
        self.app._locator.database.ensure_tables()
        self.add_receipt("gone", "gone")

    def add_receipt(self, name, message_id, pipeline="default"):
        id = receipts.id_of("in", Envelope(message_id, "", b"", ""), True)
        self.names[id] = name

        def add(link):
            row = f"(?, ?, {link.dialect.now}, ?)"
            values = [id, receipts.owner_of(pipeline, "in"), b""]
            link.execute(tables.Query(f"INSERT INTO duto_receipts VALUES {row}", values))

        self.app._locator.database.aside(add)

    def after(self, days):
        """The receipts that are left by a look so much later."""
        self.site.sql(f"UPDATE duto_receipts SET seen_at = seen_at - {days * DAY}")
        for name, value in self.site.sql("SELECT name, value FROM duto_state WHERE name > 'g'"):
            looks = [at - days * DAY for at in msgspec.json.decode(value)]
            self.site.sql(f"UPDATE duto_state SET value = '{looks}' WHERE name = '{name}'")
        locator = self.app._locator
        sweep(locator.database, "default", locator.filters["in"], locator.locate("in"))
        return {self.names[bytes(id)] for (id,) in self.site.sql("SELECT id FROM duto_receipts")}


def test_a_receipt_outlasts_its_message_by_a_week(site, store_url):
    shelf = Shelf(site, store_url)
    shelf.add_receipt("dead", shelf.pipe.send("no number"))
    with duto.Pipeline(url=store_url).pipe("in", type=int).receive() as unfit:
        assert list(unfit) == []
    shelf.add_receipt("waiting", shelf.pipe.send(1))
    shelf.add_receipt("another's", "x", pipeline="other")
    with closing(shelf.app):
        assert shelf.after(0) == shelf.after(6) == {"gone", "dead", "waiting", "another's"}
        assert shelf.after(60) == {"dead", "waiting", "another's"}
        assert shelf.pipe.delete_dead(all=True) == 1
        assert shelf.after(6) == {"dead", "waiting", "another's"}
        assert shelf.after(2) == {"waiting", "another's"}


@pytest.mark.parametrize("hidden", ["delayed", "in flight"])
def test_a_message_that_a_look_cannot_see_keeps_its_receipt(sqlite_site, store_url, hidden):
    shelf = Shelf(sqlite_site, store_url)
    shelf.add_receipt("hidden", shelf.pipe.send(1, delay=9000 if hidden == "delayed" else None))
    with shelf.pipe.receive() as messages:
        assert len(list(messages)) == (hidden == "in flight")
        assert shelf.after(0) == shelf.after(60) == {"gone", "hidden"}
        assert [bool(shelf.after(1.1)) for _ in range(8)] == [True] * 6 + [False] * 2


def test_a_runner_removes_old_receipts(project, sqlite_site):
    shelf = Shelf(sqlite_site, project.url)
    shelf.after(0)
    sqlite_site.sql("UPDATE duto_receipts SET seen_at = 1")
    sqlite_site.sql("UPDATE duto_state SET value = '[2]' WHERE name > 'g'")
    project.write(
        f"""
        app = duto.Pipeline(database={sqlite_site.connect_code})
        app.filter("in", name="book", transaction=True)(lambda n: None)
        """
    )
    project.start()
    eventually(lambda: sqlite_site.count("duto_receipts") == 0)
