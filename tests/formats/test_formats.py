"""What a release stored is opened whole by this version, which finishes the work in it."""

import base64
import json
from contextlib import closing

import msgspec
import pytest

import duto
from duto.brokers import open_broker
from duto.brokers.interface import FORMAT
from duto.brokers.transports.msmq import runtime
from duto.constraint.samples import JOURNAL, Sample
from duto.control.catalog import Catalog
from duto.model.records import Depth, ForwardedHop
from tests.brokers.conformance.holder import Holder, debounced_message, message, settles_at, texts
from tests.brokers.transports.msmq import standin
from tests.formats.fixtures import FILES, VERSIONS, contents, load, restore
from tests.formats.make import LARGE, PIPELINE, fill
from tests.project import Project, eventually
from tests.release.source import ReleasedProject

HEADERS = {"from": "the past"}

pytestmark = pytest.mark.parametrize("version", VERSIONS)


@pytest.fixture(params=FILES)
def restored(request, version, tmp_path, servers, own_servers):
    url, ids = restore(version, request.param, tmp_path, servers, own_servers)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / ids["blob"]).write_bytes(LARGE)
    with Project(tmp_path, url) as project, closing(open_broker(url, create=False)) as store:
        yield project, store, ids


def assert_whole(project, store, ids):
    assert {pipe: d for pipe, d in store.depths(store.pipes()).items() if d != Depth()} == {
        "orders": Depth(ready=4, in_flight=1),
        "parts": Depth(ready=2, in_flight=1, dead=1),
        "upper": Depth(ready=1),
        "words": Depth(ready=1),
        "events": Depth(held=3, in_flight=1, dead=1),
        "plain": Depth(ready=199, in_flight=1),
        "later": Depth(delayed=1),
        "large": Depth(ready=1),
        "blobbed": Depth(ready=1),
        "forwarded": Depth(ready=1),
    }
    first = project.app.pipe("orders").peek()[0]
    assert (first.body, first.priority, first.key, first.headers) == ("ready", 5, "k", HEADERS)
    assert project.bodies("large") == [LARGE]
    assert [(d.envelope.body, d.error) for d in store.dead_letters("parts")] == [(b"x", "no x")]
    groups = store.open_groups("upper", 10).oldest
    assert [(group.arrived, group.pending) for group in groups] == [(2, 1), (0, 3)]

    catalog = Catalog(store)
    assert (catalog.paused, catalog.scaled) == ({"upper"}, {"orders": 2})
    assert project.app.status().filters["split"].processed == 4
    hops = project.app.trace(ids["done"]).hops
    assert [hop.filter for hop in hops] == ["split", *["capitalise"] * 4, "bind"]
    samples = [msgspec.msgpack.decode(entry, type=Sample) for entry in store.journal(JOURNAL)]
    assert sum(s.filters["orders"].consumed for s in samples if "orders" in s.filters) == 4

    assert project.app.pipe("orders").send("again", dedupe="only") == ids["once"]
    store.forward([ForwardedHop("far", "input", [message("again", "forwarded")])])
    assert project.bodies("forwarded") == ["forwarded"]


def test_a_store_keeps_jobs_only_once_it_is_upgraded(restored):
    project, store, _ = restored
    with pytest.raises(duto.UsageError, match="duto migrate"):
        project.app.pipe("new").submit("text")
    with pytest.raises(duto.UsageError, match="unknown"):
        project.app.job("nobody")
    eventually(lambda: store.upgrade(lambda *_: None))
    assert project.app.pipe("new").submit("text").status().pending == 1


def test_a_store_is_fair_and_debounces_only_once_it_is_upgraded(restored):
    _, store, _ = restored
    debounced = [debounced_message("late", pipe="plain")]
    store.set_fair("plain", False)
    for refused in (
        lambda: store.set_fair("plain", True),
        lambda: store.send(debounced),
        lambda: store.forward([ForwardedHop("far", "new", debounced)]),
    ):
        with pytest.raises(duto.UsageError, match="duto migrate"):
            refused()
    eventually(lambda: store.upgrade(lambda *_: None))
    store.set_fair("plain", True)
    store.send([*debounced, message("small", "plain", key="tenant")])
    assert texts(Holder(store).claim(2, "plain"))[1] == "small"


