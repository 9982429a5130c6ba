"""How far the outputs of calls under way can take a pipe past its capacity."""

import pytest

from tests.project import eventually

CAPACITY = 10
QUIET = 3000
"""The messages before this one give no output."""

FILTERS = {
    "serial": """
        @app.filter(PIPE, to="out", name=PIPE, workers=2)
        def work(number):
            yield from [number] * FAN_OUT if number >= QUIET else ()
    """,
    "batch": """
        @app.filter(PIPE, to="out", name=PIPE, workers=1, batch=20, batch_wait=0.01)
        def work(numbers):
            return [number if number >= QUIET else None for number in numbers]
    """,
    "async": """
        @app.filter(PIPE, to="out", name=PIPE, workers=1, concurrency=20)
        async def work(number):
            return number if number >= QUIET else None
    """,
}


def most_held(fan_out, at_once):
    """The bound for one runner, whose workers take this many messages in their calls."""
    return CAPACITY + at_once * fan_out


def write(project, kind, pipes=("in",), fan_out=1, url=None):
    project.write(f"""
        QUIET, FAN_OUT = {QUIET}, {fan_out}
        app.pipe("out", capacity={CAPACITY}, url={url!r})
    """ + "".join(FILTERS[kind].replace("PIPE", repr(pipe)) for pipe in pipes))  # fmt: skip
    for pipe in pipes:
        project.send(pipe, range(QUIET + 2000))


def settled(project, pipes):
    """The pipes' depths, once `out` is full and nothing is under way."""
    found = project.status()["pipes"]
    is_full = found.get("out", {}).get("ready", 0) >= CAPACITY
    return found if is_full and not any(found[pipe]["in_flight"] for pipe in pipes) else None


@pytest.mark.parametrize(
    ("kind", "fan_out", "at_once"),
    [("serial", 1, 2), ("serial", 30, 2), ("batch", 1, 20), ("async", 1, 20)],
)
def test_a_run_of_messages_without_outputs_does_not_loosen_a_capacity(
    project, kind, fan_out, at_once
):
    write(project, kind, fan_out=fan_out)
    assert "'out' is full (capacity 10)" in project.drain(code=1).stderr
    given = project.bodies("out")
    assert CAPACITY <= len(given) <= most_held(fan_out, at_once)
    assert {*project.bodies("in"), *given} >= {*range(QUIET, QUIET + 2000)}


def test_the_bound_holds_for_each_runner_whatever_its_feeders(project):
    write(project, "serial", pipes=("left", "right"))
    runners = [project.start() for _ in range(2)]
    eventually(lambda: all("Running" in runner.log for runner in runners))
    eventually(lambda: settled(project, ("left", "right")))
    for runner in runners:
        runner.stop()
    assert len(project.bodies("out")) <= 2 * most_held(1, at_once=4)


def test_the_bound_holds_on_another_broker(project):
    url = f"sqlite:///{project.folder / 'other.db'}"
    write(project, "serial", url=url)
    project.drain(code=1)
    held = project.app.pipe("out", url=url).peek(limit=10_000)
    assert CAPACITY <= len(held) <= most_held(1, at_once=2)


def test_the_bound_holds_for_the_calls_of_a_join(project):
    project.write(f"""
        app.pipe("out", capacity={CAPACITY})
        app.filter("in", to="parts", name="split")(lambda number: number)
        app.filter("parts", to="out", name="work", workers=1)(lambda number: number)
        app.join("out", of="in", name="bind")(lambda parts: None)
    """)
    project.send("in", range(2000))
    project.drain("--only", "split")
    project.drain("--only", "work", code=1)
    assert CAPACITY <= project.status()["pipes"]["out"]["ready"] <= most_held(1, at_once=1)
