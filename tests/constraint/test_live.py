"""Explaining and steering real runners."""

import json

import pytest

import duto
from tests.project import eventually

pytestmark = pytest.mark.any_store

CHAIN = """
    app.filter("in", to="middle", name="quick", workers=1)(lambda number: number)

    @app.filter("middle", to="out", {})
    def slow(number):
        time.sleep(0.1)
        return number
"""


def explained(project, *options):
    return json.loads(project.duto("explain", "--json", *options).stdout)


def names(project, constraint, limit):
    def is_named():
        found = explained(project)
        return (found["constraint"], found["limit"]) == (constraint, limit)

    eventually(is_named)


def workers(project, name):
    return project.app.status().filters[name].workers


def test_the_allocator_works_and_a_drain_explains_itself(anywhere):
    anywhere.write("app.filter('in', name='slow')(lambda number: time.sleep(1))")
    anywhere.send("in", range(24))
    log = anywhere.drain("--workers", 4).stderr
    assert "Workers: slow 1 -> " in log
    assert "(slow is the constraint" in log
    assert "filter  workers" in log


@pytest.mark.needs("store")
def test_explain_sums_all_runners_and_outlasts_them(anywhere):
    anywhere.write(CHAIN.format("workers=1"))
    anywhere.send("in", range(5000))
    runners = [anywhere.start() for _ in range(2)]
    eventually(lambda: explained(anywhere)["filters"].get("slow", {}).get("workers") == 2)
    names(anywhere, "slow", "workers")
    for runner in runners:
        runner.terminate()
    for runner in runners:
        runner.finish()
    found = explained(anywhere)
    assert (found["constraint"], found["is_live"]) == ("slow", False)
    assert found["filters"]["slow"]["median"] >= 0.09


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        (CHAIN.format("rate=3"), "rate"),
        (CHAIN.format("ordered=True, workers=3"), "key"),
        (CHAIN.format("") + "    app.pipe('out', capacity=5)", "output"),
    ],
    ids=["rate", "key", "output"],
)
def test_limits_that_workers_cannot_lift(project, code, limit):
    project.write(code)
    project.send("in", [duto.Message(number, key="hot") for number in range(5000)])
    runner = project.start()
    names(project, "slow", limit)
    runner.stop()
    assert "Workers:" not in runner.log


def test_scale_pause_and_resume(project):
    project.write(CHAIN.format("workers=1"))
    project.send("in", range(5000))
    assert "too little data" in project.duto("explain").stdout
    runner = project.start()
    eventually(lambda: "Running" in runner.log)
    project.duto("scale", "slow", 3)
    eventually(lambda: workers(project, "slow") == 3)
    project.duto("scale", "slow", "auto")
    eventually(lambda: workers(project, "slow") == 1)

    project.duto("pause", "slow")
    names(project, "slow", "paused")
    # The runner hears of the pause later than `explain` does, and finishes its calls under way.
    eventually(lambda: "slow is paused" in runner.log)
    eventually(lambda: project.status()["pipes"]["middle"]["in_flight"] == 0)
    done = len(project.bodies("out"))
    assert project.status()["pipes"]["middle"]["in_flight"] == 0
    assert len(project.bodies("out")) == done
    project.duto("resume", "slow")
    eventually(lambda: len(project.bodies("out")) > done)
    project.duto("purge", "middle", "--yes")
    names(project, None, "input")
    runner.stop()


@pytest.mark.slow
def test_bursts_of_long_calls_grow_and_shrink_the_workers_and_interrupt_none(project):
    project.write("""
        @app.filter("in", to="out")
        def work(seconds):
            note("starts")
            if seconds:
                time.sleep(seconds)
            else:
                wait_for("go")
            return seconds
    """)
    runner = project.start("--workers", 4)
    eventually(lambda: "Running" in runner.log)
    for burst in (1, 2):
        project.send("in", [0] * (burst == 2) + [1.5] * 8)
        eventually(lambda: workers(project, "work") == 4)
        eventually(lambda burst=burst: len(project.bodies("out")) == 8 * burst)
        eventually(lambda burst=burst: workers(project, "work") <= burst)
    project.touch("go")
    project.duto("wait")
    runner.stop()
    assert len(project.notes("starts")) == len(project.bodies("out")) == 17
