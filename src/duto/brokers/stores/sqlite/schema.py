"""The stored format. A released migration never changes: add another."""

from collections.abc import Callable
from enum import IntEnum

import apsw

APPLICATION_ID = 0x4475746F  # "Duto"


class State(IntEnum):
    """Where a message is. Each state gives `queue.place` its own meaning."""

    READY = 0  # minus the priority
    DELAYED = 1  # the millisecond at which it is due
    HELD = 2  # 0
    IN_FLIGHT = 3  # the lease's number
    DEAD = 4  # 0


READY, DELAYED, HELD, IN_FLIGHT, DEAD = map(int, State)

MIGRATIONS = [
    """
    CREATE TABLE pipes (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        ordered INTEGER NOT NULL DEFAULT 0,
        rate_spent_until REAL NOT NULL DEFAULT 0,
        processed INTEGER NOT NULL DEFAULT 0,
        dropped INTEGER NOT NULL DEFAULT 0,
        failed INTEGER NOT NULL DEFAULT 0
    );
    -- Apart from the queue, so that a change of state never rewrites a large body.
    CREATE TABLE messages (seq INTEGER PRIMARY KEY, envelope BLOB NOT NULL);
    CREATE TABLE queue (
        pipe INTEGER NOT NULL,
        state INTEGER NOT NULL,
        place INTEGER NOT NULL,
        seq INTEGER NOT NULL,
        priority INTEGER NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0,
        strikes INTEGER NOT NULL DEFAULT 0,
        alone INTEGER NOT NULL DEFAULT 0,
        due INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (pipe, state, place, seq)
    ) WITHOUT ROWID;
    CREATE TABLE deaths (
        seq INTEGER PRIMARY KEY,
        died_at REAL NOT NULL,
        error TEXT NOT NULL,
        traceback TEXT NOT NULL
    );
    CREATE TABLE keyed (
        pipe INTEGER NOT NULL,
        key TEXT NOT NULL,
        seq INTEGER NOT NULL,
        PRIMARY KEY (pipe, key, seq)
    ) WITHOUT ROWID;
    CREATE TABLE groups (
        id TEXT PRIMARY KEY,
        pipe TEXT NOT NULL,
        trace TEXT NOT NULL,
        opened_at REAL NOT NULL,
        pending INTEGER NOT NULL DEFAULT 0
    ) WITHOUT ROWID;
    CREATE INDEX groups_by_age ON groups (pipe, opened_at);
    -- The row with no path is the message that waits to call the join.
    CREATE TABLE parts (group_id TEXT NOT NULL, path BLOB, envelope BLOB NOT NULL);
    CREATE INDEX parts_by_path ON parts (group_id, path);
    -- Dedupe keys, and receipts for hops from other brokers.
    CREATE TABLE seen (
        scope TEXT NOT NULL,
        key TEXT NOT NULL,
        id TEXT NOT NULL,
        expires_at REAL NOT NULL,
        PRIMARY KEY (scope, key)
    ) WITHOUT ROWID;
    CREATE INDEX seen_by_expiry ON seen (expires_at);
    CREATE TABLE leases (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        is_runner INTEGER NOT NULL,
        machine TEXT NOT NULL,
        pid INTEGER NOT NULL,
        expires_at REAL NOT NULL,
        round INTEGER NOT NULL DEFAULT 0,
        last_claimed BLOB,  -- a JSON array: what that round claimed, in case it is repeated
        note BLOB
    );
    CREATE TABLE records (name TEXT PRIMARY KEY, value BLOB NOT NULL);
    -- `position` counts the journal's bytes up to the end of the entry.
    CREATE TABLE journals (
        name TEXT NOT NULL,
        position INTEGER NOT NULL,
        written_at REAL NOT NULL,
        data BLOB NOT NULL,
        UNIQUE (name, position)
    );
    """,
    """
    CREATE TABLE format (oldest_writer INTEGER NOT NULL);
    INSERT INTO format VALUES (2);
    ALTER TABLE pipes RENAME TO pipe_state;
    ALTER TABLE pipe_state ADD load INTEGER NOT NULL DEFAULT 0;  -- its messages that are not dead
    ALTER TABLE queue ADD count INTEGER NOT NULL DEFAULT 1;  -- over 1 for a bundle
    ALTER TABLE queue ADD is_retry INTEGER NOT NULL DEFAULT 0;  -- its delay follows a claim
    UPDATE queue SET is_retry = 1 WHERE due AND attempts;
    ALTER TABLE queue ADD debounced TEXT;  -- its key, for as long as it may be replaced
    ALTER TABLE queue ADD debounced_since REAL;
    CREATE INDEX queue_debounced ON queue (pipe, debounced) WHERE debounced NOT NULL;
    -- Fair pipes. See lanes.py.
    ALTER TABLE pipe_state ADD fair INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE pipe_state ADD last_turn INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE queue ADD lane TEXT;
    CREATE INDEX queue_by_lane ON queue (pipe, lane, state, place, seq) WHERE lane NOT NULL;
    CREATE TABLE lanes (
        pipe INTEGER NOT NULL,
        name TEXT NOT NULL,
        state INTEGER NOT NULL,
        place REAL NOT NULL,
        turn INTEGER NOT NULL DEFAULT 0,
        most INTEGER,  -- the limit for each key at that turn
        spent_until REAL NOT NULL DEFAULT 0,
        PRIMARY KEY (pipe, name)
    ) WITHOUT ROWID;
    CREATE INDEX lanes_in_line ON lanes (pipe, state, place);
    ALTER TABLE parts ADD count INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE records RENAME TO named_values;
    ALTER TABLE named_values ADD count INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE named_values ADD version INTEGER NOT NULL DEFAULT 1;
    ALTER TABLE named_values ADD expires_at REAL NOT NULL DEFAULT 9e999;
    CREATE INDEX named_values_by_expiry ON named_values (expires_at);
    -- A job's replies are rows of `parts`. Until it ends, it expires at infinity.
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        keep REAL NOT NULL,
        pending INTEGER NOT NULL DEFAULT 1,
        fault TEXT NOT NULL DEFAULT '',
        progress TEXT NOT NULL DEFAULT '',
        expires_at REAL NOT NULL DEFAULT 9e999
    ) WITHOUT ROWID;
    CREATE INDEX jobs_by_expiry ON jobs (expires_at) WHERE expires_at < 9e999;
    CREATE TABLE job_deaths (
        seq INTEGER NOT NULL,
        job TEXT NOT NULL,
        pipe TEXT NOT NULL,
        PRIMARY KEY (seq, job)
    ) WITHOUT ROWID;
    CREATE INDEX job_deaths_by_job ON job_deaths (job);
    CREATE TRIGGER forget_job_death AFTER DELETE ON deaths
    BEGIN DELETE FROM job_deaths WHERE seq = old.seq; END;
    -- A client of format 1 checks the format only as it connects. These fail its next step.
    CREATE VIEW pipes AS SELECT * FROM "a newer Duto upgraded this store. Upgrade Duto here too";
    CREATE VIEW records AS SELECT * FROM pipes;
    """,
]


def migrate(db: apsw.Connection, found: int, progress: Callable[[int, int], None]) -> None:
    """Inside the caller's transaction, so a kill at any point leaves the older format."""
    for migration in MIGRATIONS[found:]:
        db.execute(migration)
    done, total = 0, db.execute("SELECT count(*) FROM queue").get
    for (pipe,) in list(db.execute("SELECT id FROM pipe_state")):
        progress(done, total)
        count, load = db.execute(
            f"SELECT count(*), total(count * (state != {State.DEAD})) FROM queue WHERE pipe = ?",
            (pipe,),
        ).get
        db.execute("UPDATE pipe_state SET load = ? WHERE id = ?", (load, pipe))
        done += count
    progress(done, total)
    db.pragma("application_id", APPLICATION_ID)
    db.pragma("user_version", len(MIGRATIONS))
