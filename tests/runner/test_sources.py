"""Sources, in real runners."""

import json
from datetime import datetime
from itertools import pairwise

import pytest

import duto
import duto.testing
from duto.runner.preflight import check_brokers
from tests.project import eventually

TABLE = """
app.pipe("rows", capacity=100)

@app.source(to="rows")
def table(tick: duto.Tick[int]):
    start = tick.cursor or 0
    note("reads", start)
    yield from range(start, min(start + 50, 400))
    if start < 400:
        tick.cursor = start + 50
        tick.again()

@app.filter("rows", to="out")
def keep(row: duto.Message[int]) -> int:
    wait_for("go")
    assert row.trace == row.id
    return row.body
"""


@pytest.fixture
def anywhere(anywhere):
    anywhere.app.pipe("out").send(0)  # So that there is a store to look at.
    anywhere.app.pipe("out").purge(all=True)
    return anywhere


def source_of(project, name):
    return project.status()["filters"].get(name, {}).get("source")


@pytest.mark.needs("store")
def test_a_table_is_read_once_and_no_faster_than_it_is_used(anywhere):
    anywhere.write(TABLE)
    runner = anywhere.start("--drain")
    eventually(lambda: (source_of(anywhere, "table") or {}).get("cursor") == 100)
    eventually(lambda: anywhere.status()["pipes"]["rows"]["in_flight"])
    status = anywhere.status()
    assert (anywhere.notes("reads"), status["seconds_left"]) == (["0", "50"], None)
    anywhere.touch("go")
    runner.finish()
    assert sorted(anywhere.bodies("out")) == list(range(400))
    assert source_of(anywhere, "table")["next_tick"] is None

    anywhere.duto("reset", "table", "--cursor", "390")
    assert source_of(anywhere, "table")["cursor"] == 390
    anywhere.app.tick("table")
    anywhere.drain()
    assert sorted(anywhere.bodies("out")) == sorted([*range(400), *range(390, 400)])
    [last, first] = map(json.loads, anywhere.duto("runs", "--json").stdout.splitlines())
    assert (first["entered"], last["entered"]) == (400, 10)


@pytest.mark.needs("store")
def test_two_runners_share_the_ticks_with_no_overlap_and_no_drift(anywhere):
    anywhere.write("""
        @app.source(to="out", every=0.2, missed="all")
        def clock(tick: duto.Tick[int]):
            note("calls", "in")
            time.sleep(0.05)
            note("calls", "out")
            tick.cursor = (tick.cursor or 0) + 1
            return [tick.cursor, tick.at.timestamp()]
    """)
    runners = [anywhere.start(), anywhere.start()]
    eventually(lambda: anywhere.status()["runners"] == 2 and not anywhere.status()["loading"])
    before = len(anywhere.notes("calls"))
    eventually(lambda: len(anywhere.notes("calls")) > before + 20)
    for runner in runners:
        runner.stop()
    counts, times = zip(*anywhere.bodies("out"), strict=True)
    assert counts == tuple(range(1, len(counts) + 1))
    assert [time - times[0] for time in times] == pytest.approx(
        [0.2 * n for n in range(len(times))], abs=1e-4
    )
    assert all(one != other for one, other in pairwise(anywhere.notes("calls")))


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_a_dead_tick_leaves_the_schedule_going_and_the_cursor_as_it_was(anywhere):
    anywhere.write("""
        @app.source(to="out", every=0.1, attempts=1)
        async def poll(tick: duto.Tick[int]):
            tick.cursor = (tick.cursor or 0) + 1
            yield [tick.cursor, tick.at.isoformat()]
            if tick.cursor == 2 and not Path("failed").exists():
                Path("failed").touch()
                os._exit(1)
    """)
    runner = anywhere.start()
    eventually(lambda: ((source_of(anywhere, "poll") or {}).get("cursor") or 0) > 3)
    [letter] = anywhere.dead("poll")
    anywhere.duto("dead", "retry", "poll", "--all")
    due = datetime.fromisoformat(letter["body"]["at"]).isoformat()
    eventually(lambda: due in [at for _, at in anywhere.bodies("out")])
    runner.stop()
    counts, times = zip(*anywhere.bodies("out"), strict=True)
    assert counts == tuple(range(1, len(counts) + 1))
    assert len(set(times)) == len(times)


