"""Putting a fixture on a server, and reading all that a store holds."""

import gzip
import json
from pathlib import Path

from duto.constraint import samples
from duto.model import history
from tests.conftest import SERVERS
from tests.formats.make import NAMESPACE

VERSIONS = sorted(path.parent.name for path in Path(__file__).parent.glob("*/ids.json"))
FILES = {"sqlite": "sqlite.db", "postgres": "postgres.sql", "redis": "redis.rdb"}


def load(version, name):
    """The fixture's bytes, and the ids of its messages."""
    folder = Path(__file__).with_name(version)
    ids = json.loads((folder / "ids.json").read_text())[name]
    return gzip.decompress((folder / f"{name}.gz").read_bytes()), ids


def restore(version, kind, folder, servers, own_servers):
    """Gives the store's URL, and the ids."""
    data, ids = load(version, FILES[kind])
    if kind == "sqlite":
        (folder / "duto.db").write_bytes(data)
        return f"sqlite:///{folder.as_posix()}/duto.db", ids
    if kind == "postgres":
        server = servers.shared("postgres")
        server.sql(f"DROP SCHEMA IF EXISTS {NAMESPACE} CASCADE")
        server.sql(data.decode())
        return f"{server.url()}?namespace={NAMESPACE}", ids
    (folder / "dump.rdb").write_bytes(data)
    server = own_servers.start(SERVERS["redis"], dir=folder, appendonly="no")
    return f"redis://127.0.0.1:{server.port}/0?namespace={NAMESPACE}", ids


def contents(store):
    pipes = store.pipes()
    return {
        "depths": store.depths(pipes),
        "waiting": {pipe: list(store.peek(pipe)) for pipe in pipes},
        "dead": {pipe: list(store.dead_letters(pipe)) for pipe in pipes},
        "groups": {pipe: store.open_groups(pipe, 100) for pipe in pipes},
        "tallies": store.tallies(),
        "values": {name: value.data for name, value in store.values([""]).items()},
        "journals": [list(store.journal(name)) for name in (history.JOURNAL, samples.JOURNAL)],
    }
