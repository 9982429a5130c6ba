"""Limits, fairness and the options for failures, in real runners."""

import time
from datetime import timedelta
from itertools import accumulate

import pytest

import duto
import duto.testing
from duto.model.policy import Failure, Verdict, after_failure
from tests.project import eventually
from tests.runner.parts import delivery

CALLS = """
@app.filter("in", {options}, workers=2, concurrency=3)
def call(given):
    messages = given if isinstance(given, list) else [given]
    wait_for("go")
    note("calls", f"1 {{messages[0]}}")
    time.sleep(0.02)
    note("calls", f"-1 {{messages[0]}}")
"""


def run_on_two_runners(project, options, calls):
    project.write(CALLS.format(options=options))
    runners = [project.start(), project.start()]
    eventually(lambda: all("Running" in runner.log for runner in runners))
    project.touch("go")
    eventually(lambda: len(project.notes("calls")) >= 2 * calls)
    for runner in runners:
        runner.stop()
    return [(int(change), key) for change, key in map(str.split, project.notes("calls"))]


def most_at_once(events, key=None):
    return max(accumulate(change for change, own in events if key in (None, own)))


@pytest.mark.needs("store")
def test_a_limit_holds_across_runners_and_a_small_tenant_gets_its_turn(anywhere):
    anywhere.send("in", [duto.Message("big", key="big")] * 5000)
    anywhere.app.pipe("in").send("small", key="small")
    events = run_on_two_runners(anywhere, "fair=True, limit=3", 60)
    assert most_at_once(events) == 3
    assert "small" in [key for change, key in events if change > 0][:20]


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_a_limit_counts_batches_as_calls(anywhere):
    anywhere.send("in", ["a"] * 300)
    assert most_at_once(run_on_two_runners(anywhere, "limit=2, batch=7", 43)) == 2


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_each_key_has_a_limit_of_its_own(anywhere):
    anywhere.send("in", [duto.Message(key, key=key) for key in "a" * 30 + "b" * 30])
    events = run_on_two_runners(anywhere, "limit_per_key=2", 60)
    assert [most_at_once(events, key) for key in ("a", "b")] == [2, 2]


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_a_killed_runners_slots_return(anywhere):
    anywhere.write(CALLS.format(options="limit=1"))
    anywhere.send("in", ["a", "c"])
    runner = anywhere.start("--lease", "0.5")
    eventually(lambda: anywhere.status()["pipes"]["in"]["in_flight"] == 1)
    runner.kill()
    runner.wait()
    anywhere.touch("go")
    anywhere.drain("--lease", "0.5")
    assert anywhere.notes("calls") == ["1 a", "-1 a", "1 c", "-1 c"]


def test_costs_debouncing_and_deferring(project):
    project.write("""
        @app.filter("prompts", to="answers", rate=1000)
        def ask(prompt: duto.Message[int]):
            return [time.time(), prompt.cost]

        @app.filter("edits", to="saved")
        def edit(text: str):
            return duto.Message(text, debounce=0.5)

        @app.filter("saved", to="indexed")
        def index(text: str):
            return text

        @app.filter("polls", workers=1)
        def poll(n: int):
            if n < 0:
                Path("ran").touch()
            elif not Path("ran").exists():
                note("deferred")
                time.sleep(0.002)
                raise duto.Defer(0.01)
    """)
    project.send("prompts", [duto.Message(n, cost=300) for n in range(3)])
    project.send("edits", [duto.Message(text, key=text[0]) for text in ("a1", "b1", "a2", "a3")])
    project.send("polls", [*range(200), -1])
    began = time.time()
    project.drain()
    [_, _, (last, cost)] = project.bodies("answers")
    assert (last - began > 0.55, cost) == (True, None)
    assert sorted(project.bodies("indexed")) == ["a3", "b1"]
    assert len(project.notes("deferred")) == 200