def assert_blob_opens(project):
    blobs = project.folder / "blobs"
    pipe = duto.Pipeline(url=project.url, blobs=blobs).pipe("blobbed")
    with pipe.receive(limit=1, wait=30) as messages:
        assert [message.body for message in messages] == [LARGE]
    assert list(blobs.iterdir()) == []


def test_a_store_is_whole_before_and_after_its_upgrade(restored):
    project, store, ids = restored
    assert_whole(project, store, ids)
    before = contents(store)
    assert store.upgrade(lambda done, total: None)
    assert store.format() == FORMAT
    assert contents(store) == before
    assert_whole(project, store, ids)

    claimed = Holder(store).gather(5, "orders", recover=True)
    assert texts(claimed) == ["ready", "flying", "delayed", "once", "retried"]
    marks = [(d.attempts, d.strikes) for d in claimed]
    assert marks == [(0, 0), (0, 1), (0, 0), (0, 0), (2, 0)]


def test_a_runner_finishes_the_work_in_a_store(restored):
    project, _, _ = restored
    (project.folder / "app.py").write_text(PIPELINE)
    project.touch("mended")
    for pipe in ("parts", "events"):
        project.duto("dead", "retry", pipe, "--all")
    project.duto("resume", "bind")
    project.drain("--lease", 1)
    words = ["axb", "delayed", "done", "fly", "flying", "once", "ready", "retried", "whole"]
    assert sorted(project.bodies("words")) == [f"{word} {word.upper()}" for word in words]
    by_key = sorted(project.app.pipe("log").peek(), key=lambda message: message.key)
    assert [m.body for m in by_key] == ["leader", "follower", "first", "second", "third"]
    project.assert_once("plain", range(200))
    assert_blob_opens(project)


def finish_queue(url, ids):
    with closing(open_broker(url)) as broker:
        [dead] = eventually(lambda: list(broker.dead_letters("events")))
        assert (dead.envelope.id, dead.attempts, dead.error) == (ids["dead"], 2, "not yet")
        catalog = Catalog(broker)
        assert (catalog.paused, catalog.scaled) == ({"elsewhere"}, {"events": 2})
        settles_at(broker, Depth(delayed=1), "later")
        assert broker.retry_dead("events", None) == 1
    with duto.Pipeline(url=url).pipe("events").receive(limit=5, wait=60) as messages:
        seen = {m.id: (m.body, m.attempt, m.key, m.headers) for m in messages}
    assert seen == {
        ids["dead"]: ("first", 1, None, {}),
        ids["retried"]: ("retried", 3, None, {}),
        ids["flying"]: ("flying", 1, None, {}),
        ids["delayed"]: ("delayed", 1, None, {}),
        ids["ready"]: ({"n": 1}, 1, "k", HEADERS),
    }


@pytest.mark.parametrize("kind", ["rabbitmq", "azure"])
def test_a_plain_queue(version, kind, servers, source_of, tmp_path):
    with ReleasedProject(tmp_path, servers.shared(kind).new_url(), source_of(version)) as project:
        finish_queue(project.url, fill(version, "queue", project))
        assert_blob_opens(project)


def test_queues_on_the_stand_in_for_msmq(version, monkeypatch):
    (data, ids), msmq = load(version, "msmq.json"), standin.Msmq()
    monkeypatch.setattr(runtime, "system", lambda: msmq.system)
    for name, messages in json.loads(data).items():
        msmq.queues[".", name] = standin.Queue(transactional=False)
        for kept in messages:
            made = standin.Message()
            made.BodyStream = standin.MemoryStream(base64.b64decode(kept["Body"]))
            made.Extension = base64.b64decode(kept["Extension"])
            made.Label, made.Priority = kept["Label"], kept["Priority"]
            msmq.deliver((".", name), made, is_transactional=False)
    finish_queue("msmq://.", ids)
