"""Submitting, waiting for and cancelling jobs, against real runners."""

import asyncio
import json
import pickle
import threading
from dataclasses import dataclass
from datetime import timedelta

import psutil
import pytest

import duto
import duto.testing
from duto.control.jobs import LOST
from tests.conftest import SERVERS
from tests.project import Project, eventually

pytestmark = pytest.mark.needs("store")

SHAPES = """
@app.filter("in", to=["words", "audit"])
def split(text: str):
    yield duto.Message(text, to="audit")
    for position, word in enumerate(text.split()):
        yield duto.Message(word, to="words", delay=0.2 if position == 0 else None)

@app.filter("words", to=["words", "loud"], backoff=0.01)
def shout(word: duto.Message[str]):
    if word.body == "flaky" and word.attempt == 1:
        raise ValueError("not yet")
    if word.body == "bad" and not Path("mended").exists():
        raise duto.Reject("a bad word")
    if word.body.startswith("-"):
        return duto.Message(word.body[1:], to="words")
    return duto.Message(word.body.upper(), to="loud")

@app.join("loud", of="in", to="out")
def gather(words: list[str]):
    for start in range(0, len(words), 2):
        yield duto.Message(" ".join(words[start : start + 2]), dedupe="the same for all")
"""


@dataclass
class Book:
    title: str


def is_empty(project):
    status = project.app.status()
    pipes = [(p.ready, p.delayed, p.in_flight, p.dead) for p in status.pipes.values()]
    return not any(map(any, pipes)) and not any(f.open_groups for f in status.filters.values())


def test_a_job_covers_splits_joins_fan_out_cycles_delays_and_retries(anywhere):
    anywhere.write(SHAPES)
    pipe = anywhere.app.pipe("in")
    job = pipe.submit("one --two flaky four five", reply="out")
    lone, empty = pipe.submit("six", reply="out"), pipe.submit("", reply="out")
    undiverted = pipe.submit("seven")
    assert job.status() == duto.JobStatus("running", 1, None, None)
    with pytest.raises(TimeoutError, match=job.id) as late:
        job.result(timeout=0)
    assert isinstance(late.value, duto.DutoError)
    anywhere.start()

    found = duto.Pipeline(url=anywhere.url).job(job.id)
    assert found.results(timedelta(minutes=1)) == ["ONE TWO", "FLAKY FOUR", "FIVE"]
    assert found.status() == duto.JobStatus("done", 0, None, None)
    with pytest.raises(duto.UsageError, match="3 replies"):
        found.result(timeout=0)
    assert [each.result(60) for each in (lone, empty, undiverted)] == ["SIX", None, None]
    assert (anywhere.bodies("out"), len(anywhere.bodies("audit"))) == (["SEVEN"], 4)
    assert (job.cancel(), job.status().state) == (False, "done")
    fates = {each.pipe: each.state for each in anywhere.app.trace(lone.id).now}
    assert fates == {"audit": "ready", "out": "reply"}
    shown = json.loads(anywhere.duto("job", lone.id, "--wait", "--json").stdout)
    assert shown == {
        **{"state": "done", "pending": 0, "progress": None, "error": None},
        "results": ["SIX"],
    }


@pytest.mark.any_store
def test_a_dead_letter_fails_its_job_until_it_is_retried_or_deleted(anywhere):
    anywhere.write(SHAPES)
    anywhere.start()
    mended, deleted = (anywhere.app.pipe("in").submit("bad luck", reply="out") for _ in "ab")
    for job in (deleted, mended):
        with pytest.raises(duto.JobFailed, match="a bad word") as failed:
            job.result(60)
    copy = pickle.loads(pickle.dumps(failed.value))
    assert (copy.state, copy.error, copy.id) == ("failed", "a bad word", mended.id)
    assert "duto dead list words" in anywhere.duto("job", mended.id, "--wait", code=3).stdout

    words = anywhere.app.pipe("words")
    letters = {letter.trace: letter for letter in words.dead()}
    assert letters[mended.id].body == "bad"
    anywhere.touch("mended")
    assert words.retry_dead([letters[mended.id].id]) == words.delete_dead(all=True) == 1
    assert mended.result(60) == "BAD LUCK"
    assert (deleted.status().state, deleted.status().error) == ("failed", LOST)


