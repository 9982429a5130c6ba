"""`app.map` and `duto map`, each in a program of its own."""

import json
from contextlib import suppress

import psutil
import pytest

from duto.api.mapping import MOST_AHEAD
from tests.project import eventually

pytestmark = [pytest.mark.needs("store"), pytest.mark.any_store]

SQUARES = """
@app.filter("in", to="out", attempts=1, workers=2)
def square(number: int):
    note("calls", number)
    if number == 13 and not Path("mended").exists():
        raise ValueError("unlucky")
    if number == 7 and Path("slow").exists():
        wait_for("go")
    return number * number
"""


def script(project, code, filters=SQUARES):
    project.write(filters)
    project.write(f"from app import app\n{code}", "script.py")
    return project


def is_idle(project):
    status = project.app.status()
    return status.runners == 0 and not any(p.ready + p.in_flight for p in status.pipes.values())


def test_results_come_in_order_with_failures_raised_or_in_place(anywhere):
    code = """
results = list(app.map("in", range(600), reply="out", errors="return"))
assert [n for n, result in enumerate(results) if result != n * n] == [13]
assert (results[13].state, results[13].error) == ("failed", "ValueError: unlucky")
assert list(app.map("in", [], reply="out")) == []
before = []
try:
    before += app.map("in", iter(range(600)), reply="out")
finally:
    print(before[-1])
"""
    done = script(anywhere, code).python("script.py", code=1)
    assert done.stdout == "144\n"
    for words in ("JobFailed", "input 13 of the map", "in square"):
        assert words in done.stderr
    assert is_idle(anywhere)
    assert len(anywhere.dead("in")) == 2


def test_a_slow_input_holds_up_only_the_order(project):
    code = """
Path("slow").touch()
unordered = app.map("in", range(12), reply="out", ordered=False, many=True)
assert sorted(next(unordered) for _ in range(11)) == [[n * n] for n in range(12) if n != 7]
Path("go").touch()
assert list(unordered) == [[49]]
"""
    script(project, code).python("script.py")


def test_an_endless_input_is_read_only_so_far_and_leaving_cancels_the_rest(anywhere):
    code = """
from itertools import count
numbers = count(100)
for result in app.map("in", numbers, reply="out"):
    if result == 150 * 150:
        break
print(next(numbers))
"""
    assert 150 < int(script(anywhere, code).python("script.py").stdout) < MOST_AHEAD
    assert is_idle(anywhere)


def test_ctrl_c_ends_running_calls_and_cancels_the_rest(project):
    project.touch("slow")
    script(project, "print(list(app.map('in', [7] * 50, reply='out')))")
    command = project.spawn(program=["script.py"])
    eventually(lambda: project.notes("calls"))
    command.interrupt()
    assert command.wait(60) != 0
    assert command.log.rstrip().endswith("KeyboardInterrupt")
    assert command.log.count("Traceback") == 1
    assert is_idle(project)


def test_a_map_that_is_still_held_at_exit_is_cancelled_quietly(project):
    project.touch("slow")
    code = "held = app.map('in', [2, *[7] * 50], reply='out')\nassert next(held) == 4"
    assert script(project, code).python("script.py").stderr == ""
    assert is_idle(project)


def test_a_bad_input_is_named_after_the_results_before_it(project):
    code = """
import threading
for result in app.map("in", [2, 3, threading.Lock(), 4], reply="out"):
    print(result)
"""
    done = script(project, code).python("script.py", code=1)
    assert done.stdout.split() == ["4", "9"]
    assert "Input 2 of the map" in done.stderr


