"""`connection=`: straight into a pipe of the same database, or by way of the outbox."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import asyncpg
import psycopg
import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import duto
import duto.testing
from duto.control.relay import Relay
from tests.database.sites import Site
from tests.database.workers import run
from tests.project import eventually


def relay(app):
    return Relay(app._locator, app._locator.database).deliver()


def bodies(pipe):
    return [message.body for message in pipe.peek(limit=10**6)]


@pytest.fixture
def app(site, store_url):
    with closing(duto.Pipeline(url=store_url, database=site.connect)) as made:
        yield made


def with_driver(site, pipe):
    with closing(site.connect()) as connection:
        pipe.send("undone", connection=connection)
        connection.rollback()
        pipe.send("a", connection=connection)
        run(connection, "SAVEPOINT inner_part")
        pipe.send("undone", connection=connection)
        run(connection, "ROLLBACK TO SAVEPOINT inner_part")
        pipe.send_many(["b"], connection=connection)
        connection.commit()


def with_alchemy(opened, pipe):
    with opened as connection:
        pipe.send("undone", connection=connection)
        connection.rollback()
        pipe.send("a", connection=connection)
        with suppress(KeyError), connection.begin_nested():
            with connection.begin_nested():
                pipe.send("undone", connection=connection)
            raise KeyError
        with connection.begin_nested():
            pipe.send_many(["b"], connection=connection)
        connection.commit()
        pipe.send("never committed", connection=connection)


def with_session(site, pipe):
    with_alchemy(Session(create_engine(site.alchemy_url())), pipe)


def with_scoped_session(site, pipe):
    with_alchemy(closing(scoped_session(sessionmaker(create_engine(site.alchemy_url())))), pipe)


def with_connection(site, pipe):
    with_alchemy(create_engine(site.alchemy_url()).connect(), pipe)


async def with_async_alchemy(site, pipe, open):
    engine = create_async_engine(site.alchemy_url(is_async=True))
    async with open(engine) as connection:
        await pipe.asend("undone", connection=connection)
        await connection.rollback()
        await pipe.asend("a", connection=connection)
        with suppress(KeyError):
            async with connection.begin_nested():
                await pipe.asend("undone", connection=connection)
                raise KeyError
        await connection.run_sync(lambda sync: pipe.send_many(["b"], connection=sync))
        with pytest.raises(duto.UsageError, match="asend"):
            pipe.send("c", connection=connection)
        await connection.commit()
    await engine.dispose()


def with_async_session(site, pipe):
    asyncio.run(with_async_alchemy(site, pipe, AsyncSession))


def with_async_connection(site, pipe):
    asyncio.run(with_async_alchemy(site, pipe, lambda engine: engine.connect()))


async def with_async_driver(connecting, pipe):
    connection = await connecting
    with suppress(KeyError):
        async with connection.transaction():
            await pipe.asend("undone", connection=connection)
            raise KeyError
    async with connection.transaction():
        await pipe.asend("a", connection=connection, key="鍵")
        with suppress(KeyError):
            async with connection.transaction():
                await pipe.asend("undone", connection=connection)
                raise KeyError
        await pipe.asubmit("b", connection=connection, key="鍵", dedupe="b")
    await connection.close()


def with_asyncpg(site, pipe):
    asyncio.run(with_async_driver(asyncpg.connect(site.server.url(site.name)), pipe))


def with_async_psycopg(site, pipe):
    connecting = psycopg.AsyncConnection.connect(site.server.url(site.name))
    asyncio.run(with_async_driver(connecting, pipe))


EVERYWHERE = [
    *(with_driver, with_session, with_scoped_session, with_connection),
    *(with_async_session, with_async_connection),
]
ON_POSTGRES = [*EVERYWHERE, with_asyncpg, with_async_psycopg]


def senders(site):
    return ON_POSTGRES if site.kind == "postgres" else EVERYWHERE


def test_the_outbox_gets_only_what_commits(app, site):
    for sender in senders(site):
        sender(site, pipe := app.pipe(sender.__name__))
        assert bodies(pipe) == []
        assert relay(app)
        assert bodies(pipe) == ["a", "b"], sender
    assert site.count("duto_outbox") == 0


@pytest.mark.parametrize("has_database", [False, True])
def test_a_pipe_in_the_same_database_needs_no_relay(postgres_site, has_database):
    site = postgres_site
    database = site.connect if has_database else None
    with closing(duto.Pipeline(url=site.server.url(site.name), database=database)) as app:
        for sender in ON_POSTGRES:
            sender(site, pipe := app.pipe(sender.__name__))
            assert bodies(pipe) == ["a", "b"], sender
    assert site.sql("SELECT to_regclass('duto_outbox')") == [(None,)]


def test_a_sandbox_follows_each_kind_of_transaction(app, site, tmp_path):
    with duto.testing.sandbox(app) as box:
        for sender in senders(site):
            sender(site, app.pipe(sender.__name__))
            assert box.sent(sender.__name__) == ["a", "b"], sender
    assert site.count("duto_outbox") == 0
    assert not (tmp_path / "duto.db").exists()


def test_a_store_in_another_postgres_database_is_reached_by_the_outbox(postgres_site):
    site = postgres_site
    with closing(duto.Pipeline(url=site.server.new_url(), database=site.connect)) as app:
        with_driver(site, app.pipe("in"))
        assert site.count("duto_outbox") == 2
        relay(app)
        assert bodies(app.pipe("in")) == ["a", "b"]


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_an_open_transaction_holds_up_no_relay_and_is_not_skipped(
    servers, kind, tmp_path, store_url
):
    site = Site.on_shared(servers, kind, tmp_path)
    app = duto.Pipeline(url=store_url, database=site.connect)
    pipe = app.pipe("in")
    with closing(app), closing(site.connect()) as slow, closing(site.connect()) as quick:
        run(slow, "SELECT * FROM ledger")  # Its snapshot is older than Duto's tables.
        pipe.send("slow", connection=slow)
        pipe.send_many(range(20), connection=quick)
        quick.commit()
        relay(app)
        assert bodies(pipe) == [*range(20)]
        slow.commit()
        relay(app)
        assert bodies(pipe) == [*range(20), "slow"]


def test_rival_relays_pass_each_message_on_once_and_in_order(url, postgres_site):
    site = postgres_site
    apps = [duto.Pipeline(url=url, database=site.connect) for _ in range(3)]
    count = 20 if url.startswith(("azure", "msmq")) else 600
    with site.connect() as connection:
        apps[0].pipe("in").send_many(range(count), connection=connection)
    with ThreadPoolExecutor(3) as threads:
        assert any(list(threads.map(relay, apps)))
    with apps[0].pipe("in").receive(limit=count, wait=60) as messages:
        assert [message.body for message in messages] == [*range(count)]
    assert bodies(apps[0].pipe("in")) == []
    for app in apps:
        app.close()


@pytest.mark.needs("store")
def test_a_job_is_known_once_it_commits_and_opens_once(url, sqlite_site):
    app, other = (duto.Pipeline(url=url, database=sqlite_site.connect) for _ in range(2))
    pipe = app.pipe("in")
    with closing(sqlite_site.connect()) as connection:
        undone = pipe.submit("undone", connection=connection)
        connection.rollback()
        pipe.send("before", connection=connection)
        job = pipe.submit("job", connection=connection)
        with pytest.raises(duto.UsageError, match="has not committed"):
            job.result(5)
        connection.commit()
        with pytest.raises(duto.JobTimeout):
            job.result(0)
        second = pipe.submit("second", connection=connection)
        connection.commit()
    assert other.job(second.id).cancel()
    relay(app)
    assert (job.status().state, job.status().pending) == ("running", 1)
    assert bodies(pipe) == ["before", "job"]
    with pytest.raises(duto.UsageError, match="unknown"):
        undone.status()


def test_a_repeated_dedupe_key_gives_the_first_wherever_that_waits(app, site):
    pipe = app.pipe("in")
    stored = pipe.submit("stored", dedupe="old")
    with closing(site.connect()) as connection:
        jobs = [pipe.submit(key, dedupe=key, connection=connection) for key in ("k", "k", "K")]
        assert pipe.submit("again", dedupe="old", connection=connection).id == stored.id
        connection.commit()
        assert jobs[0].id == jobs[1].id != jobs[2].id
        relay(app)
        assert pipe.submit("again", dedupe="k", connection=connection).id == jobs[0].id
        connection.commit()
    relay(app)
    assert bodies(pipe) == ["stored", "k", "K"]


def test_settings_survive_the_outbox_and_a_delay_counts_from_the_send(app, site):
    pipe, body = app.pipe("in"), bytes(range(256)) * 2000
    with closing(site.connect()) as connection:
        id = pipe.send(body, key="k", priority=6, headers={"h": "?%s"}, connection=connection)
        pipe.send("soon", delay=3000, connection=connection)
        pipe.send("later", delay=9000, connection=connection)
        connection.commit()
    site.sql("UPDATE duto_outbox SET sent_at = sent_at - 3600")
    relay(app)
    first, second = pipe.peek()
    assert (first.id, first.body, first.key, first.priority) == (id, body, "k", 6)
    assert (first.headers, second.body) == ({"h": "?%s"}, "soon")


def test_a_broker_that_is_down_stops_neither_the_send_nor_other_pipes(
    own_servers, sqlite_site, store_url, caplog
):
    from tests.servers.redis import RedisServer

    server = own_servers.start(RedisServer)
    app = duto.Pipeline(url=store_url, database=sqlite_site.connect)
    far, near = app.pipe("far", url=server.new_url()), app.pipe("near", capacity=1)
    server.kill()
    with closing(sqlite_site.connect()) as connection, connection:
        far.send_many(range(600), connection=connection)
        near.send_many(range(2), connection=connection)
    relay(app)
    assert bodies(near) == [0, 1]
    assert "cannot be relayed now" in caplog.text
    server.start()
    relay(app)
    assert bodies(far) == [*range(600)]


def test_a_relay_leaves_the_rows_of_another_pipeline_on_another_broker(sqlite_site, tmp_path):
    def pipeline(name, file):
        url = f"sqlite:///{tmp_path.as_posix()}/{file}.db"
        return duto.Pipeline(name=name, url=url, database=sqlite_site.connect)

    for app in (pipeline("shop", "a"), pipeline("web", "b")):
        with closing(sqlite_site.connect()) as connection, connection:
            app.pipe("in").send(app._locator.name, connection=connection)
    for app, expected in ((pipeline("back", "b"), ["web"]), (pipeline("shop", "c"), ["shop"])):
        relay(app)
        assert bodies(app.pipe("in")) == expected


def test_a_connection_that_no_runner_could_follow_is_refused(sqlite_site, store_url, tmp_path):
    pipe = duto.Pipeline(url=store_url, database=sqlite_site.connect).pipe("in")
    for file, words in ((tmp_path / "other.db", "only from that of"), (":memory:", "in memory")):
        with closing(sqlite3.connect(file)) as other, pytest.raises(duto.UsageError, match=words):
            pipe.send("a", connection=other)
    with pytest.raises(duto.UsageError, match=r"not a sqlalchemy.*Engine"):
        pipe.send("a", connection=create_engine("sqlite://"))
    connection = sqlite_site.connect()
    with pytest.raises(duto.UsageError, match="database="):
        duto.Pipeline(url=store_url).pipe("in").send("a", connection=connection)
    connection.close()
    with pytest.raises(duto.BrokerError, match="closed") as raised:
        pipe.send("a", connection=connection)
    assert isinstance(raised.value.__cause__, sqlite3.Error)
    pipe.send("at once", connection=None)
    assert bodies(pipe) == ["at once"]


def test_a_drain_takes_in_the_outbox_and_what_its_own_filters_put_there(project, tmp_path):
    site = Site("sqlite", tmp_path)
    project.write(
        f"""
        app = duto.Pipeline(database={site.connect_code})

        @app.filter("in", to="out", transaction=True, workers=1)
        def count_down(message: duto.Message[int], *, db):
            if message.body:
                app.pipe("in").send(message.body - 1, connection=db)
            return [message.trace, dict(message.headers)]
        """
    )
    app = duto.Pipeline(url=project.url, database=site.connect)
    with closing(site.connect()) as connection:
        id = app.pipe("in").send(20, headers={"tenant": "t"}, connection=connection)
        connection.commit()
        project.drain()
        assert project.bodies("out") == [[id, {"tenant": "t"}]] * 21
        assert len(app.trace(id).hops) == 21
        runner = project.start()
        eventually(lambda: "Running" in runner.log)
        app.pipe("in").send(0, connection=connection)
        connection.commit()
    eventually(lambda: len(project.bodies("out")) == 22)
    runner.stop()
    assert site.count("duto_outbox") == 0
