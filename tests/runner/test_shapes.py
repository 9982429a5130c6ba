"""Concurrency, batches, order, priority, rate and back-pressure, in real runners."""

import json
import threading
import time

import pytest

import duto
from duto.brokers.interface import Feature
from tests.project import eventually

pytestmark = pytest.mark.any_store


def test_a_thousand_async_calls_wait_together_in_one_worker(project):
    project.write("""
        @app.filter("in", to="out", concurrency=1000, workers=1)
        class Gather(duto.Filter):
            def __init__(self):
                self.everyone = asyncio.Barrier(1000)

            async def process(self, number: int):
                await self.everyone.wait()
                yield os.getpid()
    """)
    project.send("in", range(1000))
    project.drain()
    pids = project.bodies("out")
    assert (len(pids), len(set(pids))) == (1000, 1)


def test_threads_share_one_instance(project):
    project.write("""
        import threading

        @app.filter("in", to="out", concurrency=8, workers=1)
        class Gather(duto.Filter):
            def __init__(self):
                self.everyone = threading.Barrier(8)

            def process(self, number: int):
                return self.everyone.wait()
    """)
    project.send("in", range(8))
    project.drain()
    assert sorted(project.bodies("out")) == list(range(8))


def test_a_batch_has_a_result_for_each_message(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", batch=10, batch_wait=3, attempts=1, workers=1)
        def work(numbers: list[int]):
            note("sizes", len(numbers))
            return [None if n == 3 else ValueError("bad") if n == 4 else n for n in numbers]
    """)
    anywhere.send("in", range(20))
    anywhere.drain(code=3)
    assert anywhere.notes("sizes") == ["10", "10"]
    assert sorted(anywhere.bodies("out")) == [0, 1, 2, *range(5, 20)]
    assert [letter["body"] for letter in anywhere.dead("in")] == [4]


@pytest.mark.needs(Feature.ORDERED)
def test_each_key_stays_in_order_through_retries(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", ordered=True, workers=8, backoff=0.05)
        def work(message: duto.Message[int]):
            if message.body % 10 == 3 and message.attempt == 1:
                raise OSError("once")
            return message.body
    """)
    anywhere.send("in", [duto.Message(n, key=str(n // 7 % 20)) for n in range(400)])
    anywhere.drain()
    arrived = anywhere.bodies("out")
    for key in range(20):
        assert [n for n in arrived if n // 7 % 20 == key] == [
            n for n in range(400) if n // 7 % 20 == key
        ]


def test_a_dead_letter_holds_its_key_and_no_other(project):
    project.write("""
        @app.filter("in", to="out", ordered=True)
        def work(text):
            if text == "a1" and not Path("mended").exists():
                raise duto.Reject("not yet")
            return text
    """)
    project.send("in", [duto.Message(text, key=text[0]) for text in ("a1", "a2", "b1", "b2")])
    project.drain(code=3)
    assert project.bodies("out") == ["b1", "b2"]
    assert "behind another of the same key" in project.duto("status").stdout
    project.duto("wait", code=3)
    project.touch("mended")
    project.duto("dead", "retry", "in", "--all")
    project.drain()
    assert project.bodies("out") == ["b1", "b2", "a1", "a2"]


def test_priority_ttl_and_dedupe_from_the_command_line(project):
    project.write("""
        @app.filter("in", workers=1)
        def work(text):
            note("order", text)
    """)
    project.duto("send", "in", "low", "--priority", 0)
    first = project.duto("send", "in", "plain", "--dedupe", "k").stdout
    assert project.duto("send", "in", "repeat", "--dedupe", "k").stdout == first
    project.duto("send", "in", "stale", "--ttl", 0.01)
    project.duto("send", "in", "high", "--priority", 7)
    project.drain(code=3)
    assert project.notes("order") == ["high", "plain", "low"]
    assert "expired" in project.dead("in")[0]["error"]


@pytest.mark.needs(Feature.RATE)
def test_a_rate_holds_across_runners(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", rate=20, workers=2)
        def work(number):
            return time.time()
    """)
    runners = [anywhere.start() for _ in range(2)]
    eventually(lambda: all("Running" in runner.log for runner in runners))
    sent_at = time.time()
    anywhere.send("in", range(62))
    anywhere.duto("wait")
    assert max(anywhere.bodies("out")) - sent_at >= 2.9


@pytest.mark.needs(Feature.CAPACITY)
def test_a_full_pipe_stops_its_feeders_and_then_the_sender(anywhere):
    anywhere.write("""
        app.pipe("in", capacity=10)
        app.pipe("middle", capacity=5)
        app.filter("in", to="middle", name="fast")(lambda number: number)

        @app.filter("middle", to="out", workers=1)
        def slow(number):
            wait_for("go")
            return number
    """)
    runner = anywhere.start()
    eventually(lambda: "Running" in runner.log)
    with pytest.raises(duto.PipeFull) as full:
        anywhere.app.pipe("in").send_many(range(100), timeout=3)
    assert 10 <= full.value.sent <= 20
    rest = threading.Thread(target=anywhere.send, args=("in", range(full.value.sent, 40)))
    rest.start()
    anywhere.touch("go")
    rest.join()
    anywhere.duto("wait")
    runner.stop()
    assert sorted(anywhere.bodies("out")) == list(range(40))


def test_splits_joins_and_cycles_larger_than_a_capacity_do_not_deadlock(project):
    project.write("""
        for pipe in ("orders", "parts", "done", "whole"):
            app.pipe(pipe, capacity=2 if pipe != "orders" else 100)

        @app.filter("orders", to="parts")
        def split(count: int):
            yield from [3] * count

        @app.filter("parts", to=["parts", "done"])
        def count_down(left: int):
            return duto.Message(left - 1, to="parts" if left else "done")

        app.join("done", of="orders", to="whole", name="bind")(lambda parts: len(parts))
        app.filter("whole", to="out", name="last")(lambda count: count)
    """)
    project.send("orders", [30, 0, 20, 10])
    project.drain()
    assert sorted(project.bodies("out")) == [0, 10, 20, 30]


def test_a_drain_that_is_blocked_or_paused_says_so(project):
    project.write("""
        app.pipe("out", capacity=3)
        app.filter("in", to="out", name="work")(lambda number: number)
    """)
    project.send("in", range(10))
    assert "'out' is full (capacity 3) and nothing reads it" in project.drain(code=1).stderr
    assert project.bodies("out") == [0, 1, 2]
    project.duto("pause", "work")
    assert "work is paused" in project.drain(code=1).stderr


def test_a_drain_of_one_filter_waits_for_live_runners_upstream(project):
    project.write("""
        @app.filter("in", to="middle")
        def first(text):
            wait_for("go")
            return text

        app.filter("middle", to="out", name="second")(lambda text: text)
    """)
    project.send("in", ["a"])
    project.drain("--only", "second")
    upstream = project.start("--only", "first")
    eventually(lambda: project.status()["pipes"]["in"]["in_flight"])
    downstream = project.start("--only", "second", "--drain")
    eventually(lambda: "Running" in downstream.log)
    # It counts the pipes between any two looks at what is paused, and so has seen its own empty.
    for command, state in [("pause", "paused"), ("resume", "resumed")] * 2:
        said = downstream.log.count(state)
        project.duto(command, "second")
        eventually(lambda: downstream.log.count(state) > said or downstream.poll() == 0)  # noqa: B023
        assert downstream.poll() is None
    project.touch("go")
    downstream.finish()
    upstream.stop()
    assert project.bodies("out") == ["a"]


def test_msgpack_carries_bytes_as_they_are(project):
    project.write("""
        app.pipe("in", format="msgpack")
        app.pipe("out", format="msgpack")

        @dataclass
        class Page:
            data: bytes

        @app.filter("in", to="out")
        def flip(page: Page):
            return Page(page.data[::-1])
    """)
    project.drain()
    project.send("in", [{"data": b"\0\1\xff"}])
    project.drain()
    assert project.bodies("out") == [{"data": b"\xff\1\0"}]
    assert json.loads(project.duto("receive", "out").stdout) == {"data": "/wEA"}
