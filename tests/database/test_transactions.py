"""`transaction=True`, on each database and through each library."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import pymysql
import pytest
from sqlalchemy import create_engine, event
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import duto
import duto.testing
from duto.model.policy import Verdict
from tests.database.sites import KINDS, Site
from tests.database.workers import LIBRARIES, database_for, insert, run, worker
from tests.project import eventually

each_pair = pytest.mark.parametrize(
    ("site", "library"), [*product(KINDS, LIBRARIES)], indirect=["site"]
)
some_pairs = pytest.mark.parametrize(
    ("site", "library"),
    [*((kind, "driver") for kind in KINDS), ("postgres", "sqlalchemy"), ("sqlite", LIBRARIES[2])],
    indirect=["site"],
)


@pytest.fixture
def app(site, library, store_url):
    return duto.Pipeline(url=store_url, database=database_for(site, library))


@each_pair
def test_a_repeat_gets_the_first_outputs_with_no_call_and_a_failure_writes_nothing(app, site):
    calls = []

    @app.filter("in", to="out", transaction=True)
    def book(n: int, *, db):
        calls.append(n)
        insert(db, n)
        yield len(calls)
        insert(db, n + 100)
        if calls.count(2) == 1 == len(calls) - 1:
            raise OSError("late")
        yield n

    with worker(app, "book") as call:
        assert call(1) == call(1) == [[1, 1]]
        assert call(2) == ["OSError: late"]
        assert site.ledger() == [1, 101]
        assert call(2) == call(2) == [[3, 2]]
    assert calls == [1, 2, 2]
    assert site.ledger() == [1, 2, 101, 102]


@some_pairs
def test_a_batch_that_is_regrouped_or_partly_fails_writes_each_row_once(app, site):
    calls = []

    @app.filter("in", to="out", transaction=True, batch=1000)
    def book(numbers: list[int], *, db):
        calls.append(numbers)
        run(db, f"INSERT INTO ledger VALUES {', '.join(f'({n})' for n in numbers)}")
        return [ValueError("unlucky") if n == 13 else -n for n in numbers]

    with worker(app, "book") as call:
        assert call(1, 2) == [[-1], [-2]]
        assert call(3, 2, 13, 3, 4) == [[-3], [-2], "ValueError: unlucky", [-3], [-4]]
        assert calls == [[1, 2], [3, 13, 4], [3, 4]]
        many = [1, *range(20, 720)]
        assert call(*many) == call(*many) == [[-n] for n in many]
    assert site.ledger() == [1, 2, 3, 4, *range(20, 720)]


@pytest.mark.parametrize(("library", "first_fails"), [("driver", False), ("sqlalchemy", True)])
def test_two_workers_with_one_message_commit_once(site, store_url, library, first_fails):
    is_inside, may_end, calls = threading.Event(), threading.Event(), []

    def work(who):
        app = duto.Pipeline(url=store_url, database=database_for(site, library))

        @app.filter("in", to="out", transaction=True)
        def book(n: int, *, db):
            calls.append(who)
            insert(db, who)
            is_inside.set()
            may_end.wait()
            assert who == 2 or not first_fails
            return who

        with worker(app, "book") as call:
            return call(7)

    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(work, 1)
        is_inside.wait()
        second = threads.submit(work, 2)
        try:
            eventually(site.has_waiter)
        finally:
            may_end.set()
        winner = 2 if first_fails else 1
        assert second.result() == [[winner]]
        assert (first.result() == [[1]]) is not first_fails
    assert calls == [1, 2][:winner]
    assert site.ledger() == [winner]


@some_pairs
def test_a_filter_that_commits_is_told_so_and_writes_nothing(app, site):
    @app.filter("in", transaction=True)
    def book(n: int, *, db):
        insert(db, n)
        if n == 1 or isinstance(db, pymysql.Connection):
            db.commit()
        elif hasattr(db, "cursor"):
            with db:  # It commits at its end.
                pass
        elif n == 2:
            db.connection().commit()
        else:
            db.begin()

    with worker(app, "book") as call:
        for n in (1, 2, 3):
            assert "begins or commits a transaction itself" in call(n)[0]
            assert call.outcomes[0].failure.verdict is Verdict.REJECT
    assert site.ledger() == []


@some_pairs
def test_a_filter_that_ends_its_transaction_unseen_never_passes_for_done(app, site):
    @app.filter("in", transaction=True)
    def book(n: int, *, db):
        insert(db, n)
        if n == 1:
            db.rollback()
        else:
            run(db, "COMMIT")
        assert n != 3
        insert(db, 100 + n)

    with worker(app, "book") as call:
        assert re.search("itself|rolled back", call(1)[0])
        assert "itself" in call(2)[0]
        call(3)
        assert "itself" in call(3)[0]
    assert 101 not in site.ledger()
    assert site.count("duto_receipts") == 0


@some_pairs
def test_a_swallowed_error_commits_all_or_fails_and_a_savepoint_undoes_a_part(app, site):
    @app.filter("in", transaction=True)
    def book(n: int, *, db):
        insert(db, n)
        if n == 2:
            run(db, "SAVEPOINT mine")
            insert(db, 100)
        with suppress(Exception):
            insert(db, "NULL")
        if n == 2:
            run(db, "ROLLBACK TO SAVEPOINT mine")

    with worker(app, "book") as call:
        if site.kind == "postgres":
            assert "nothing was written" in call(1)[0]
        assert call(2) == [[]]
    assert site.ledger() == [2]


def test_an_output_that_cannot_be_sent_undoes_the_writes(sqlite_site, store_url):
    app = duto.Pipeline(url=store_url, database=sqlite_site.connect)

    @app.filter("in", to="out", transaction=True)
    def book(n: int, *, db):
        insert(db, n)
        return object()

    with worker(app, "book") as call:
        assert "object" in call(1)[0]
    assert sqlite_site.ledger() == []


@pytest.mark.parametrize(
    ("site", "library"), [*product(KINDS, LIBRARIES[2:]), ("sqlite", "driver")], indirect=["site"]
)
def test_async_filters_and_their_timeouts(site, store_url, library):
    app = duto.Pipeline(url=store_url, database=database_for(site, library))

    @app.filter("in", to="out", transaction=True, timeout=0.2)
    async def book(n: int, *, db):
        done = insert(db, n)
        if library.startswith("async"):
            await done
        if n == 2:
            await asyncio.Event().wait()
        yield n

    # Only the call that never ends may overrun.
    app.filter("other", to="out", transaction=True, name="patient")(book)
    with worker(app, "patient") as call:
        assert call(1) == call(1) == [[1]]
    with worker(app, "book") as call:
        assert "Timeout" in call(2)[0]
    assert site.ledger() == [1]


def test_the_orms_changes_are_flushed_and_their_errors_fail_the_call(site, store_url):
    class Base(DeclarativeBase):
        pass

    class Line(Base):
        __tablename__ = "lines_booked"
        id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)

    Base.metadata.create_all(engine := create_engine(site.alchemy_url()))
    app = duto.Pipeline(url=store_url, database=engine)

    @app.filter("in", transaction=True)
    def book(n: int, db):
        with suppress(KeyError), db.begin_nested():
            db.add(Line(id=99))
            db.flush()
            raise KeyError
        db.add(Line(id=n % 10))

    with worker(app, "book") as call:
        assert call(1) == [[]]
        assert "IntegrityError" in call(11)[0]
    assert site.sql("SELECT id FROM lines_booked") == [(1,)]
    assert site.count("duto_receipts") == 1


def test_what_happens_at_a_sessions_commit_is_inside_the_transaction(postgres_site, store_url):
    site = postgres_site
    site.sql("ALTER TABLE ledger ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED")
    app = duto.Pipeline(url=store_url, database=create_engine(site.alchemy_url()))

    @app.filter("in", transaction=True)
    def book(n: int, db):
        insert(db, n % 10)
        if n == 2:
            event.listen(db, "before_commit", lambda _: insert(db, 1))

    with worker(app, "book") as call:
        assert call(1) == [[]]
        for n in (11, 2):
            assert call(n)[0].startswith("sqlalchemy.exc.IntegrityError")
    assert (site.ledger(), site.count("duto_receipts")) == ([1], 1)


def test_a_connection_in_autocommit_mode_still_gets_a_transaction(site, store_url):
    mode = {"isolation_level": None} if site.kind == "sqlite" else {"autocommit": True}
    app = duto.Pipeline(url=store_url, database=lambda: site.connect(**mode))

    @app.filter("in", transaction=True)
    def book(n: int, *, db):
        insert(db, n)
        assert n == 1

    with worker(app, "book") as call:
        assert call(2) != call(1) == call(1) == [[]]
    assert site.ledger() == [1]


@pytest.mark.parametrize("library", LIBRARIES)
def test_while_the_database_refuses_no_attempt_is_spent(postgres_site, store_url, library):
    site, server = postgres_site, postgres_site.server
    app = duto.Pipeline(url=store_url, database=database_for(site, library))
    app.filter("in", transaction=True, name="book")(lambda n, db: insert(db, n) and None)
    cut = "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = %s"
    with worker(app, "book") as call:
        assert call(1) == [[]]
        server.sql(cut, site.name)
        assert call(2) == [[]]
        server.sql(f"ALTER DATABASE {site.name} ALLOW_CONNECTIONS false")
        server.sql(cut, site.name)
        assert "database is unavailable" in call(3)[0]
        assert call.outcomes[0].failure.verdict is Verdict.PAUSE
        server.sql(f"ALTER DATABASE {site.name} ALLOW_CONNECTIONS true")
        assert call(3) == [[]]
        site.sql("DROP TABLE duto_receipts")
        assert call(4) == [[]]
    assert site.ledger() == [1, 2, 3, 4]


def test_a_repeat_writes_its_blob_anew(sqlite_site, store_url, tmp_path):
    blobs = tmp_path / "blobs"
    app = duto.Pipeline(url=store_url, database=sqlite_site.connect, blobs=blobs)
    app.filter("in", to="out", transaction=True, name="grow")(lambda n: b"x" * 300_000)
    with worker(app, "grow") as call:
        for _ in range(2):
            with suppress(ValueError):  # Its body is empty.
                call(1)
            [blob] = [path for path in blobs.rglob("*") if path.is_file()]
            assert blob.name == call.outcomes[0].outputs[0].envelope.blob
            assert blob.stat().st_size == 300_000
            blob.unlink()


def test_a_plain_wrapper_around_an_async_filter_is_refused(sqlite_site, store_url):
    app = duto.Pipeline(url=store_url, database=sqlite_site.connect)

    class Later:
        def __await__(self):
            yield

    app.filter("in", transaction=True, name="book")(lambda n: Later())
    with worker(app, "book") as call:
        assert "async def" in call(1)[0]


def takes_db(n, *, db): ...


async def awaits(n): ...


@pytest.mark.parametrize(
    ("database", "code", "options", "words"),
    [
        (None, takes_db, {"transaction": True}, "has no database"),
        (print, takes_db, {}, "only with transaction=True"),
        (print, takes_db, {"transaction": "yes"}, "True or False"),
        (print, awaits, {"transaction": True, "concurrency": 2}, "block each other"),
        ("postgresql://u:secret@h/d", takes_db, {}, "was given a str.$"),
        (awaits, takes_db, {}, "is async"),
    ],
)
def test_what_cannot_work_is_refused(database, code, options, words):
    with pytest.raises(duto.UsageError, match=words):
        app = duto.Pipeline(database=database)
        app.filter("in", **options)(code)
        duto.testing.run(app, {})


def test_an_engine_with_no_transactions_is_refused(postgres_site, store_url):
    engine = create_engine(postgres_site.alchemy_url(), isolation_level="AUTOCOMMIT")
    app = duto.Pipeline(url=store_url, database=engine)
    app.filter("in", transaction=True)(takes_db)
    with worker(app, "takes_db") as call:
        assert "AUTOCOMMIT" in call(1)[0]


def test_sources_joins_and_collect_write_once_although_workers_die_after_their_commits(
    project, tmp_path
):
    site = Site("sqlite", tmp_path)
    project.write(
        f"""
        app = duto.Pipeline(database={site.connect_code})
        once = dict(transaction=True, backoff=0, workers=1)

        @app.around
        def die_after_the_first_commit(message):
            yield
            if not (flag := Path(duto.current().filter + ".died")).exists():
                flag.touch()
                os._exit(1)

        def write(db, n):
            db.execute("INSERT INTO ledger VALUES (?)", [n])
            note("calls", n)

        @app.source(to="wholes", **once)
        def poll(tick: duto.Tick[int], *, db):
            tick.cursor = (tick.cursor or 0) + 1
            write(db, tick.cursor)
            if tick.cursor < 2:
                tick.again()
            return tick.cursor * 10

        @app.filter("wholes", to="parts", workers=1, backoff=0)
        def split(n: int):
            yield from (n, n)

        @app.join("parts", of="wholes", to="sums", **once)
        def total(parts: list[int], db):
            write(db, sum(parts))
            return sum(parts)

        @app.collect("sums", to="out", size=2, wait=60, **once)
        def gather(batch: duto.Batch[int], *, db):
            write(db, sum(batch))
            return sum(batch)
        """
    )
    project.drain()
    assert len(list(tmp_path.glob("*.died"))) == 4
    assert site.ledger() == sorted(map(int, project.notes("calls"))) == [1, 2, 20, 40, 60]
    assert project.bodies("out") == [60]


def test_try_rolls_back(project, sqlite_site):
    project.write(
        f"""
        app = duto.Pipeline(database={sqlite_site.connect_code})

        @app.filter("in", to="out", transaction=True)
        def book(n: int, *, db):
            db.execute("INSERT INTO ledger VALUES (?)", [n])
            return db.execute("SELECT sum(n) + 1 FROM ledger").fetchone()[0]
        """
    )
    assert "42" in project.duto("try", "app.py", "book", 41).stdout
    assert sqlite_site.ledger() == []
