"""Runners that race, stop, freeze and die."""

import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from duto.brokers import broker_class
from duto.brokers.interface import Feature
from tests.project import eventually, is_running

THREE_FILTERS = """
    def slowly(number: int) -> int:
        time.sleep(0.002)
        while number >= len(Path("allowed").read_bytes()):
            time.sleep(0.01)
        return number

    app.filter("a", to="b", name="first", workers=1, attempts=100, backoff=0)(slowly)
    app.filter("b", to="c", name="second", workers=1, attempts=100, backoff=0)(slowly)
    app.filter("c", to="out", name="third", workers=1, attempts=100, backoff=0)(slowly)
"""
HELD_CALL = """
    @app.filter("in", to="out", workers=2)
    def work(message: duto.Message[str]):
        note("starts", f"{message.body} {message.attempt}")
        wait_for(message.body)
        return message.body
"""


def allow(project, count):
    """Lets the first `count` messages pass, so that every kill finds work in flight."""
    with (project.folder / "allowed").open("ab") as allowed:
        allowed.truncate(count)


def kill_while_working(project, kills, count, *, workers_too, lease):
    chance = random.Random(1)
    project.write(THREE_FILTERS)
    project.send("a", range(count))
    for kill in range(1, kills + 1):
        allow(project, count * kill // (kills + 1))
        runner = project.start("--lease", lease)
        eventually(lambda runner=runner: "Running" in runner.log)
        time.sleep(chance.uniform(0.02, 0.2))
        if workers_too:
            with suppress(psutil.NoSuchProcess):
                chance.choice(runner.descendants()).kill()
            time.sleep(chance.uniform(0, 1.3))
        runner.kill()
        runner.wait()
    allow(project, count)
    project.drain("--lease", lease)


@pytest.mark.slow
def test_twenty_kills_of_the_runner_lose_and_double_nothing(project):
    kill_while_working(project, 20, 1500, workers_too=False, lease=15)
    assert sorted(project.bodies("out")) == list(range(1500))


def test_random_kills_of_workers_and_runners(anywhere):
    kill_while_working(anywhere, 3, 60, workers_too=True, lease=4)
    anywhere.assert_once("out", range(60))


@pytest.mark.needs("store")
@pytest.mark.slow
def test_eight_runners_on_a_new_store_start_each_message_once(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", workers=1)
        def work(number: int):
            note("starts", number)
            return number
    """)
    runners = [anywhere.start("--lease", 60) for _ in range(8)]
    eventually(lambda: all("Running" in runner.log for runner in runners))
    anywhere.send("in", range(500))
    anywhere.duto("wait")
    for runner in runners:
        runner.terminate()
    for runner in runners:
        runner.finish()
        assert "ERROR" not in runner.log
    assert sorted(map(int, anywhere.notes("starts"))) == list(range(500))


def test_work_killed_mid_call_resumes_unaided_and_uncharged(anywhere):
    anywhere.write(HELD_CALL)
    anywhere.send("in", ["go"])
    runner = anywhere.start("--lease", 2)
    eventually(lambda: anywhere.notes("starts"))
    workers = runner.descendants()
    runner.kill()
    runner.wait()
    eventually(lambda: not any(is_running(worker.pid) for worker in workers))
    anywhere.touch("go")
    anywhere.drain("--lease", 2)
    assert anywhere.notes("starts") == ["go 1", "go 1"]
    assert anywhere.bodies("out") == ["go"]


@pytest.mark.needs(Feature.ATOMIC_HOP)
@pytest.mark.posix("SIGSTOP")
def test_a_runner_that_wakes_after_a_takeover_commits_nothing(anywhere):
    anywhere.write(HELD_CALL)
    anywhere.send("in", ["go"])
    sleeper = anywhere.start("--lease", 2)
    eventually(lambda: anywhere.notes("starts"))
    anywhere.freeze_between_commits(sleeper)
    anywhere.touch("go")
    anywhere.drain("--lease", 2)
    sleeper.send_signal(signal.SIGCONT)
    eventually(lambda: "new lease" in sleeper.log)
    anywhere.touch("later")
    anywhere.send("in", ["later"])
    anywhere.duto("wait")
    sleeper.stop()
    assert anywhere.bodies("out") == ["go", "later"]


@pytest.mark.parametrize("second_signal", [False, True])
def test_a_stop_finishes_short_calls_and_hands_back_long_ones(project, second_signal):
    project.write(HELD_CALL)
    project.send("in", ["short", "long", "unstarted"])
    runner = project.start("--grace", 300 if second_signal else 4)
    eventually(lambda: len(project.notes("starts")) == 2)
    workers = runner.descendants()
    runner.interrupt() if second_signal else runner.terminate()
    eventually(lambda: "Stopping" in runner.log)
    project.touch("short")
    eventually(lambda: project.bodies("out") == ["short"])
    if second_signal:
        runner.interrupt()
    runner.finish()
    # Windows soon gives a process's id to another, which only psutil's own check notices.
    assert not any(worker.is_running() and is_running(worker.pid) for worker in workers)
    with project.app.pipe("in").receive() as messages:
        assert [(m.body, m.attempt) for m in messages] == [("long", 1), ("unstarted", 1)]


@pytest.mark.any_store
def test_delays_outlast_a_restart_and_hold_no_worker(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", workers=1)
        def work(text):
            return [text, time.time()]
    """)
    lease = 1 if Feature.ATOMIC_HOP in broker_class(anywhere.url).features else 15
    sent_at = time.time()
    for name in "abc":
        anywhere.app.pipe("in").send(name, delay=5)
    anywhere.send("in", ["now"])
    runner = anywhere.start("--lease", lease)
    eventually(lambda: anywhere.bodies("out"))
    runner.stop()
    anywhere.drain("--lease", lease)
    started = anywhere.bodies("out")
    assert sorted(text for text, _ in started) == ["a", "b", "c", "now"]
    assert all(at >= sent_at + 5 for text, at in started if text != "now")


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_a_pipe_that_another_pipeline_reads_is_refused(anywhere):
    anywhere.write(HELD_CALL)
    anywhere.write("app = duto.Pipeline(name='rival')\napp.filter('in')(lambda text: None)", "r.py")
    runner = anywhere.start()
    eventually(lambda: "Running" in runner.log)
    assert "being read by pipeline 'default'" in anywhere.duto("run", "r.py", code=2).stderr
    runner.stop()
    anywhere.duto("run", "r.py", "--drain")
