"""Writes to the application's own PostgreSQL: `transaction=True`, and Django's tasks.

Every contender commits one insert for each message, in one worker. The exception is "by default",
where Duto chooses its workers. A rate is taken from the times of the first and the last row, so no
start-up counts. Contenders take turns, and a ratio is the median of the runs' own ratios.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import psycopg

from benchmarks import options as command_line
from benchmarks.peers.servers import empty_url, serving
from benchmarks.table import heading, row
from tests.servers.postgres import PASSWORD, USER

MESSAGES = 5000
LEDGER = (
    "CREATE TABLE ledger (id serial PRIMARY KEY, n int, at timestamptz DEFAULT clock_timestamp())"
)

PRELUDE = """
import os
import sys

URL, COUNT = os.environ["DATABASE"], int(os.environ["COUNT"])
ALCHEMY_URL = URL.replace("postgresql", "postgresql+psycopg")
"""
PSYCOPG = """
import psycopg

database = lambda: psycopg.connect(URL)


def insert(n, db):
    db.execute("INSERT INTO ledger (n) VALUES (%s)", [n])


def bare():
    with database() as db:
        for n in range(COUNT):
            insert(n, db)
            db.commit()
"""
SQLALCHEMY = """
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

database = create_engine(ALCHEMY_URL)


class Base(DeclarativeBase):
    pass


class Line(Base):
    __tablename__ = "ledger"
    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int]


def insert(n, db):
    db.add(Line(n=n))


def bare():
    for n in range(COUNT):
        with Session(database) as db, db.begin():
            insert(n, db)
"""
DJANGO = """
import django

django.setup()

from django.db import transaction
from shop.models import Line

database = "django"


def insert(n, db):
    Line.objects.create(n=n)


def bare():
    for n in range(COUNT):
        with transaction.atomic():
            insert(n, None)
"""
BARE = "bare()"
DUTO = """
import duto

app = duto.Pipeline(database=database)


@app.filter("in", to="out", transaction=True, workers={workers})
def book(n: int, *, db):
    insert(n, db)
    return n


if __name__ == "__main__":
    app.pipe("in").send_many(range(COUNT))
    app.run(drain=True)
"""
DBOS = """
from dbos import DBOS, SQLAlchemyDatasource

DBOS(config={{"name": "bench", "system_database_url": URL, "log_level": "WARNING"}})
source = SQLAlchemyDatasource.create(URL)


@source.transaction(isolation_level="READ COMMITTED")
def book(n):
    insert(n, source.sql_session())


@DBOS.workflow()
def book_all(numbers):
    for n in numbers:
        book(n)


DBOS.launch()
for start in range(0, COUNT, {each}):
    book_all(range(start, min(start + {each}, COUNT)))
DBOS.destroy()
"""
SETTINGS = """
import os

SECRET_KEY = "-"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {{"default": {database!r}}}
DATABASES["default"]["CONN_MAX_AGE"] = eval(os.environ.get("MAX_AGE", "None"))
INSTALLED_APPS = ["django_tasks", "django_tasks_db", "duto.django", "shop"]
TASKS = {{"default": {{"BACKEND": os.environ.get("BACKEND", "duto.django.Backend")}}}}
if "duto" in TASKS["default"]["BACKEND"]:
    TASKS["default"]["OPTIONS"] = {{"workers": 1}}
LOGGING = {{"version": 1, "loggers": {{"django_tasks": {{"level": "WARNING"}}}}}}
"""
MODELS = """
from django.db import models
from django_tasks import task


class Line(models.Model):
    n = models.IntegerField()

    class Meta:
        db_table, managed = "ledger", False


@task
def book(n):
    Line.objects.create(n=n)
"""
ENQUEUE = """
import time

import django

django.setup()

from shop.models import book

book.enqueue(0)
began = time.perf_counter()
for n in range(1, COUNT):
    book.enqueue(n)
