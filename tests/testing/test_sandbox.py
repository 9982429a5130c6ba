"""`duto.testing.sandbox`. Its transactions are tested with the drivers, and with Django."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import duto
import duto.testing
from tests.database.sites import Site


def test_sends_wait_until_a_drain_which_passes_their_delays(project):
    app, built = project.app, []
    far = app.pipe("far", url=project.url + "-far", capacity=1)

    @app.filter("in", to="out")
    class Double:
        def __init__(self):
            built.append("open")

        def process(self, n: int):
            return 2 * n

        def close(self):
            built.append("closed")

    with duto.testing.sandbox(app) as box:
        app.pipe("in").send(1, delay=10**6)
        job = app.pipe("in").submit(2, reply="out", priority=7)
        far.send_many("ab" for _ in range(2))
        assert (box.sent("in"), box.sent("far"), box.sent("none")) == ([1, 2], ["ab", "ab"], [])
        assert duto.testing.run(app, {"in": [5]}).outputs["out"] == [10]
        assert box.drain().outputs["out"] == [2]
        app.pipe("in").send(3, ttl=3600)
        assert box.drain().outputs["out"] == [2, 6]
        assert (job.result(0), box.sent("in")) == (4, [])
    assert built == ["open", "closed"] * 2
    assert list(project.folder.iterdir()) == []
    with pytest.raises(duto.UsageError, match="has ended"):
        box.sent("in")


def test_app_run_in_a_sandbox_touches_neither_the_real_store_nor_the_real_outbox(project):
    site = Site("sqlite", project.folder)
    with closing(site.connect()) as connection, connection:
        real = duto.Pipeline(url=project.url, database=site.connect)
        real.pipe("in", capacity=9).send("the developer's", connection=connection)
    project.write(
        f"""
        import duto.testing

        app = duto.Pipeline(database={site.connect_code})
        far = app.pipe("far", url="sqlite:///far.db")

        @app.filter("in", transaction=True, workers=1)
        def book(n: int, *, db):
            far.send(n)
            far.send(n + 1, connection=db)

        if __name__ == "__main__":
            with duto.testing.sandbox(app) as box:
                app.pipe("in").send(1)
                assert app.run(drain=True).dead == 0
                assert box.sent("far") == [1, 2]
        """
    )
    project.python("app.py")
    assert list(project.folder.glob("*.db")) == []
    assert site.count("duto_outbox") == 1


def test_a_session_that_a_test_will_roll_back_still_commits_its_sends():
    engine = create_engine("sqlite://")
    app = duto.Pipeline()
    with duto.testing.sandbox(app) as box, engine.connect() as outer:
        outer.begin()
        session = Session(outer, join_transaction_mode="create_savepoint")
        app.pipe("in").send(1, connection=session)
        assert box.sent("in") == []
        session.commit()
        assert box.sent("in") == [1]


def test_a_sandbox_never_waits_for_the_tests_own_lock(tmp_path):
    site, app = Site("sqlite", tmp_path), duto.Pipeline()
    with duto.testing.sandbox(app) as box, closing(site.connect()) as connection:
        for n in range(3):
            with connection:
                connection.execute("INSERT INTO ledger VALUES (?)", [n])
                app.pipe("in").send(n, connection=connection)
                assert box.sent("in") == [*range(n)]
    assert site.count("duto_outbox") == 0


def test_run_takes_a_filters_send_on_a_connection_in_memory():
    app, connection = duto.Pipeline(), sqlite3.connect(":memory:")

    @app.filter("in", attempts=1)
    def tell(n: int):
        with connection:
            app.pipe("out").send(n, connection=connection)
            assert n

    with closing(connection):
        assert duto.testing.run(app, {"in": [0, 1]}).outputs == {"out": [1]}


def test_an_async_test_shares_its_engine_with_the_filters(servers, tmp_path):
    site = Site.on_shared(servers, "postgres", tmp_path)
    engine = create_async_engine(site.alchemy_url(is_async=True))
    app = duto.Pipeline(database=engine)

    @app.filter("in", transaction=True, concurrency=2)
    async def book(n: int, *, db):
        await db.execute(text(f"INSERT INTO ledger VALUES ({n})"))

    async def test():
        with duto.testing.sandbox(app) as box:
            for n in (1, 2):
                async with AsyncSession(engine) as session, session.begin():
                    await app.pipe("in").asend(n, connection=session)
                assert box.drain().dead == []
        await engine.dispose()

    asyncio.run(test())
    assert site.ledger() == [1, 2]
    assert site.sql("SELECT to_regclass('duto_receipts')") == [(None,)]
