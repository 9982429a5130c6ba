"""Write a released format's fixtures, with that release's code: `python -m tests.formats.make v1`.

The folder's fill.py does the writing, and tests/release has the release's source. RabbitMQ and
Azure have no dump, so their tests run fill.py each time.
"""

import gzip
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import apsw
import redis

from tests.conftest import SERVERS, TESTS, Servers
from tests.release.source import ReleasedProject, unpack

PIPELINE = Path(__file__).with_name("pipeline.py").read_text()
# Tracebacks name their file.
ANONYMOUS = """
for function in (capitalise, record):
    function.__code__ = function.__code__.replace(co_filename="app.py")
"""
NAMESPACE = "fixture"
LARGE = b"a large body " * 30_000
LEASE_SECONDS = 2


def fill(version, kind, project):
    """Gives the ids, and the name of the blob if there is one."""
    (project.folder / "app.py").write_text(PIPELINE + ANONYMOUS)
    ids = json.loads(project.python(TESTS / "formats" / version / "fill.py", kind).stdout)
    for blob in project.folder.glob("blobs/*"):
        assert blob.read_bytes() == LARGE
        ids["blob"] = blob.name
    return ids


def sqlite(server, folder, filled):
    path = folder / "duto.db"
    ids = filled("store", f"sqlite:///{path}")
    # With no free pages, which could hold what was deleted.
    with closing(apsw.Connection(str(path))) as database:
        database.execute("VACUUM INTO ?", (f"{path}.copy",))
    return ids, Path(f"{path}.copy").read_bytes()


def postgres(server, folder, filled):
    ids = filled("store", f"{server.url()}?namespace={NAMESPACE}")
    command = [server.tool("pg_dump"), "--no-owner", "--inserts", "-n", NAMESPACE, server.url()]
    dump = subprocess.run(command, capture_output=True, check=True).stdout
    # Less the lines that only psql, or only a newer server, understands.
    return ids, re.sub(rb"(?m)^(\\(un)?restrict|-- Dumped|SET transaction_timeout).*\n", b"", dump)


def redis_(server, folder, filled):
    ids = filled("store", f"redis://127.0.0.1:{server.port}/0?namespace={NAMESPACE}")
    with redis.Redis("127.0.0.1", server.port) as client:
        client.config_set("rdbcompression", "no")
        client.save()
    return ids, (server.folder / "dump.rdb").read_bytes()


def msmq(server, folder, filled):
    shutil.copy(TESTS / "brokers/transports/msmq/standin.py", folder)
    ids = filled("msmq", "msmq://.")
    return ids, json.dumps(ids.pop("queues")).encode()


MAKERS = {
    "sqlite.db": ("sqlite", sqlite),
    "postgres.sql": ("postgres", postgres),
    "redis.rdb": ("redis", redis_),
    "msmq.json": ("sqlite", msmq),
}


def make(version, kind, maker, folder):
    source = unpack(TESTS / "release" / version, folder / "release")

    def filled(kind, url):
        with ReleasedProject(folder, url, source) as project:
            ids = fill(version, kind, project)
        time.sleep(LEASE_SECONDS)
        return ids

    with closing(Servers()) as servers:
        return maker(servers.start(SERVERS[kind]), folder, filled)


def main(version):
    target, all_ids = TESTS / "formats" / version, {}
    for name, (kind, maker) in MAKERS.items():
        with tempfile.TemporaryDirectory() as folder:
            all_ids[name], data = make(version, kind, maker, Path(folder))
        for private in (folder, str(Path.cwd()), sys.prefix, socket.gethostname()):
            for form in (private.encode(), private.encode().hex().encode()):
                assert form not in data, f"{name} holds {private}"
        (target / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))
    (target / "ids.json").write_text(json.dumps(all_ids, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
