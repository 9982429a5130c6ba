"""Doing from Python what the commands do, and the reports of runs."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import duto
from tests.project import eventually

pytestmark = pytest.mark.any_store

CHAIN = """
@app.filter("in", to="mid", attempts=3, backoff=0.01)
def first(message: duto.Message[int]):
    if message.body == 0 or (message.body == 1 and message.attempt < 3):
        raise ValueError("no")
    yield from [message.body] * 2

@app.filter("mid", to="out")
def second(number: int):
    if number == 99:
        wait_for("go")
    return number
"""


def runs(project):
    return list(map(json.loads, project.duto("runs", "--json").stdout.splitlines()))


@pytest.mark.needs("store")
def test_a_report_counts_messages_and_outlives_a_killed_runner(anywhere):
    anywhere.write(CHAIN)
    anywhere.send("in", range(10))
    began = datetime.now(UTC)
    code = "from app import app; import msgspec; print(msgspec.json.encode(app.run(drain=True)))"
    returned = json.loads(anywhere.python("-c", code[:-1] + ".decode())").stdout)
    assert (returned["entered"], returned["dead"]) == (10, 1)
    assert returned["filters"] == {
        "first": {"done": 9, "retried": 2, "dead": 1},
        "second": {"done": 18, "retried": 0, "dead": 0},
    }
    assert began <= datetime.fromisoformat(returned["started_at"]) <= datetime.now(UTC)

    anywhere.send("in", [99])
    runner = anywhere.start("--lease", 2)
    eventually(lambda: anywhere.app.status().filters["first"].processed == 10)
    assert runs(anywhere)[0]["state"] == "running"
    runner.kill()
    eventually(lambda: anywhere.app.status().runners == 0)
    killed, drained = runs(anywhere)
    assert drained | {"seconds": 0} == returned | {"seconds": 0}
    assert (killed["state"], killed["entered"]) == ("interrupted", 1)
    assert [counts["done"] for counts in killed["filters"].values()] == [1, 0]
    assert "interrupted" in anywhere.duto("runs").stdout


def test_a_runner_that_is_loading_is_not_taken_for_none(project):
    project.write("""
        @app.filter("in")
        class Slow(duto.Filter):
            def __init__(self):
                wait_for("loaded")

            def process(self, number: int) -> None: ...
    """)
    project.send("in", [1])
    project.start()
    eventually(lambda: project.app.status().loading)
    shown = project.duto("status").stdout
    assert "loading" in shown
    assert "No runner" not in shown
    assert json.loads(project.duto("status", "--json").stdout)["runners"] == 1
    project.touch("loaded")
    eventually(lambda: not project.app.status().loading)


def test_the_actions_match_the_commands(project):
    project.write(CHAIN)
    app, pipe = project.app, project.app.pipe("in")
    ids = [pipe.send(0, key="k", ttl=timedelta(hours=1)) for _ in range(3)]
    project.drain(code=3)
    letters = sorted(pipe.dead(), key=lambda letter: ids.index(letter.id))
    assert [(d.body, d.key, d.attempts, d.error) for d in letters] == [
        (0, "k", 3, "ValueError: no")
    ] * 3
    assert (pipe.delete_dead([]), pipe.delete_dead(ids[0]), pipe.retry_dead(all=True)) == (0, 1, 2)
    assert (pipe.purge([ids[1], "unknown"]), pipe.purge(all=True)) == (1, 1)
    for arguments in ({}, {"ids": ids, "all": True}, {"ids": letters}):
        with pytest.raises(duto.UsageError):
            pipe.purge(**arguments)

    app.pause("first")
    app.scale("second", 3)
    project.start()
    eventually(lambda: app.status().filters["second"].workers == 3)
    assert app.status().filters["first"].paused
    app.close()
    app.resume("first")
    app.scale("second", "auto")
    assert pipe.submit(5, reply="out").results(60) == [5, 5]
    assert isinstance(app.explain(), duto.Explanation)
    with pytest.raises(duto.UsageError, match="Did you mean 'first'"):
        app.pause("frist")


def test_a_timedelta_serves_for_any_number_of_seconds(project):
    project.write("""
        from datetime import timedelta
        brief = timedelta(milliseconds=10)

        @app.filter("in", to="out", backoff=brief, timeout=6000 * brief, batch=2, batch_wait=brief)
        def later(numbers: list[int]):
            if not Path("deferred").exists():
                Path("deferred").touch()
                raise duto.Defer(brief)
            return [duto.Message(n, delay=brief, ttl=9000 * brief) for n in numbers]

        if __name__ == "__main__":
            app.pipe("in").send(1, delay=brief, timeout=brief)
            with app.start(drain=True, lease=500 * brief, grace=brief) as run:
                assert run.wait().entered == 1
            with app.pipe("out").receive(limit=1, wait=6000 * brief) as messages:
                assert [message.body for message in messages] == [1]
    """)
    project.python("app.py")
