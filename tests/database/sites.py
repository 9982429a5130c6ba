"""An application's database with one table, `ledger`, and the ways to reach it."""

import sqlite3
import time
import uuid
from contextlib import closing

from tests.servers.mariadb import MariaDB

KINDS = ("sqlite", "postgres", "mariadb")


class Site:
    def __init__(self, kind, folder, server=None):
        self.kind, self.server = kind, server
        if kind == "sqlite":
            self.name = (folder / "shop.sqlite3").as_posix()
            self.sql("PRAGMA journal_mode = WAL")
        elif kind == "postgres":
            self.name = f"shop_{uuid.uuid4().hex}"
            server.sql(f"CREATE DATABASE {self.name}")
        else:
            self.name = server.new_database()
        self.sql("CREATE TABLE ledger (n integer NOT NULL)")

    @classmethod
    def on_shared(cls, servers, kind, folder):
        if kind == "mariadb":
            if kind not in servers._shared:
                servers._shared[kind] = servers.start(MariaDB)
            return cls(kind, folder, servers._shared[kind])
        return cls(kind, folder, None if kind == "sqlite" else servers.shared(kind))

    def connect(self, **options):
        if self.kind == "sqlite":
            return sqlite3.connect(self.name, timeout=60, **options)
        if self.kind == "mariadb":
            return self.server.connect(database=self.name, **options)
        import psycopg

        return psycopg.connect(self.server.url(self.name), **options)

    @property
    def connect_code(self):
        """A function for `database=`, as a program would write it."""
        if self.kind == "sqlite":
            return f"lambda: __import__('sqlite3').connect({self.name!r}, timeout=60)"
        if self.kind == "postgres":
            return f"lambda: __import__('psycopg').connect({self.server.url(self.name)!r})"
        options = f"host='127.0.0.1', port={self.server.port}, database={self.name!r}"
        return f"lambda: __import__('pymysql').connect({options})"

    def alchemy_url(self, *, is_async=False):
        if self.kind == "sqlite":
            return f"sqlite{'+aiosqlite' * is_async}:///{self.name}"
        if self.kind == "postgres":
            scheme = "postgresql+asyncpg" if is_async else "postgresql+psycopg"
            return self.server.url(self.name).replace("postgresql", scheme)
        driver = "aiomysql" if is_async else "pymysql"
        return f"mysql+{driver}://root@127.0.0.1:{self.server.port}/{self.name}"

    @property
    def django(self):
        """An entry of DATABASES."""
        if self.kind == "sqlite":
            options = {"transaction_mode": "IMMEDIATE", "timeout": 60}
            return {"ENGINE": "django.db.backends.sqlite3", "NAME": self.name, "OPTIONS": options}
        place = {"NAME": self.name, "HOST": "127.0.0.1", "PORT": self.server.port}
        if self.kind == "mariadb":
            return {"ENGINE": "django.db.backends.mysql", "USER": "root", **place}
        from tests.servers.postgres import PASSWORD, USER

        login = {"USER": USER, "PASSWORD": PASSWORD}
        return {"ENGINE": "django.db.backends.postgresql", **login, **place}

    def sql(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            rows = list(cursor.fetchall()) if cursor.description else None
            connection.commit()
        return rows

    def has_waiter(self):
        """Whether a statement waits for a lock. SQLite does not tell, so there it is a guess."""
        if self.kind == "postgres":
            return self.sql("SELECT 1 FROM pg_locks WHERE NOT granted")
        if self.kind == "mariadb":
            return self.sql("SHOW STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0"
        time.sleep(0.1)
        return True

    def ledger(self):
        return [n for (n,) in self.sql("SELECT n FROM ledger ORDER BY n")]

    def count(self, table):
        return self.sql(f"SELECT count(*) FROM {table}")[0][0]
