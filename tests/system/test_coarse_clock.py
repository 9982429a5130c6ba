"""Before Python 3.13, the clocks of `time` tick every 15.6 ms on Windows. Wine's are finer."""

import json
import os
import time
from itertools import pairwise

import pytest

from duto.system import clock

TICK = 1 / 64

COARSE_CLOCKS = f"""
import importlib.util, sys, time

def coarsen(module, *names):
    for name in (*names, "monotonic", "process_time", "thread_time"):
        for name, tick in ((name, {TICK}), (name + "_ns", {int(TICK * 1e9)})):
            read = getattr(module, name)
            setattr(module, name, lambda read=read, tick=tick: read() // tick * tick)

def module_from_spec(spec, make=importlib.util.module_from_spec):
    module = make(spec)
    if spec.name == "time":
        # Duto's own copy. Its `time` stands for the precise call that only Windows has.
        coarsen(module, *["time"] if sys.platform == "win32" else [])
    return module

coarsen(time, "time")
importlib.util.module_from_spec = module_from_spec
"""


@pytest.fixture(autouse=True)
def coarse_clocks(tmp_path, monkeypatch):
    """In every process that the test starts."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(COARSE_CLOCKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_hops_shorter_than_a_tick_are_measured_and_kept_in_order(project):
    project.write(f"""
        @app.filter("in", to=["in", "out"], workers=1)
        def count(number: int):
            assert time.time() % {TICK} == 0, "the clock is not coarse"
            began = time.perf_counter()
            while time.perf_counter() < began + 0.001:
                pass
            return duto.Message(number + 1, to="in" if number < 29 else "out")
    """)
    id = project.app.pipe("in").send(0)
    project.drain()

    hops = project.app.trace(id).hops
    assert len(hops) == 30
    assert all(hop.took >= 0.001 for hop in hops)
    for earlier, later in pairwise(hops):
        assert later.parent == earlier.id
        assert later.started_at >= earlier.started_at + earlier.took - 1e-6
    figures = json.loads(project.duto("explain", "--json").stdout)["filters"]["count"]
    assert figures["median"] > 0.0009


def test_messages_sent_within_a_tick_keep_their_order_and_their_own_times(project):
    project.write("""
        for number in range(50):
            app.pipe("p").send(number)
    """)
    project.python("app.py")
    messages = project.app.pipe("p").peek(limit=50)
    assert [message.body for message in messages] == list(range(50))
    assert all(a.sent_at < b.sent_at for a, b in pairwise(messages))
    assert sum(message.sent_at.timestamp() % TICK == 0 for message in messages) < 5


def test_the_wall_clock_tells_the_time():
    before, read, after = time.time(), clock.wall(), time.time()
    assert before - TICK <= read <= after + 2 * TICK