@pytest.mark.any_store
def test_dedupe_gives_the_first_job_and_an_outcome_expires_with_its_blobs(anywhere):
    anywhere.write("""
        app = duto.Pipeline(blobs="blobs")

        @app.filter("in", to="out")
        def grow(text: str):
            return {"title": text * 300_000}
    """)
    app = duto.Pipeline(url=anywhere.url, blobs=(blobs := anywhere.folder / "blobs"))
    app.pipe("out", type=Book)
    pipe = app.pipe("in")
    kept = pipe.submit("a", reply="out", dedupe="k")
    assert pipe.submit("b", reply="out", dedupe="k").id == kept.id
    brief = pipe.submit("c" * 2, reply="out", keep=0.01)
    anywhere.drain()
    anywhere.drain()
    assert kept.result(0) == Book("a" * 300_000)
    assert [kept.id in path.name for path in blobs.iterdir()] == [True]
    for call in (brief.status, brief.result, brief.cancel, lambda: app.job(brief.id)):
        with pytest.raises(duto.DutoError, match=r"unknown.*expired"):
            call()
    pipe.send("d", dedupe="sent")
    with pytest.raises(duto.UsageError, match=r"sent with send\(\)"):
        pipe.submit("d", dedupe="sent")


def test_a_cancelled_job_starts_no_call_lands_no_output_and_leaves_nothing(anywhere):
    anywhere.write("""
        app = duto.Pipeline(blobs="blobs")

        @app.filter("in", to="parts")
        def split(count: int):
            yield b"." * 300_000
            yield from [b"."] * count

        @app.filter("parts", to=["joined", "beside"], workers=2, ordered=True)
        def work(part: bytes):
            call = duto.current()
            while call.message.key == "stuck" and not call.cancelled:
                call.progress(1, 2.5)
                note("started")
                time.sleep(0.02)
            note("ended", call.filter)
            return b"!"

        @app.join("joined", of="in", to="out")
        def gather(parts: list[bytes]):
            return len(parts)
    """)
    anywhere.start()
    job = anywhere.app.pipe("in").submit(3000, reply="out", key="stuck")
    eventually(lambda: job.status().progress == (1, 2.5))
    assert job.status().pending == 3002
    assert (job.cancel(), job.cancel()) == (True, False)
    with pytest.raises(duto.JobFailed) as failed:
        job.result(0)
    assert failed.value.state == job.status().state == "cancelled"
    eventually(lambda: anywhere.notes("ended") and is_empty(anywhere))
    assert anywhere.notes("ended") == ["work"]
    eventually(lambda: not list((anywhere.folder / "blobs").iterdir()))
    assert anywhere.app.pipe("in").submit(2, reply="out").result(60) == 3


