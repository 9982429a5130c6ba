"""A project's own pipeline: `manage.py duto`, the ORM in filters, and sends inside `atomic`."""

import pytest

from tests.database.sites import Site
from tests.django.site import DjangoProject
from tests.project import eventually


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_sends_follow_atomic_blocks_and_filters_write_once(project, servers, kind):
    site = Site.on_shared(servers, kind, project.folder)
    django = DjangoProject(project, site)
    django.write(
        "pipeline",
        """
        app = duto.Pipeline(database="django")

        def die_once(n):
            if not (flag := Path(f"died-{n}")).exists():
                flag.touch()
                os._exit(1)

        @app.filter("in", to="next", transaction=True, workers=1, backoff=0, attempts=2)
        def book(n: int):
            Line.objects.create(n=n)
            if n == 1:
                transaction.on_commit(lambda: die_once(n))
            if n == 3:
                transaction.commit()
            if n == 4:
                try:
                    Line.objects.create(n=None)
                except django.db.IntegrityError:
                    pass
            return n + 100

        @app.filter("next", transaction=True, workers=1, concurrency=3, attempts=1)
        async def book_again(n: int):
            await Line.objects.acreate(n=n)
            await asyncio.sleep(0.01)
            assert n != 105
        """,
    )
    django.script(
        """
        from contextlib import suppress
        from asgiref.sync import async_to_sync
        from django.core.management import call_command
        from shop.pipeline import app

        call_command("migrate", "duto", verbosity=0)
        assert "duto_receipts" in connection.introspection.table_names()
        pipe = app.pipe("in")
        with transaction.atomic():
            pipe.send(1, connection=connection)
            with suppress(KeyError), transaction.atomic():
                pipe.send(-1, connection=connection)
                async_to_sync(pipe.asend)(-2, connection=connection)
                raise KeyError
            with transaction.atomic():
                pipe.send_many([2, 3, 4], connection=django.db.connections["default"])
        asyncio.run(pipe.asend(5, connection=connection))
        """
    )
    django.manage("duto", "run", "--lease", "5", "shop.pipeline", "--drain", code=3)
    assert site.ledger() == [1, 2, 5, 101, 102]
    errors = {letter.body: letter.error for letter in project.app.pipe("in").dead()}
    assert errors.keys() == {3, 4}
    assert "commits a transaction itself" in errors[3]
    assert "nothing was written" in errors[4]


def test_workers_of_app_start_recover_when_the_database_drops_them(project, servers):
    site = Site.on_shared(servers, "postgres", project.folder)
    django = DjangoProject(project, site, 'DATABASES["default"]["CONN_MAX_AGE"] = None')
    django.write(
        "pipeline",
        """
        app = duto.Pipeline()

        @app.filter("in", workers=1, attempts=2, backoff=0)
        def book(n: int):
            Line.objects.create(n=n)
        """,
    )
    program = "from shop.pipeline import app; app.start().wait()"
    project.spawn("shell", "-c", program, program=["manage.py"])
    project.send("in", [0])
    eventually(site.ledger)
    site.server.sql(
        "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = %s", site.name
    )
    project.send("in", range(1, 20))
    eventually(lambda: site.ledger() == [*range(20)] or list(project.app.pipe("in").dead()))
    assert site.ledger() == [*range(20)]


def test_a_test_case_sees_its_own_sends_and_its_filters_see_its_rows(project):
    django = DjangoProject(project, Site("sqlite", project.folder))
    django.write(
        "tests",
        """
        from contextlib import suppress
        from django.test import TestCase, TransactionTestCase
        import duto.testing

        app = duto.Pipeline(database="django")
        pipe = app.pipe("in")

        @app.filter("in", to="next", transaction=True, attempts=2)
        def book(n: int):
            Line.objects.create(n=n)
            assert n != 2
            return n

        @app.filter("next", to="out", transaction=True, concurrency=2)
        async def count(n: int):
            await Line.objects.acreate(n=n + 100)
            return await Line.objects.acount()

        @tasks.task
        def add(n):
            Line.objects.create(n=n)
            return n

        class Cases:
            def test_a_pipeline(self):
                box = self.enterContext(duto.testing.sandbox(app))
                Line.objects.create(n=0)
                with transaction.atomic():
                    job = pipe.submit(1, reply="out", delay=9000, connection=connection)
                    with suppress(KeyError), transaction.atomic():
                        pipe.send(-1, connection=connection)
                        raise KeyError
                    assert box.sent("in") == []
                pipe.send(2, connection=connection)
                assert box.sent("in") == [1, 2]
                assert [letter.body for letter in box.drain().dead] == [2]
                assert job.result(0) == 3
                assert sorted(line.n for line in Line.objects.all()) == [0, 1, 101]

            def test_a_task(self):
                with duto.testing.sandbox(tasks.default_task_backend.pipeline) as box:
                    result = add.enqueue(7)
                    result.refresh()
                    assert result.status == "READY"
                    box.drain()
                    result.refresh()
                assert result.return_value == Line.objects.get().n == 7

        class Wrapped(Cases, TestCase): ...

        class Committing(Cases, TransactionTestCase): ...
        """,
    )
    assert "Ran 4 tests" in django.manage("test").stderr
    assert not (project.folder / "duto.db").exists()
