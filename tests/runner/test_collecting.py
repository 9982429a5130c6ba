"""`collect`: batches that are fixed before their first call."""

import json
from collections import Counter

import pytest

import duto
import duto.testing
from duto.model.batches import MAX_BATCH_BYTES
from tests.project import eventually

WRITER = """
@app.source(to="rows")
def table(tick: duto.Tick[int]):
    start = tick.cursor or 0
    time.sleep(0.05)
    yield from range(start, start + 100)
    tick.cursor = start + 100
    if tick.cursor < 5000:
        tick.again()

@app.collect("rows", size=130, wait=0.3, attempts=100, backoff=0.01)
def write(batch: duto.Batch[int]):
    path = Path(f"part-{batch.id}.rows")
    is_first = not path.exists()
    Path(f"{os.getpid()}.tmp").write_text(" ".join(map(str, batch)))
    Path(f"{os.getpid()}.tmp").replace(path)
    note("writes")
    if is_first and batch[0] % 3 == 0:
        raise OSError("after writing")
    if is_first and batch[0] % 11 == 1:
        os._exit(1)
"""


@pytest.mark.needs("store")
def test_under_kills_each_row_is_in_exactly_one_file(anywhere):
    anywhere.write(WRITER)
    for writes in (5, 15, 30):
        runner = anywhere.start("--lease", "0.5")
        eventually(lambda writes=writes: len(anywhere.notes("writes")) >= writes)
        runner.kill()
        runner.wait()
    anywhere.drain("--lease", "0.5")
    files = list(anywhere.folder.glob("*.rows"))
    assert sorted(int(row) for file in files for row in file.read_text().split()) == [*range(5000)]
    assert len(anywhere.notes("writes")) > len(files)


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_a_batch_dies_and_is_retried_as_one_and_an_unfit_member_dies_alone(anywhere):
    anywhere.write("""
        @app.collect("rows", to="files", size=4, wait=3600, attempts=2, backoff=0)
        def write(batch: duto.Batch[int]):
            note("calls", f"{batch.id} {list(batch)}")
            if 5 in batch and not Path("mended").exists():
                raise OSError("disk full")
            return sum(batch)
    """)
    ids = [anywhere.app.pipe("rows").send(body) for body in (1, 2, 3, 4, 5, "six", 7)]
    anywhere.drain(code=3)
    status = anywhere.status()
    assert (list(status["filters"]), list(status["pipes"])) == (["write"], ["rows", "files"])
    assert status["pipes"]["rows"]["dead"] == 2
    assert [letter["body"] for letter in anywhere.dead("rows")] == ["six", [5, 7]]
    _, batch = anywhere.app.pipe("rows").dead()
    assert (batch.body, batch.attempts) == ([5, 7], 2)

    trace = anywhere.app.trace(ids[6])
    assert [(hop.filter, hop.outcome, hop.batch) for hop in trace.hops] == [
        ("write:collect", "done", batch.id),
        ("write", "failed", None),
        ("write", "dead", None),
    ]
    assert ([(each.id, each.state) for each in trace.now], trace.is_partial) == (
        [(batch.id, "dead")],
        False,
    )
    assert [(each.pipe, each.state) for each in anywhere.app.trace(ids[1]).now] == [
        ("files", "ready")
    ]

    anywhere.touch("mended")
    anywhere.duto("dead", "retry", "rows", batch.id)
    anywhere.drain(code=3)
    assert anywhere.bodies("files") == [10, 12]
    assert Counter(anywhere.notes("calls"))[f"{batch.id} [5, 7]"] == 3
    assert anywhere.status()["filters"]["write"]["processed"] == 6


