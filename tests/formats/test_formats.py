"""Each fixture is opened by this release, which finishes the work in it."""

import gzip
import json
from contextlib import closing
from pathlib import Path

import msgspec
import pika
import pytest
from azure.storage.queue import QueueClient

import duto
from duto.brokers import open_broker
from duto.brokers.stores.sqlite import SqliteStore
from duto.brokers.transports.rabbitmq.layout import QUORUM
from duto.constraint.samples import JOURNAL, Sample
from duto.model.envelope import TEXT, Envelope, Outgoing
from tests.conftest import SERVERS
from tests.formats.make import LARGE, NAMESPACE, PIPELINE, SETTINGS
from tests.project import Project, eventually

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/ids.json"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def load(request):
    def contents_and_ids(name):
        ids = json.loads((request.param / "ids.json").read_text())[name]
        return gzip.decompress((request.param / f"{name}.gz").read_bytes()), ids

    return contents_and_ids


def finish_store(url, folder, ids):
    with closing(open_broker(url)) as store:
        samples = [msgspec.msgpack.decode(entry, type=Sample) for entry in store.journal(JOURNAL)]
        assert sum(s.filters["orders"].consumed for s in samples if "orders" in s.filters) == 2
        assert store.open_groups("upper", 1).oldest[0].arrived == 2
    with Project(folder, url) as project:
        assert project.status()["filters"]["split"]["processed"] == 2
        hops = json.loads(project.duto("trace", ids["done"], "--json").stdout)["hops"]
        assert [hop["filter"] for hop in hops] == ["split", *["capitalise"] * 4, "bind"]
        assert [(d["body"], d["error"]) for d in project.dead("parts")] == [("x", "no x")]
        first = project.app.pipe("orders").peek()[0]
        assert (first.body, first.priority, first.headers) == ("ready", 5, SETTINGS["headers"])

        (folder / "app.py").write_text(PIPELINE)
        project.touch("mended")
        for pipe in ("parts", "events"):
            project.duto("dead", "retry", pipe, "--all")
        project.drain()
        words = ["axb", "delayed", "done", "once", "ready"]
        assert sorted(project.bodies("words")) == [f"{word} {word.upper()}" for word in words]
        assert project.bodies("log") == ["first", "second", "third"]


def finish_queue(url, folder, ids):
    with Project(folder, url) as project:
        [dead] = eventually(lambda: project.dead("events"))
        assert (dead["id"], dead["attempts"], dead["error"]) == (ids["dead"], 2, "not yet")
        project.duto("dead", "retry", "events", "--all")
        project.write("app.filter('events', to='log', workers=1)(lambda body: [body])")
        project.drain()
        with project.app.pipe("log").receive(limit=2, wait=30) as messages:
            seen = {m.trace: (m.body, m.key, m.headers) for m in messages}
        assert seen == {
            ids["dead"]: (["first"], None, {}),
            ids["ready"]: ([{"n": 1}], SETTINGS["key"], SETTINGS["headers"]),
        }


def test_a_sqlite_file(load, tmp_path):
    data, ids = load("sqlite.db")
    (tmp_path / "duto.db").write_bytes(data)
    finish_store(f"sqlite:///{tmp_path}/duto.db", tmp_path, ids)


def test_a_dedupe_record_still_drops_a_repeat(load, tmp_path):
    """On the clock of the day that it was made, as the record lasts no longer."""
    data, ids = load("sqlite.db")
    (tmp_path / "duto.db").write_bytes(data)
    url, then = f"sqlite:///{tmp_path}/duto.db", int(ids["once"][:11], 16) / 1000
    with closing(SqliteStore(url, create=False, clock=lambda: then + 60)) as store:
        repeat = Outgoing("orders", Envelope("new", "new", b"again", TEXT, dedupe="only"))
        assert store.send([repeat]) == [ids["once"]]


def test_a_postgres_dump(load, servers, tmp_path):
    (data, ids), server = load("postgres.sql"), servers.shared("postgres")
    server.sql(f"DROP SCHEMA IF EXISTS {NAMESPACE} CASCADE")
    server.sql(data.decode())
    finish_store(f"{server.url()}?namespace={NAMESPACE}", tmp_path, ids)


def test_a_redis_dump(load, own_servers, tmp_path):
    data, ids = load("redis.rdb")
    (tmp_path / "dump.rdb").write_bytes(data)
    server = own_servers.start(SERVERS["redis"], dir=tmp_path, appendonly="no")
    finish_store(f"redis://127.0.0.1:{server.port}/0?namespace={NAMESPACE}", tmp_path, ids)


def test_rabbitmq_messages(load, servers, tmp_path):
    (data, ids), url = load("rabbitmq.json"), servers.shared("rabbitmq").new_url()
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for queue, message in json.loads(data).items():
            channel.queue_declare(queue, durable=True, arguments=QUORUM)
            properties = pika.BasicProperties(**message["properties"])
            channel.basic_publish("", queue, message["body"].encode(), properties)
    finish_queue(url, tmp_path, ids)


def test_azure_messages(load, own_servers, tmp_path):
    (data, ids), server = load("azure.json"), own_servers.start(SERVERS["azure"])
    server.new_url()
    for queue, text in json.loads(data).items():
        with QueueClient.from_connection_string(server.connection_string, queue) as client:
            client.create_queue()
            client.send_message(text)
    finish_queue("azurequeue://", tmp_path, ids)


def test_a_blob(load, project):
    data, ids = load("blob.db")
    (project.folder / "duto.db").write_bytes(data)
    blobs = project.folder / "blobs"
    blobs.mkdir()
    (blobs / ids["blob"]).write_bytes(LARGE)
    with duto.Pipeline(url=project.url, blobs=blobs).pipe("large").receive(limit=1) as messages:
        assert [message.body for message in messages] == [LARGE]
    assert list(blobs.iterdir()) == []