def test_a_named_map_that_was_killed_redoes_only_what_was_in_flight(anywhere):
    code = """
numbers = [-1 if n == 5 and Path("mended").exists() else n for n in range(2000)]
results = []
for result in app.map("in", numbers, reply="out", name="tuesday", errors="return"):
    results.append(result)
    if len(results) == 1333 and not Path("mended").exists():
        note("killed")
        time.sleep(600)
assert results == [n * n for n in numbers]
"""
    first = script(anywhere, code).spawn(program=["script.py"])
    eventually(lambda: anywhere.notes("killed"))
    for process in (*first.descendants(), first):
        with suppress(psutil.NoSuchProcess):  # Workers end with their runner.
            process.kill()
    before = len(anywhere.notes("calls"))
    anywhere.touch("mended")
    anywhere.python("script.py")
    again = sorted(map(int, anywhere.notes("calls")[before:]))
    assert [n for n in again if n < 1333] == [-1, 13]
    assert len(again) == len(set(again))
    anywhere.python("script.py")
    assert len(anywhere.notes("calls")) == before + len(again)


def test_a_live_runner_is_used_and_replaced_if_it_goes(project):
    filters = """
import psutil

@app.filter("in", to="out")
def parent(_):
    return psutil.Process().ppid()  # Wine lacks what `os.getppid` calls.
"""
    code = """
def inputs():
    yield from range(3)
    wait_for("gone")
    yield from range(3)

for result in app.map("in", inputs(), reply="out"):
    print(result)
"""
    script(project, code, filters)
    runner = project.start()
    eventually(lambda: "Running" in runner.log)
    project.write("from app import app\nprint(*app.map('in', [1], reply='out'))", "one.py")
    assert int(project.python("one.py").stdout) in [
        runner.pid,
        *(p.pid for p in runner.descendants()),
    ]
    command = project.spawn(program=["script.py"])
    runner.stop()
    project.touch("gone")
    command.finish()
    assert len(command.log.split()) == 6


def test_a_killed_runner_of_the_maps_own_is_replaced_but_not_for_ever(project):
    filters = """
import psutil

@app.filter("in", to="out", workers=1)
def kill_runner(text):
    if text == "always" or (text == "once" and not Path("killed").exists()):
        Path("killed").touch()
        family = psutil.Process().parents()
        next(p for p in family if "duto.runner" in p.cmdline()).kill()
        time.sleep(60)
    return text
"""
    script(project, "import sys\nprint(*app.map('in', sys.argv[1:], reply='out'))", filters)
    assert project.python("script.py", "a", "once", "b").stdout == "a once b\n"
    assert "runner died 3 times" in project.python("script.py", "always", code=1).stderr


def test_a_full_pipe_slows_the_reading_and_stops_nothing(project):
    code = (
        "assert list(app.map('in', range(14, 80), reply='out')) == [n * n for n in range(14, 80)]"
    )
    script(project, code, SQUARES + "app.pipe('in', capacity=5)").python("script.py")


def test_the_command_prints_a_line_for_each_record(project):
    project.write("""
        @app.filter("in", to="out")
        def describe(row: dict):
            if not row["name"].isalpha():
                raise duto.Reject("no name")
            yield from {"ann": ["Ann"], "bo": [{"n": 1}], "cy": ["a\\nb"], "di": [], "ed": "ed"}[
                row["name"]
            ]
    """)
    (project.folder / "people.csv").write_text("name;age\nann;1\nbo;2\n?;3\ncy;4\ndi;5\ned;6\n")
    command = "map", "app.py", "in", "--reply", "out", "--file", "people.csv"
    done = project.duto(*command, code=3)
    assert done.stdout.splitlines() == ["Ann", '{"n":1}', "", '"a\\nb"', "", '["e","d"]']
    assert "Record 3 failed: no name" in done.stderr
    lines = project.duto(*command, "--json", "--name", "monday", code=3).stdout.splitlines()
    expected = ["Ann", {"n": 1}, {"error": "no name"}, "a\nb", None, ["e", "d"]]
    assert list(map(json.loads, lines)) == expected
    assert "Did you mean 'in'" in project.duto(*command[:2], "inn", *command[3:], code=2).stderr
