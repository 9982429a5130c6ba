"""The connection to the file: opening, locking and surviving `fork()`."""

import logging
import os
import random
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import apsw

from duto.brokers.interface import FORMAT, refuse_if_newer
from duto.brokers.stores.sqlite.schema import APPLICATION_ID, migrate
from duto.errors import BrokerError, BrokerUnavailable, DutoError, UsageError, descriptor_shortage
from duto.system import clock

log = logging.getLogger("duto")

LOCK_NOTICE_SECONDS = 3.0
LOCK_PATIENCE_SECONDS = 30.0
_PASSING_FAULTS = (apsw.FullError, apsw.IOError, apsw.ProtocolError, apsw.NoMemError)
_jitter = random.SystemRandom().uniform  # Users' code may seed the shared generator.


class Database:
    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self._create = create
        self._connection: apsw.Connection | None = None
        self._syncs = True
        self._version_seen = 0
        self._in_use = threading.RLock()
        with _registry_lock:
            _databases.add(self)

    @contextmanager
    def transaction(
        self, *, write: bool, sync: bool = True
    ) -> Iterator[tuple[apsw.Connection, int]]:
        """Gives the format too, since another process may upgrade the file at any time."""
        with self._in_use:
            try:
                connection = self._connection or self._connect()
                if write and sync != self._syncs:
                    # Whoever holds an unsynced claim is on this machine, so a power cut ends it.
                    connection.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                    self._syncs = sync
                with _transaction(connection, write=write):
                    yield connection, self._format(connection)
            except apsw.Error as error:
                self.close()
                raise self._explain(error) from error

    def changed(self) -> bool:
        """Whether another connection has committed since the last call."""
        with self._in_use, suppress(apsw.Error):
            if self._connection is not None:
                before = self._version_seen
                self._version_seen = self._connection.execute("PRAGMA data_version").get
                return bool(self._version_seen != before)
        return False

    def close(self) -> None:
        with self._in_use:
            if self._connection is not None:
                self._connection.close(force=True)
                self._connection = None

    def _connect(self) -> apsw.Connection:
        if not self._create and not self.path.exists():
            raise self._missing()
        connection = apsw.Connection(str(self.path))
        try:
            connection.set_busy_handler(_LockWaiter(self.path))
            # Checked before anything is written, so that a stranger's file stays untouched.
            with _transaction(connection, write=False):
                is_new = self._is_new(connection)
            if is_new and not self._create:
                raise self._missing()
            _use_wal(connection)
            connection.execute(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY;"
                "PRAGMA cache_size = -16000; PRAGMA journal_size_limit = 67108864;"
                # Most pages of a busy pipe are rewritten before a checkpoint this late.
                "PRAGMA wal_autocheckpoint = 8000"
            ).fetchall()
            if is_new:
                with _transaction(connection, write=True):
                    if self._is_new(connection):  # Another process may have got there first.
                        migrate(connection, 0, lambda done, total: None)
        except BaseException:
            connection.close(force=True)
            raise
        self._connection, self._syncs = connection, True
        return connection

    def _is_new(self, connection: apsw.Connection) -> bool:
        owner = connection.execute("PRAGMA application_id").get
        if owner == APPLICATION_ID:
            return False
        if owner or connection.execute("SELECT count(*) FROM sqlite_schema").get:
            raise self._foreign()
        return True

    def _format(self, connection: apsw.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").get
        if version > FORMAT:
            oldest_writer = version
            if connection.table_exists("main", "format"):
                oldest_writer = connection.execute("SELECT oldest_writer FROM format").get
            refuse_if_newer(str(self.path), version, oldest_writer)
        return version

    def _missing(self) -> UsageError:
        return UsageError(
            f"There is no Duto store at {self.path}. Check --url or DUTO_URL; "
            "`duto send` and `duto run` create one."
        )

    def _foreign(self) -> UsageError:
        return UsageError(
            f"{self.path} is not a Duto store, so it was left as it is. "
            "Point --url or DUTO_URL at another file."
        )

    def _explain(self, error: apsw.Error) -> DutoError:
        if isinstance(error, apsw.NotADBError):
            return self._foreign()
        if isinstance(error, apsw.CantOpenError) and descriptor_shortage():
            return BrokerError(f"Cannot open {self.path}.")  # The error adds the cause.
        if isinstance(error, apsw.CantOpenError | apsw.ReadOnlyError | apsw.PermissionsError):
            return UsageError(
                f"Cannot open {self.path} for writing. Check that it is a file, and that its "
                "folder exists and may be written to."
            )
        if isinstance(error, apsw.BusyError):
            return BrokerUnavailable(
                f"{self.path} is locked by another process. End or resume that process."
            )
        if isinstance(error, _PASSING_FAULTS):
            return BrokerUnavailable(f"Cannot write {self.path}: {error}. Check the disk's space.")
        if isinstance(error, apsw.CorruptError):
            return BrokerError(f"{self.path} is damaged ({error}). Restore it from a backup.")
        return BrokerError(
            f"SQLite refused a step on {self.path} ({error}), and nothing was changed. Unless "
            "another program altered its tables, this is a fault in Duto: please report it."
        )


@contextmanager
def _transaction(connection: apsw.Connection, *, write: bool) -> Iterator[None]:
    try:
        connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def _use_wal(connection: apsw.Connection) -> None:
    # This switch can answer "busy" without calling the busy handler, when processes race to it.
    deadline = clock.now() + LOCK_PATIENCE_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except apsw.BusyError:
            if clock.now() > deadline:
                raise
            clock.sleep(_jitter(0.001, 0.01))


class _LockWaiter:
    """Polls faster than SQLite's own handler, which a busy runner would starve."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._since = 0.0
        self._said = False

    def __call__(self, tries: int) -> bool:
        if tries == 0:
            self._since, self._said = clock.now(), False
        waited = clock.now() - self._since
        if waited > LOCK_NOTICE_SECONDS and not self._said:
            self._said = True
            log.warning("Waiting for %s, which another process has locked.", self._path)
        longest = min(0.0003 + waited / 10, 0.002)
        clock.sleep(_jitter(0.1, 1) * longest if waited < LOCK_NOTICE_SECONDS else 0.02)
        return waited < LOCK_PATIENCE_SECONDS


# A child inherits SQLite's memory of file locks but not the locks themselves, which can corrupt
# the file even through a new connection. So none is open across a fork; each reopens on next use.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_registry_lock = threading.Lock()
_closed_for_fork: list[Database] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for database in _databases:
        database._in_use.acquire()
        database.close()
        _closed_for_fork.append(database)


def _after_fork() -> None:
    while _closed_for_fork:
        _closed_for_fork.pop()._in_use.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