print((COUNT - 1) / (time.perf_counter() - began))
"""
WORKERS = {
    "django_tasks_db.DatabaseBackend": ("db_worker", "--batch", "--no-startup-delay", "-v0"),
    "duto.django.Backend": ("duto", "run", "--drain"),
}


class Bench:
    """One measurement's folder, and its empty database, which holds Duto's store too."""

    def __init__(self, server, folder, count, **variables):
        self._url, self._folder, self._count = empty_url("postgres", server), Path(folder), count
        self._environment = os.environ | variables
        self._environment |= {"DATABASE": self._url, "DUTO_URL": self._url, "COUNT": str(count)}
        self._environment["DJANGO_SETTINGS_MODULE"] = "settings"
        with psycopg.connect(self._url) as connection:
            connection.execute(LEDGER)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "bench", "USER": USER}
        database |= {"PASSWORD": PASSWORD, "HOST": "127.0.0.1", "PORT": server.port}
        (self._folder / "shop").mkdir(exist_ok=True)
        (self._folder / "shop" / "models.py").write_text(MODELS)
        (self._folder / "settings.py").write_text(SETTINGS.format(database=database))

    def python(self, *arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=self._folder, env=self._environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr[-3000:]}")
        return done.stdout

    def script(self, code):
        (self._folder / "contender.py").write_text(PRELUDE + code)
        return self.python("contender.py")

    def rate(self):
        with psycopg.connect(self._url) as connection:
            query = "SELECT count(*), count(DISTINCT n), max(at) - min(at) FROM ledger"
            [(rows, distinct, span)] = connection.execute(query)
        if not rows == distinct == self._count:
            sys.exit(
                f"{self._count:,} messages wrote {rows:,} rows, {distinct:,} of them distinct."
            )
        return (rows - 1) / span.total_seconds()


def rates(server, options, contenders):
    """Each contender's rate in each run."""
    found = {name: [] for name in contenders}
    for _ in range(options.runs):
        for name, (code, count) in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                bench = Bench(server, folder, max(2, options.scaled(count)))
                bench.script(code)
                found[name].append(bench.rate())
    return found


def ratio(ours, theirs):
    return median(one / other for one, other in zip(ours, theirs, strict=True))


def duto(workers):
    return DUTO.format(workers=workers)


def against_bare_loop(server, options):
    heading("Library", "Bare loop, a second", "One worker", "Of the loop", "By default", "Of it")
    for name, library in (("psycopg", PSYCOPG), ("SQLAlchemy", SQLALCHEMY), ("Django", DJANGO)):
        contenders = {
            "bare": (library + BARE, MESSAGES),
            "one": (library + duto(workers=1), MESSAGES),
            "automatic": (library + duto(workers=None), 3 * MESSAGES),
        }
        found = rates(server, options, contenders)
        cells = [f"{median(found['bare']):,.0f}"]
        for kind in ("one", "automatic"):
            cells += [f"{median(found[kind]):,.0f}", f"{ratio(found[kind], found['bare']):.0%}"]
        row(name, *cells)


def against_dbos(server, options):
    contenders = {
        "Duto": (SQLALCHEMY + duto(workers=1), MESSAGES),
        "DBOS, a workflow for each": (SQLALCHEMY + DBOS.format(each=1), MESSAGES // 5),
        "DBOS, all in one workflow": (SQLALCHEMY + DBOS.format(each=10**9), MESSAGES // 2),
    }
    found = rates(server, options, contenders)
    heading("Through SQLAlchemy", "Transactions a second", "Duto's lead")
    for name, own in found.items():
        row(name, f"{median(own):,.0f}", f"{ratio(found['Duto'], own):.2f}")


def against_django_tasks(server, options):
    heading("CONN_MAX_AGE", "Tasks a second", "Database backend", "Duto", "Duto's lead")
    for age, count in (("None", MESSAGES // 3), ("0", MESSAGES // 15)):
        found = {backend: {"enqueued": [], "run": [], "both": []} for backend in WORKERS}
        for _ in range(options.runs):
            for backend, worker in WORKERS.items():
                with tempfile.TemporaryDirectory() as folder:
                    size = max(2, options.scaled(count))
                    bench = Bench(server, folder, size, BACKEND=backend, MAX_AGE=age)
                    bench.python("-m", "django", "migrate")
                    enqueued = float(bench.script(ENQUEUE))
                    bench.python("-m", "django", *worker)
                    run = bench.rate()
                figures = enqueued, run, 1 / (1 / enqueued + 1 / run)
                for series, figure in zip(found[backend].values(), figures, strict=True):
                    series.append(figure)
        theirs, ours = found.values()
        for what in ours:
            cells = f"{median(theirs[what]):,.0f}", f"{median(ours[what]):,.0f}"
            row(age, what, *cells, f"{ratio(ours[what], theirs[what]):.2f}")


CASES = {"bare": against_bare_loop, "dbos": against_dbos, "tasks": against_django_tasks}


def main():
    options = command_line.parse(__doc__, cases=CASES)
    with serving("postgres") as server:
        for case in options.cases:
            CASES[case](server, options)


if __name__ == "__main__":
    main()