def test_what_a_call_gives_as_its_job_is_cancelled_is_discarded(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", attempts=1)
        def cancel_itself(fails: bool):
            assert app.job(duto.current().message.trace).cancel()
            note("calls")
            assert not fails
            return "never"
    """)
    jobs = [anywhere.app.pipe("in").submit(fails) for fails in (False, True)]
    anywhere.drain()
    assert [job.status().state for job in jobs] == ["cancelled"] * 2
    assert len(anywhere.notes("calls")) == 2
    assert is_empty(anywhere)


@pytest.mark.any_store
def test_messages_that_a_cancellation_missed_are_never_called(anywhere, broker):
    anywhere.write("""
        @app.filter("in")
        def never(text: str):
            note("calls", text)
    """)
    job = anywhere.app.pipe("in").submit("cancelled", delay=0.3)
    anywhere.app.pipe("in").submit("kept")
    assert broker.cancel_jobs([f"{job.id}/job"]) == 1
    anywhere.drain()
    assert (anywhere.notes("calls"), is_empty(anywhere)) == (["kept"], True)


@pytest.mark.parametrize("concurrency", [1, 5])
def test_an_async_call_is_cancelled_and_its_neighbours_are_not(project, concurrency):
    project.write(f"""
        @app.filter("in", to="out", concurrency={concurrency}, workers=1)
        async def wait(flag: str):
            note("started", flag)
            try:
                while not Path(flag).exists():
                    await asyncio.sleep(0.02)
            except asyncio.CancelledError:
                note("cancelled", flag)
                raise
            duto.current().progress(7)
            return flag
    """)
    runner = project.start()
    doomed, spared = (project.app.pipe("in").submit(flag, reply="out") for flag in ("no", "go"))
    eventually(lambda: len(project.notes("started")) == min(concurrency, 2))
    project.duto("job", doomed.id, "--cancel")
    eventually(lambda: project.notes("cancelled"))
    project.touch("go")
    assert (spared.result(60), spared.status().progress) == ("go", (7, None))
    assert (project.notes("started"), project.notes("cancelled")) == (["no", "go"], ["no"])
    assert "WARNING" not in runner.log


def test_a_job_goes_on_in_another_pipeline(project):
    step = """
        app = duto.Pipeline(name="{0}")

        @app.filter("{0}", to="{1}")
        def {0}(text: str):
            return text + " {0}"
    """
    project.write(step.format("second", "out"))
    project.drain()
    project.write(step.format("first", "second"), "first.py")
    project.duto("run", "first.py", "--drain")
    job = project.app.pipe("first").submit("past", reply="out")
    project.duto("run", "first.py", "--drain")
    assert job.status().state == "running"
    project.drain()
    assert job.result(0) == "past first second"


def test_a_job_that_could_not_work_is_refused(project):
    app = duto.Pipeline(url=project.url)
    app.filter("in", to=["mid", "books"])(str.upper)
    app.filter("mid", to="far")(str.lower)
    app.pipe("far", url=f"{project.url}2")
    app.pipe("edge", url="amqp://127.0.0.1:1")
    for pipe, options, cause in [
        ("in", {"reply": "mid"}, "no filter reads"),
        ("in", {"reply": "boks"}, "Did you mean 'books'"),
        ("in", {"reply": "far"}, "another broker"),
        ("in", {"keep": 0}, "keep must be"),
        ("edge", {}, "does not support jobs"),
    ]:
        with pytest.raises(duto.UsageError, match=cause):
            app.pipe(pipe).submit("text", **options)
    assert app.pipe("in").peek() == []
    for id in ("nobody", "a b\0", "", 7):
        with pytest.raises(duto.UsageError, match=r"unknown|is text"):
            app.job(id)


def test_current_is_inert_outside_a_filter_and_knows_the_call_inside():
    call = duto.current()
    call.progress(1, 2)
    assert (call.message, call.filter, call.cancelled) == (None, None, False)
    app = duto.Pipeline()
    app.filter("in", to="parts", name="split")(lambda text: duto.current().message.body * 2)
    app.filter("parts", to="all", name="many", batch=2)(lambda each: [duto.current().filter])
    app.join("all", of="in", to="out", name="j")(lambda p: [*p, duto.current().message.body])
    assert duto.testing.run(app, {"in": ["a"]}).outputs == {"out": [["many", "a"]]}


def test_many_waiters_share_a_connection_and_outlast_a_restart(tmp_path, broker_name, own_servers):
    server = own_servers.start(SERVERS[broker_name])
    with Project(tmp_path, server.new_url()) as project:
        project.write("""
            @app.filter("in", to="out")
            def double(number: int):
                return 2 * number
        """)
        pipe, process = project.app.pipe("in"), psutil.Process()

        async def scenario():
            jobs = [await pipe.asubmit(number, reply="out") for number in range(20)]
            project.app.close()
            threads, sockets = threading.active_count(), len(process.net_connections())
            waits = asyncio.gather(*(job.aresult(timeout=90) for job in jobs * 100))
            with pytest.raises(duto.JobTimeout):
                await jobs[0].aresults(timeout=0.05)
            assert threading.active_count() <= threads + 1
            assert len(process.net_connections()) <= sockets + 4
            if broker_name != "sqlite":
                server.kill()
                await asyncio.sleep(0.3)
                server.start()
            project.start()
            return await waits

        assert asyncio.run(scenario()) == list(range(0, 40, 2)) * 100