def test_a_drain_runs_what_is_due_and_follows_edits(project):
    code = """
        @app.source(to="out", {})
        def hourly():
            return "hourly"

        @app.source(cron="0 0 29 2 *", tz="Europe/Lisbon")
        def leap():
            note("leaps")
    """
    project.write(code.format("every=3600"))
    project.drain()
    project.drain()
    hourly = source_of(project, "hourly")
    last, following = (datetime.fromisoformat(hourly[key]) for key in ("last_tick", "next_tick"))
    assert (project.bodies("out"), (following - last).seconds) == (["hourly"], 3600)
    assert "0 0 29 2 * Europe/Lisbon" in project.duto("status").stdout
    project.duto("wait", "--timeout", "0")

    project.write(code.format("every=0.05").replace("@app.source(cron", "# "))
    project.drain()
    assert (project.bodies("out"), project.notes("leaps")) == (["hourly"] * 2, [])
    assert list(project.status()["filters"]) == ["hourly"]


def test_many_sources_share_a_few_workers(project):
    project.write("""
        for n in range(40):
            @app.source(to="out", every=3600, name=f"poll{n}", attempts=2, backoff=0)
            async def poll(tick: duto.Tick[int], n=n):
                if n == 7 and not Path("failed").exists():
                    Path("failed").touch()
                    os._exit(1)
                tick.cursor = (tick.cursor or 0) + 1
                return [n, tick.cursor, os.getpid()]
    """)
    runner = project.start("--workers", "3")
    eventually(lambda: len(project.bodies("out")) == 40)
    project.app.tick("poll31")
    eventually(lambda: len(project.bodies("out")) == 41)
    assert len(runner.descendants()) <= 3
    runner.stop()
    ran = project.bodies("out")
    assert sorted(each[:2] for each in ran) == sorted([[31, 2], *([n, 1] for n in range(40))])
    assert len({pid for *_, pid in ran}) <= 4


def test_a_source_feeds_a_pipe_on_another_broker(project, url, broker_name):
    if broker_name in ("postgres", "redis"):
        pytest.skip("As SQLite")
    project.write(f"""
        app.pipe("edge", url={url!r})

        @app.source(to="edge")
        def pages(tick: duto.Tick[int]):
            page = tick.cursor or 0
            yield from (f"{{page}}.{{n}}" for n in range(3))
            tick.cursor = page + 1
            if page < 1:
                tick.again()
    """)
    project.drain()
    with duto.Pipeline(url=url).pipe("edge").receive(limit=6, wait=30) as arrivals:
        assert sorted(m.body for m in arrivals) == ["0.0", "0.1", "0.2", "1.0", "1.1", "1.2"]
    assert source_of(project, "pages")["cursor"] == 2


def test_cursors_keep_their_types_or_are_refused():
    app, seen = duto.Pipeline(), []
    moment = datetime.fromisoformat("2031-05-01T10:00:00.000001+01:00")

    @app.source()
    def typed(tick: duto.Tick[tuple[datetime, int]]):
        seen.append(tick.cursor)
        if tick.cursor is None:
            tick.cursor = moment, 7
            tick.again()

    @app.source()
    def untyped(tick):
        seen.append(tick.cursor)
        tick.cursor = moment if tick.cursor is None else duto.Batch
        tick.again()

    [letter] = duto.testing.run(app).dead
    assert seen == [None, None, (moment, 7), moment]
    assert (letter.pipe, "Give its type" in letter.error) == ("source.untyped", True)


def test_sources_need_a_store():
    app = duto.Pipeline(url="amqp://127.0.0.1:1")
    app.source(name="poll")(json.JSONEncoder().encode)
    with pytest.raises(duto.UsageError, match="poll is a source, which needs a store"):
        check_brokers(app._locator.plan(list(app._declared.filters.values())))
