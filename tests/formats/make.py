"""Write the fixtures of the current formats: `python -m tests.formats.make FOLDER`.

A released format's fixtures are never made again. A new format gets a new folder.
"""

import gzip
import json
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import apsw
import pika
import redis
from azure.storage.queue import QueueClient

import duto
from duto.brokers import open_broker
from duto.brokers.transports.azure.address import Address
from duto.model.records import Claim, Death, Lease, Round, Settlement
from tests.conftest import SERVERS, Servers
from tests.project import Project

PIPELINE = Path(__file__).with_name("pipeline.py").read_text()
# Samples name their host, and tracebacks their file.
ANONYMOUS = """
import socket

socket.gethostname = lambda: "host"
for function in (capitalise, record):
    function.__code__ = function.__code__.replace(co_filename="app.py")
"""
NAMESPACE = "fixture"
LARGE = b"a large body " * 30_000
SETTINGS = {"key": "k", "headers": {"from": "the past"}}


def fill_store(url, folder):
    """Finished, dead, held and parked work, and then what no runner has seen."""
    with Project(folder, url) as project:
        (folder / "app.py").write_text(PIPELINE + ANONYMOUS)
        orders, events = project.app.pipe("orders"), project.app.pipe("events")
        ids = {"done": orders.send("done"), "parked": orders.send("axb")}
        events.send_many(duto.Message(event, key="k") for event in ("first", "second", "third"))
        project.drain(code=3)
        project.duto("scale", "split", 2)
        orders.send("ready", priority=5, **SETTINGS)
        orders.send("delayed", delay=1)
        ids["once"] = orders.send("once", dedupe="only")
    return ids


def fill_queue(url):
    """One dead letter, and one ready message."""
    pipe = duto.Pipeline(url=url).pipe("events")
    ids = {"dead": pipe.send("first")}
    with closing(open_broker(url)) as broker:
        lease, number, claimed = Lease("maker", 30), 0, {}
        while not claimed:
            number += 1
            claimed = broker.exchange(
                Round(lease=lease, number=number, claims=[Claim("events", 1)])
            )
            claimed = claimed.claimed
        [delivery] = claimed["events"]
        delivery.attempts = 2
        settled = {"events": Settlement(dead=[Death(delivery, "not yet")])}
        broker.exchange(Round(lease=lease, number=number + 1, settled=settled, last=True))
    return ids | {"ready": pipe.send({"n": 1}, **SETTINGS)}


def copy_of(path):
    """With no free pages, which could hold what was deleted."""
    with closing(apsw.Connection(str(path))) as database:
        database.execute("VACUUM INTO ?", (f"{path}.copy",))
    return Path(f"{path}.copy").read_bytes()


def sqlite(server, folder):
    path = folder / "duto.db"
    ids = fill_store(f"sqlite:///{path}", folder)
    return ids, copy_of(path)


def postgres(server, folder):
    ids = fill_store(f"{server.url()}?namespace={NAMESPACE}", folder)
    command = [server.tool("pg_dump"), "--no-owner", "--inserts", "-n", NAMESPACE, server.url()]
    dump = subprocess.run(command, capture_output=True, check=True).stdout
    # Less the lines that only psql, or only a newer server, understands.
    return ids, re.sub(rb"(?m)^(\\(un)?restrict|-- Dumped|SET transaction_timeout).*\n", b"", dump)


def redis_(server, folder):
    ids = fill_store(f"redis://127.0.0.1:{server.port}/0?namespace={NAMESPACE}", folder)
    with redis.Redis("127.0.0.1", server.port) as client:
        client.config_set("rdbcompression", "no")
        client.save()
    return ids, (server.folder / "dump.rdb").read_bytes()


def rabbitmq(server, folder):
    ids, messages = fill_queue(url := server.new_url()), {}
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        for queue in ("events", "duto:dead:events"):
            _, properties, body = connection.channel().basic_get(queue)
            stated = {name: value for name, value in vars(properties).items() if value is not None}
            messages[queue] = {"properties": stated, "body": body.decode()}
    return ids, json.dumps(messages).encode()


def azure(server, folder):
    server.new_url()
    ids, messages = fill_queue("azurequeue://"), {}
    main, _, dead = Address("azurequeue://").queues("events")
    for queue in (main, dead):
        with QueueClient.from_connection_string(server.connection_string, queue) as client:
            messages[queue] = client.peek_messages()[0].content
    return ids, json.dumps(messages).encode()


def blob(server, folder):
    """A store whose one message refers to a blob, which holds the body as it is."""
    path = folder / "duto.db"
    duto.Pipeline(url=f"sqlite:///{path}", blobs=folder / "blobs").pipe("large").send(LARGE)
    [file] = (folder / "blobs").iterdir()
    assert file.read_bytes() == LARGE
    return {"blob": file.name}, copy_of(path)


MAKERS = {
    "sqlite.db": ("sqlite", sqlite),
    "blob.db": ("sqlite", blob),
    "postgres.sql": ("postgres", postgres),
    "redis.rdb": ("redis", redis_),
    "rabbitmq.json": ("rabbitmq", rabbitmq),
    "azure.json": ("azure", azure),
}


def main(target):
    target.mkdir()
    all_ids = {}
    for name, (kind, maker) in MAKERS.items():
        with closing(Servers()) as servers, tempfile.TemporaryDirectory() as folder:
            all_ids[name], data = maker(servers.start(SERVERS[kind]), Path(folder))
        for private in (folder, str(Path.cwd()), sys.prefix, socket.gethostname()):
            assert private.encode() not in data, f"{name} holds {private}"
        (target / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))
    (target / "ids.json").write_text(json.dumps(all_ids, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
