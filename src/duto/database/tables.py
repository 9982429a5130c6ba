"""Duto's three tables in the application's database, and the version of their format."""

from duto.database.links import Link
from duto.database.sql import MYSQL, POSTGRESQL, SQLITE, Dialect, Query, is_outage, summary
from duto.errors import UsageError

FORMAT = 1
NAMES = ("duto_receipts", "duto_outbox", "duto_state")

_TYPES = {
    POSTGRESQL: ("bytea", "bytea", "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", ""),
    # Without AUTOINCREMENT an id is used again, and a slow relay would delete another's row.
    SQLITE: ("blob", "blob", "integer PRIMARY KEY AUTOINCREMENT", ""),
    MYSQL: ("binary(16)", "longblob", "bigint AUTO_INCREMENT PRIMARY KEY", " ENGINE=InnoDB"),
}
_TRIES = 4

# PostgreSQL keeps a function's plans, even behind a pooler, and that halves what a receipt costs.
# Tables from a user's own migration work without these.
_FUNCTIONS = {
    "duto_take_1(bytea, bytea)": f"""
        INSERT INTO duto_receipts (id, owner, seen_at) VALUES ($1, $2, {POSTGRESQL.now})
        ON CONFLICT DO NOTHING;
        RETURN CASE WHEN FOUND THEN txid_current() END;""",
    "duto_complete_1(bytea, bytea, bigint)": """
        UPDATE duto_receipts SET outcome = $2 WHERE id = $1;
        RETURN 1 / (txid_current() = $3)::int;""",
}


def definitions(dialect: Dialect) -> list[Query]:
    """Each can be repeated. The last records the oldest format whose clients may use them."""
    digest, data, serial, options = _TYPES[dialect]
    columns = {
        "duto_receipts": f"id {digest} PRIMARY KEY, owner {digest} NOT NULL, "
        f"seen_at double precision NOT NULL, outcome {data}",
        "duto_outbox": f"id {serial}, pipeline {digest} NOT NULL, broker {digest} NOT NULL, "
        f"pipe varchar(80) NOT NULL, job {digest}, dedupe {digest} UNIQUE, "
        f"sent_at double precision NOT NULL, message {data} NOT NULL",
        "duto_state": "name varchar(80) PRIMARY KEY, value text NOT NULL",
    }
    version = dialect.insert_new.format(f"duto_state (name, value) VALUES ('format', '{FORMAT}')")
    creations = [f"CREATE TABLE IF NOT EXISTS {name} ({columns[name]}){options}" for name in NAMES]
    creations += [
        f"CREATE OR REPLACE FUNCTION {name} RETURNS bigint LANGUAGE plpgsql AS $$BEGIN{body} END$$"
        for name, body in (_FUNCTIONS.items() if dialect is POSTGRESQL else ())
    ]
    return [Query(statement) for statement in (*creations, version)]


def removals(dialect: Dialect) -> list[Query]:
    functions = _FUNCTIONS if dialect is POSTGRESQL else ()
    things = [*(("TABLE", name) for name in NAMES), *(("FUNCTION", name) for name in functions)]
    return [Query(f"DROP {kind} IF EXISTS {name}") for kind, name in things]


def have_functions(link: Link) -> bool:
    may_call = "SELECT has_function_privilege(to_regprocedure(?), 'EXECUTE')"
    return link.dialect is POSTGRESQL and all(
        link.execute(Query(may_call, [name])).rows[0][0] for name in _FUNCTIONS
    )


def exist(link: Link) -> bool:
    """Refuses those of a newer Duto."""
    if not all(link.execute(Query(link.dialect.has_table, [name])).rows for name in NAMES):
        return False
    version = read_state(link, "format") or str(FORMAT)
    if not version.isdecimal() or int(version) > FORMAT:
        raise UsageError(
            f"Duto's tables in the application's database were written by a newer Duto (format "
            f"{version}; this one reads up to {FORMAT}). Upgrade Duto to use them."
        )
    return True


def create(link: Link) -> None:
    """On a connection of Duto's own."""
    for tries_left in reversed(range(_TRIES)):  # Another process may be doing the same.
        try:
            for definition in definitions(link.dialect):
                link.execute(definition)
            link.connection.commit()
        except Exception as error:
            link.connection.rollback()
            if exist(link):
                return
            if not tries_left:
                if is_outage(error) and "denied" not in str(error):
                    raise
                raise UsageError(
                    f"Duto cannot create its tables in the application's database: "
                    f"{summary(error)}. Let its user create tables, or create {', '.join(NAMES)} "
                    "in a migration, as docs/database.md shows."
                ) from error
        else:
            return


def read_state(link: Link, name: str) -> str | None:
    rows = link.execute(Query("SELECT value FROM duto_state WHERE name = ?", [name])).rows
    return rows[0][0] if rows else None


def swap_state(link: Link, name: str, old: str | None, new: str) -> bool:
    """False if another process has changed it since `old` was read."""
    if old is None:
        insert = link.dialect.insert_new.format("duto_state (name, value) VALUES (?, ?)")
        return link.execute(Query(insert, [name, new])).changed > 0
    update = "UPDATE duto_state SET value = ? WHERE name = ? AND value = ?"
    return link.execute(Query(update, [new, name, old])).changed > 0