def test_dead_to_gets_a_copy_whatever_the_cause(anywhere):
    anywhere.write("""
        @app.filter(
            "in", dead_to="errors", retry_on=ConnectionError, backoff=[0, 0.1], attempts=3
        )
        def work(n: int):
            note("calls", n)
            if n == 1:
                raise KeyError("no retry")
            if n == 2:
                raise ConnectionResetError("retried")
            if n == 3:
                os._exit(1)

        @app.filter("errors", to="seen")
        def report(message: duto.Message):
            return f"{message.body} {message.error[:14]}"
    """)
    anywhere.send("in", [1, 2, 3, "four", 5])
    anywhere.drain(code=3)
    seen = ["1 KeyError: 'no ", "2 ConnectionRese", "3 The worker pro", "four The body does "]
    anywhere.assert_once("seen", seen)
    assert sorted(anywhere.notes("calls")) == [*"12223335"]
    assert len(list(anywhere.app.pipe("in").dead())) == 4


def test_a_copy_crosses_brokers_with_a_blob_of_its_own_and_no_ttl(project):
    other = f"sqlite:///{project.folder.as_posix()}/other.db"
    project.write(f"""
        app = duto.Pipeline(blobs="blobs")
        errors = app.pipe("errors", url={other!r})
        app.filter("in", dead_to="errors", name="work")(print)

        if __name__ == "__main__":
            app.pipe("in").send(b"." * 300_000, ttl=0.001)
            assert app.run(drain=True).dead == app.pipe("in").delete_dead(all=True) == 1
            with errors.receive() as copies:
                print([(len(copy.body), copy.error[:19]) for copy in copies])
    """)
    assert project.python("app.py").stdout.strip() == "[(300000, 'The message expired')]"


DEPLOYED = """
@dataclass
class Order:
    {field}: int

@app.filter("in", to="out", workers=1)
def take(order: Order):
    return order.{field}
"""


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_in_a_deploy_a_body_dies_only_if_no_live_runner_can_take_it(anywhere):
    runners = []
    for field in ("old", "new"):
        anywhere.write(DEPLOYED.format(field=field), f"{field}.py")
        runners.append(anywhere.spawn("run", f"{field}.py"))
    eventually(lambda: all("Running" in runner.log for runner in runners))
    anywhere.send("in", [{"neither": 0}, *({("old", "new")[n % 2]: n} for n in range(200))])
    eventually(lambda: len(anywhere.bodies("out")) == 200 and anywhere.dead("in"))
    assert [(d["body"], d["attempts"]) for d in anywhere.dead("in")] == [({"neither": 0}, 1)]


@pytest.mark.parametrize(
    ("backoff", "waits"),
    [
        ([60, timedelta(hours=1)], [60, 3600, 3600]),
        (3600, [3600, 3600, 3600]),
        (100, [100, 200, 300]),
    ],
)
def test_backoff(backoff, waits):
    app = duto.Pipeline()
    app.filter("in", backoff=backoff)(print)
    spec, message = app._declared.filters["in"], delivery(0)
    for wait in waits:
        assert wait <= after_failure(spec, message, Failure(Verdict.RETRY, "")).delay <= 1.25 * wait


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backoff": []}, "list of 1 to"),
        ({"backoff": [1, -1]}, "backoff must be"),
        ({"retry_on": (OSError, "KeyError")}, "exception classes"),
        ({"pause_on": OSError()}, "exception classes"),
        ({"dead_to": "in"}, "its own pipe"),
        ({"limit": 0}, "limit must be"),
        ({"rate_per_key": 0}, "rate_per_key must be"),
        ({"fair": "yes"}, "True or False"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(duto.UsageError, match=words):
        duto.Pipeline().filter("in", **options)(print)


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("send", {"debounce": 5}, "needs a key"),
        ("send", {"debounce": 5, "key": "k", "delay": 1}, "cannot go with delay"),
        ("submit", {"debounce": 5, "key": "k"}, "in a job"),
        ("send", {"cost": 0}, "cost must be"),
    ],
)
def test_bad_settings_are_refused(project, method, options, words):
    with pytest.raises(duto.UsageError, match=words):
        getattr(project.app.pipe("in"), method)(1, **options)