def test_batches_close_by_key_by_time_by_bytes_and_at_the_pipes_capacity(project):
    project.write("""
        app = duto.Pipeline(blobs="blobs")
        app.pipe("narrow", capacity=5)

        @app.collect("keyed", to="by_key", size=3, wait=0.3, by_key=True)
        def each_key(batch: duto.Batch[duto.Message[int]]):
            return [batch.key, [member.body for member in batch]]

        @app.collect("large", to="sizes", size=100, wait=0.3)
        async def large(batch: list[bytes]):
            return sum(map(len, batch))

        @app.collect("narrow", to="lengths", size=100, wait=3600)
        def narrow(batch):
            return len(batch)
    """)
    sender = duto.Pipeline(url=project.url, blobs=project.folder / "blobs")
    sender.pipe("large").send_many([b"." * (MAX_BATCH_BYTES // 3)] * 5)
    project.send("keyed", [duto.Message(n, key="ab"[n % 2]) for n in range(7)])
    project.send("narrow", range(5))
    runner = project.start()
    eventually(lambda: len(project.bodies("by_key")) == 3 and len(project.bodies("sizes")) == 2)
    assert eventually(lambda: project.bodies("lengths")) == [5]
    runner.stop()
    assert sorted(project.bodies("by_key")) == [["a", [0, 2, 4]], ["a", [6]], ["b", [1, 3, 5]]]
    assert sorted(project.bodies("sizes")) == [n * (MAX_BATCH_BYTES // 3) for n in (2, 3)]
    assert list((project.folder / "blobs").iterdir()) == []


@pytest.mark.needs("store")
def test_jobs_wait_for_the_batch_that_they_share(anywhere):
    anywhere.write("""
        @app.collect("rows", to="totals", size=4, wait=3600, attempts=1)
        def add(batch: duto.Batch[int]):
            note("calls")
            wait_for("go")
            assert Path("mended").exists()
            return sum(batch)

        @app.filter("totals", to="replies")
        def shout(total: int):
            return f"{total}!"
    """)
    rows = anywhere.app.pipe("rows")
    cancelled, *jobs = [rows.submit(n, reply="replies") for n in (1, 2, 3)]
    rows.send(4)
    runner = anywhere.start()
    eventually(lambda: anywhere.notes("calls"))
    assert cancelled.cancel()
    assert [job.status().state for job in jobs] == ["running"] * 2
    anywhere.touch("go")
    for job in jobs:
        with pytest.raises(duto.JobFailed, match="AssertionError"):
            job.result(timeout=60)
    anywhere.touch("mended")
    assert rows.retry_dead(all=True) == 1
    assert [job.result(timeout=60) for job in jobs] == ["10!", "10!"]
    assert anywhere.bodies("replies") == ["10!"]
    runner.stop()


def test_one_jobs_own_batches_reply_to_it_in_order(project):
    project.write("""
        @app.filter("files", to="rows")
        def read(count: int):
            yield from range(count)

        @app.collect("rows", to="parts", size=1000, wait=0.2)
        def write(batch: duto.Batch[int]):
            return [batch[0], len(batch)]

        if __name__ == "__main__":
            print(list(app.map("files", [2500], reply="parts", many=True)))
    """)
    assert json.loads(project.python("app.py").stdout) == [[[0, 1000], [1000, 1000], [2000, 500]]]


def test_the_test_helper_fills_batches():
    app = duto.Pipeline()
    app.filter("in", to="rows", name="slow")(lambda n: duto.Message(n, delay=n % 2, key=str(n % 2)))

    @app.collect("rows", to="out", size=3, by_key=True)
    def write(batch: duto.Batch[int]):
        yield batch.key, len(batch)

    result = duto.testing.run(app, {"in": range(8)})
    assert sorted(result.outputs["out"]) == [["0", 1], ["0", 3], ["1", 1], ["1", 3]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 0}, "size must be"),
        ({"wait": -1}, "wait must be"),
        ({"batch": 5}, "remove batch="),
        ({"ordered": True}, "remove ordered="),
        ({"fair": True}, "by_key=True"),
    ],
)
def test_what_cannot_work_is_refused(options, words):
    with pytest.raises(duto.UsageError, match=words):
        duto.Pipeline().collect("rows", **options)(len)


def test_collecting_the_parts_of_a_join_is_refused():
    app = duto.Pipeline()
    app.filter("in", to="parts", name="split")(lambda n: n)
    app.collect("parts", to="joined", name="write")(lambda batch: 1)
    app.join("joined", of="in", name="total")(lambda parts: None)
    with pytest.raises(duto.UsageError, match="'write' collects the parts of join 'total'"):
        duto.testing.run(app)
