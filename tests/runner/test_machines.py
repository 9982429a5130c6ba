"""Brokers on other machines: outages, lost answers, wrong clocks, and two at once."""

import json
import os
import shutil
import time

import pytest

from tests.conftest import SERVERS
from tests.project import Project, eventually
from tests.proxy import Proxy

NETWORKED = ["postgres", "redis", "rabbitmq"]
TWO_FILTERS = """
    def slowly(number):
        note("calls", number)
        time.sleep(0.005)
        return number

    app.filter("in", to="middle", name="first", workers=1, attempts=1)(slowly)
    app.filter("middle", to="out", name="second", workers=1, attempts=1)(slowly)
"""


def is_waiting(runner):
    log = runner.log
    return log.rfind("Waiting for it") > log.rfind("answers again")


@pytest.mark.parametrize("kind", NETWORKED)
@pytest.mark.slow
def test_work_resumes_after_kills_of_the_broker_and_a_long_stall(own_servers, tmp_path, kind):
    server = own_servers.start(SERVERS[kind])
    with Project(tmp_path, server.new_url()) as project:
        project.write(TWO_FILTERS)
        runner = project.start("--lease", 3)
        eventually(lambda: "Running" in runner.log)
        project.assert_once("out", [])  # Makes it, as a kill can break a queue that is being made.
        outages = 1 if kind == "rabbitmq" else 3  # RabbitMQ is slow to start.
        for outage in range(outages):
            project.send("in", range(outage * 200, outage * 200 + 200))
            eventually(lambda outage=outage: str(outage * 200 + 20) in project.notes("calls"))
            server.kill()
            eventually(lambda: is_waiting(runner))
            server.start()
            eventually(lambda: not is_waiting(runner))
        project.send("in", range(outages * 200, outages * 200 + 200))
        server.freeze()
        eventually(lambda: is_waiting(runner))
        server.thaw()
        project.duto("wait")
        runner.stop()
        project.assert_once("out", range(outages * 200 + 200))


@pytest.mark.parametrize("kind", NETWORKED)
def test_a_commit_whose_answer_is_lost(servers, tmp_path, kind):
    server = servers.shared(kind)
    with Proxy(server.port) as proxy, Project(tmp_path, proxy.in_front_of(server.new_url())) as p:
        p.write("app.filter('in', to='out', attempts=1)(lambda text: text.upper())")
        runner = p.start()
        eventually(lambda: "Running" in runner.log)
        texts = [f"message-{number}" for number in range(4)]
        for lost, text in enumerate(texts, 1):
            # In turn, the answer to the hop and the answer to the send.
            proxy.lose_answer_to((text.upper() if lost % 2 else text).encode())
            p.app.pipe("in").send(text)
            eventually(lambda lost=lost: proxy.answers_lost == lost)
            p.duto("wait")
        runner.stop()
        p.assert_once("out", map(str.upper, texts))


@pytest.mark.parametrize("kind", NETWORKED)
@pytest.mark.slow
def test_runners_whose_clocks_differ_by_ten_minutes_steal_no_lease(servers, tmp_path, kind):
    if not shutil.which("faketime"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Run: apt-get install faketime")
    with Project(tmp_path, servers.shared(kind).new_url()) as project:
        project.write("""
            @app.filter("in", to="out", workers=1)
            def work(number):
                note("starts", time.time())
                wait_for("go")
                return number
        """)
        project.send("in", range(2))
        runners = []
        for offset in ("+0", "+10m"):
            wrapper = ["faketime", "-m", "-f", offset]
            runners.append(project.spawn("run", "app.py", "--lease", 2, "--drain", wrapper=wrapper))
            eventually(lambda: len(project.notes("starts")) == len(runners))
        time.sleep(6)
        project.touch("go")
        for runner in runners:
            runner.finish()
        early, late = map(float, project.notes("starts"))
        assert late - early > 590
        assert sorted(project.bodies("out")) == [0, 1]


def test_a_hop_between_brokers_drops_its_repeat(anywhere, tmp_path):
    """The runner dies after committing the outputs and before removing the input."""
    home = tmp_path / "home"
    home.mkdir()
    with Project(home, f"sqlite:///{home}/duto.db") as project:
        project.write(f"""
            import random

            app.pipe("in", url={anywhere.url!r})

            @app.filter("in", to="inner", workers=1)
            def first(text):
                note("calls")
                return random.random()

            if not Path("calls.notes").exists():
                from duto.brokers.stores.sqlite import SqliteStore
                forward = SqliteStore.forward
                SqliteStore.forward = lambda *given: (forward(*given), os._exit(9))
        """)
        anywhere.send("in", ["a"])
        project.drain("--lease", 1, code=9)
        first_output = project.bodies("inner")
        project.drain("--lease", 1)
        assert len(project.notes("calls")) == 2
        assert len(first_output) == 1
        assert project.bodies("inner") == first_output
        assert anywhere.bodies("in") == []

        refused = project.duto("send", "in", "b", code=2).stderr
        assert "on another broker" in refused
        assert "s3cret" not in refused + json.dumps(project.status())


def test_edge_pipes_on_another_broker_with_a_join_inside(anywhere):
    anywhere.write(f"""
        app = duto.Pipeline(url="sqlite:///inner.db")
        app.pipe("in", url={anywhere.url!r})
        app.pipe("out", url={anywhere.url!r})
        app.filter("in", to="orders", name="enter")(lambda count: count)
        app.filter("orders", to="parts", name="split")(lambda count: (n for n in range(count)))
        app.join("parts", of="orders", to="out", name="total")(lambda parts: sum(parts))
    """)
    anywhere.send("in", range(30))
    anywhere.drain()
    anywhere.assert_once("out", [sum(range(count)) for count in range(30)])


@pytest.mark.parametrize("option", ["ordered=True", "rate=5"])
def test_what_a_broker_lacks_is_refused_at_start_with_the_way_out(project, option):
    project.write(f"app.filter('in', {option})(lambda text: None)")
    refusal = project.drain("--url", "amqp://127.0.0.1:1", code=2).stderr
    assert f"RabbitMQ, which does not support {option.partition('=')[0]}" in refusal
    assert "only the edge pipes" in refusal
