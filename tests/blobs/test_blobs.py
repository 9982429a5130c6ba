"""Large bodies, which travel by reference."""

import random
import time
from contextlib import closing

import pytest

import duto
from duto.brokers import open_broker
from duto.model.envelope import BYTES, Envelope, Outgoing
from tests.project import eventually

pytestmark = pytest.mark.any_store

LARGE = random.Random(0).randbytes(1_000_000)
WITH_BLOBS = "app = duto.Pipeline(blobs='blobs')\n"


def with_blobs(project):
    return duto.Pipeline(url=project.url, blobs=project.folder / "blobs")


def blobs(project):
    return list((project.folder / "blobs").iterdir())


def test_a_large_body_passes_three_filters_and_leaves_nothing(anywhere):
    anywhere.write(f"""{WITH_BLOBS}
app.filter("a", to="b", name="first")(lambda data: data + b"1")
app.filter("b", to="c", name="second")(lambda data: data + b"2")
app.filter("c", to="out", name="third")(lambda data: data + b"3")
""")
    app = with_blobs(anywhere)
    app.pipe("a").send_many([LARGE, b"small"])
    assert len(blobs(anywhere)) == 1
    anywhere.drain()
    assert len(blobs(anywhere)) == 1
    with app.pipe("out").receive(limit=2, wait=30) as messages:
        assert {message.body for message in messages} == {LARGE + b"123", b"small123"}
    assert blobs(anywhere) == []


def test_parts_and_dead_letters_keep_their_blobs_until_they_go(project):
    project.write(f"""{WITH_BLOBS}
app.filter("in", to=["left", "right"], name="split")(lambda data: data)
app.filter("left", to="both", name="left")(lambda data: data)
app.filter("right", to="both", name="right", attempts=1)(lambda data: Path("mended").read_bytes())
app.join("both", of="in", to="out", name="bind")(lambda parts, original: b"".join(parts) + original)
""")
    with_blobs(project).pipe("in").send(LARGE)
    project.drain(code=3)
    assert len(blobs(project)) == 3
    project.touch("mended")
    project.duto("dead", "retry", "right", "--all")
    project.drain()
    assert project.bodies("out") == [LARGE + LARGE]
    project.duto("purge", "out", "--yes")
    assert blobs(project) == []


def test_a_crashs_leftover_is_swept_and_nothing_else(project):
    project.write(f"""{WITH_BLOBS}
@app.filter("in", to="out", workers=1)
def work(number):
    note("calls")
    wait_for("go")
    return bytes([number]) * 1_000_000
""")
    project.send("in", [1])
    runner = project.start()
    eventually(lambda: project.notes("calls"))
    project.freeze_between_commits(runner)
    project.touch("go")
    eventually(lambda: (project.folder / "blobs").exists() and blobs(project))
    runner.kill()
    runner.wait()
    [leftover] = blobs(project)
    (project.folder / "blobs" / "mine.txt").touch()
    with_blobs(project).pipe("later").send(LARGE, delay=3600)
    project.drain()
    assert len(blobs(project)) == 3
    assert not leftover.exists()
    assert project.bodies("out") == [b"\1" * 1_000_000]


def test_a_send_that_stores_nothing_leaves_no_blob(project):
    pipe = with_blobs(project).pipe("p", capacity=1)
    assert pipe.send(LARGE, dedupe="k") == pipe.send(LARGE, dedupe="k")
    with pytest.raises(duto.PipeFull):
        pipe.send(LARGE, timeout=0)
    assert len(blobs(project)) == 1


def test_a_reference_cannot_leave_the_location(project):
    project.write(f"{WITH_BLOBS}app.filter('in', to='out')(lambda data: data)")
    secret = project.folder / "secret"
    secret.write_text("secret")
    with closing(open_broker(project.url)) as broker:
        for name in ("../secret", str(secret)):
            id = str(time.time_ns())
            broker.send([Outgoing("in", Envelope(id, id, b"", BYTES, blob=name))])
    project.drain(code=3)
    assert ["no blob's name" in letter["error"] for letter in project.dead("in")] == [True, True]
    project.duto("dead", "delete", "in", "--all")
    assert secret.exists()
