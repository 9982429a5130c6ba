"""Filters that fail, hang or kill their workers."""

import os

import pytest

from tests.project import eventually, is_running

pytestmark = pytest.mark.any_store


def test_a_failure_is_retried_with_growing_pauses_then_kept_with_its_traceback(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", attempts=3, backoff=0.2)
        def work(message: duto.Message[str]):
            note("tries", f"{message.id} {message.attempt} {time.time()}")
            if not Path("mended").exists():
                raise KeyError("no such thing")
            return message.body
    """)
    id = anywhere.app.pipe("in").send("a")
    assert "failed attempt 1 of 3" in anywhere.drain(code=3).stderr
    ids, attempts, times = zip(*map(str.split, anywhere.notes("tries")), strict=True)
    assert (ids, attempts) == ((id,) * 3, ("1", "2", "3"))
    assert float(times[1]) - float(times[0]) >= 0.2
    assert float(times[2]) - float(times[1]) >= 0.4
    [letter] = anywhere.dead("in")
    assert (letter["id"], letter["body"], letter["attempts"]) == (id, "a", 3)
    assert letter["error"] == "KeyError: 'no such thing'"
    assert 'app.py", line' in letter["traceback"]

    anywhere.touch("mended")
    anywhere.duto("dead", "retry", "in", id)
    anywhere.drain()
    assert anywhere.notes("tries")[-1].startswith(f"{id} 1 ")
    assert anywhere.bodies("out") == ["a"]


@pytest.mark.parametrize("wait", ["time.sleep(5)", "ctypes.PyDLL(None).sleep(5)"])
def test_a_call_of_five_leases_starts_once(project, wait):
    project.write(f"""
        import ctypes

        @app.filter("in", to="out")
        def work(text):
            note("starts")
            {wait}
            return text
    """)
    project.send("in", ["a"])
    runners = [project.start("--lease", 1, "--drain") for _ in range(2)]
    for runner in runners:
        runner.finish()
    assert len(project.notes("starts")) == 1
    assert project.bodies("out") == ["a"]


def test_a_body_of_the_wrong_type_is_dead_at_once_and_intact(anywhere):
    anywhere.write("""
        @app.filter("in", to="out")
        def double(number: int) -> int:
            return 2 * number
    """)
    anywhere.send("in", [*range(50), b"\xff\x00", *map(str, range(50, 99))])
    anywhere.drain(code=3)
    assert sorted(anywhere.bodies("out")) == list(range(0, 198, 2))
    [letter] = anywhere.dead("in")
    assert (letter["body"], letter["attempts"]) == ("/wA=", 1)


@pytest.mark.parametrize(
    "options", ["", "concurrency=4,", "batch=8,"], ids=["serial", "threads", "batch"]
)
def test_only_the_message_that_kills_its_worker_is_charged(project, options):
    project.write(f"""
        @app.filter("in", to="out", {options} attempts=2, backoff=0, workers=2)
        def work(given):
            if 57 in (given if isinstance(given, list) else [given]):
                os.kill(os.getpid(), 9)
            return given
    """)
    project.send("in", range(100))
    project.drain(code=3)
    assert sorted(project.bodies("out")) == [n for n in range(100) if n != 57]
    [letter] = project.dead("in")
    assert (letter["body"], letter["attempts"]) == (57, 2)
    assert ("SIGKILL" if os.name == "posix" else "exit code 9") in letter["error"]
    failed = project.status()["filters"]["work"]["failed"]
    assert failed > 2 if "batch" in options else failed == 2  # Each batch that fails counts too.


def test_a_long_call_holds_up_none_of_its_claim(project):
    project.write("""
        @app.filter("in", to="out", workers=4)
        def work(number: int):
            if number == 1000:
                wait_for("go")
            elif number > 1000:
                time.sleep(0.1)
            return number
    """)
    project.send("in", range(1041))
    runner = project.start("--drain")
    eventually(lambda: len(project.bodies("out")) == 1040)
    project.touch("go")
    runner.finish()
    assert sorted(project.bodies("out")) == list(range(1041))


def test_a_timeout_ends_the_worker_and_its_children(project):
    project.write("""
        @app.filter("in", to="out", timeout=2, attempts=1)
        def work(text):
            if text == "hang":
                command = [sys.executable, "-c", "import time; time.sleep(300)"]
                child = subprocess.Popen(command, start_new_session=True)
                note("pids", os.getpid())
                note("pids", child.pid)
                child.wait()
            return text
    """)
    project.send("in", ["a", "hang", "b"])
    project.drain(code=3)
    assert sorted(project.bodies("out")) == ["a", "b"]
    assert "timeout=2" in project.dead("in")[0]["error"]
    assert [is_running(int(pid)) for pid in project.notes("pids")] == [False, False]


def test_an_async_timeout_cancels_that_call_alone(project):
    project.write("""
        @app.filter("in", to="out", timeout=2, attempts=1, concurrency=5, workers=1)
        async def work(text):
            note("pids", os.getpid())
            try:
                await asyncio.sleep(300 if text == "hang" else 0)
            except asyncio.CancelledError:
                note("cancelled", text)
                raise
            return text
    """)
    project.send("in", ["a", "hang", "b"])
    project.drain(code=3)
    assert project.notes("cancelled") == ["hang"]
    assert len(project.notes("pids")) == 3
    assert sorted(project.bodies("out")) == ["a", "b"]


def test_max_calls_replaces_workers_and_closes_each(project):
    project.write("""
        @app.filter("in", to="out", max_calls=3, workers=1)
        class Leaky(duto.Filter):
            def process(self, number):
                return os.getpid()

            async def close(self):
                note("closed", os.getpid())
    """)
    project.send("in", range(8))
    project.drain()
    pids = project.bodies("out")
    assert sorted(map(pids.count, set(pids))) == [2, 3, 3]
    assert set(map(int, project.notes("closed"))) == set(pids)


def test_replaced_workers_leave_no_descriptor_open(project):
    project.write("""
        import psutil

        @app.filter("in", to="out", max_calls=1, workers=1)
        def descriptors_of_runner(_):
            return psutil.Process().parent().num_fds()
    """)
    project.send("in", range(15))
    project.drain()
    counts = project.bodies("out")
    assert min(counts[-3:]) < max(counts[:3]) + 4


def test_dead_workers_are_freed_without_a_search_for_cycles(project):
    project.write("""
        import gc, logging

        @app.filter("in", to="out", workers=1, backoff=0)
        def die_once(message: duto.Message):
            if message.attempt == 1:
                os._exit(1)
            return message.body

        def count_workers(record):
            kinds = [type(thing).__name__ for thing in gc.get_objects()]
            note("kept", kinds.count("WorkerProcess"))
            return True

        logging.getLogger("duto").addFilter(count_workers)
        gc.disable()
    """)
    project.send("in", range(6))
    project.drain()
    assert len(project.bodies("out")) == 6
    assert len(project.notes("kept")) > 6
    assert max(map(int, project.notes("kept"))) == 1


@pytest.mark.parametrize(
    "code",
    [
        "raise OSError('no model')",
        """
        @app.filter("in")
        class Work(duto.Filter):
            def __init__(self):
                raise OSError('no model')

            def process(self, text): ...
        """,
    ],
    ids=["module", "init"],
)
def test_code_that_fails_to_load_stops_the_start_and_charges_nothing(project, code):
    project.write(code)
    project.send("in", ["a"])
    errors = project.drain(code=1).stderr
    assert 'app.py", line' in errors
    assert errors.endswith("OSError: no model\n")
    with project.app.pipe("in").receive() as messages:
        assert [(m.body, m.attempt) for m in messages] == [("a", 1)]


def test_a_message_that_keeps_killing_runners_becomes_a_dead_letter(project):
    project.write("""
        import psutil

        @app.filter("in", to="out", workers=1)
        def work(text):
            if text == "poison":
                os.kill(psutil.Process().ppid(), 9)
                time.sleep(300)
            return text
    """)
    project.send("in", ["poison", "a", "b"])
    deaths = 0
    while project.start("--drain").wait(90) in (-9, 9):
        deaths += 1
        assert deaths < 15
    assert sorted(project.bodies("out")) == ["a", "b"]
    assert "10 runners in a row" in project.dead("in")[0]["error"]


def test_a_batch_that_raises_is_halved(project):
    project.write("""
        @app.filter("in", to="out", batch=64, batch_wait=60, attempts=1, workers=1)
        def work(numbers: list[int]):
            note("sizes", len(numbers))
            if 37 in numbers:
                raise ValueError("one of these")
            return numbers
    """)
    project.send("in", range(64))
    project.drain(code=3)
    assert list(map(int, project.notes("sizes"))) == [
        64,
        64,
        32,
        32,
        16,
        16,
        8,
        8,
        4,
        4,
        2,
        2,
        1,
        1,
    ]
    assert [letter["body"] for letter in project.dead("in")] == [37]
    assert len(project.bodies("out")) == 63


def test_a_worker_that_cannot_be_replaced_is_reported_and_stops_no_other_filter(project):
    project.write("""
        @app.filter("in", to="out", workers=1, max_calls=1, name="save")
        class Save(duto.Filter):
            def __init__(self):
                if Path("down").exists() and not Path("up").exists():
                    note("tries")
                    raise ConnectionError("no database")

            def process(self, text):
                Path("down").touch()
                return text

        app.filter("other", to="out", name="other")(lambda text: text)
    """)
    project.send("in", ["a", "b"])
    runner = project.start()
    eventually(lambda: len(project.notes("tries")) > 5)
    project.send("other", ["c"])
    eventually(lambda: project.bodies("out") == ["a", "c"])
    assert "Trying again in" in runner.log
    assert "keeps trying: ConnectionError: no database" in project.duto("status").stdout
    project.touch("up")
    eventually(lambda: project.bodies("out") == ["a", "c", "b"])
    eventually(lambda: project.status()["filters"]["save"]["start_error"] is None)
    runner.stop()


def test_a_run_inside_an_except_block_keeps_its_grace_and_closes_its_filters(project):
    project.write("""
        @app.filter("in", to="out", workers=1)
        class Work(duto.Filter):
            def process(self, text):
                note("starts")
                wait_for("go")
                return text

            def close(self):
                note("closed")

        if __name__ == "__main__":
            try:
                raise KeyError("no setting")
            except KeyError:
                app.run()
    """)
    project.send("in", ["a"])
    runner = project.spawn(program=["app.py"])
    eventually(lambda: project.notes("starts"))
    runner.terminate()
    eventually(lambda: "Stopping" in runner.log or runner.poll() is not None)
    project.touch("go")
    runner.finish()
    assert (project.bodies("out"), project.notes("closed")) == (["a"], [""])
