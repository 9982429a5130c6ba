"""Explaining real runners that fail, die, restart their workers or share a store."""

import pytest

from duto.cli.options import connect
from duto.control.overview import read_overview
from duto.dashboard import metrics
from tests.project import eventually

pytestmark = pytest.mark.any_store


def explained_as(project, constraint, limit, also=lambda found: True):
    def look():
        found = project.app.explain()
        return (found.constraint, found.limit) == (constraint, limit) and also(found) and found

    return eventually(look)


def test_filters_that_fail_or_hold(project):
    project.write("""
        @app.filter("in", backoff=600)
        def broken(number):
            raise ValueError("no such column")

        @app.filter("calls")
        def caller(number):
            raise duto.Pause(600)
    """)
    project.send("in", range(30))
    runner = project.start()
    found = explained_as(project, "broken", "failing")
    assert "no such column" in found.error
    assert "no such column" in found.summary
    project.app.pipe("in").purge(all=True)

    project.send("calls", [1])
    eventually(lambda: project.app.status().filters["caller"].hold)
    found, status = project.app.explain(), project.app.status()
    assert (found.constraint, found.limit, found.throughput) == ("caller", "failing", 0)
    assert found.error == status.filters["caller"].hold.error
    assert (status.constraint, status.seconds_left) == ("caller", None)
    runner.stop()
    assert "Workers:" not in runner.log


def test_a_dead_runner_leaves_its_filter_unserved(project):
    project.write("""
        app.filter("in", to="middle", name="first", workers=1)(lambda n: time.sleep(0.05) or n)
        app.filter("middle", name="second", workers=1)(lambda n: None)
    """)
    project.send("in", range(1, 5000))
    doomed = project.start("--only", "first", "--lease", 3)
    survivor = project.start("--only", "second")
    explained_as(project, "first", "workers", lambda found: len(found.filters) == 2)
    doomed.kill()
    found = explained_as(project, "first", "unserved")
    assert f"(process {doomed.pid})" in found.summary
    assert "--only first" in found.advice
    assert "first" not in found.filters
    assert project.app.status().seconds_left is None
    survivor.stop()


def test_each_pipeline_of_a_store_has_its_own_explanation(project):
    project.write("""
        app = duto.Pipeline(name="bounded")
        app.filter("in", name="slow", workers=(1, 2))(lambda n: time.sleep(0.1))
    """)
    project.write(
        """
        app = duto.Pipeline(name="spent")
        app.filter("other", name="brief", workers=1, max_calls=1)(lambda n: time.sleep(0.01))
        """,
        "other.py",
    )
    for pipe in ("in", "other"):
        project.send(pipe, range(5000))
    runners = [project.start(), project.spawn("run", "other.py")]

    def look():
        each = project.app.explain(what_if={}).pipelines
        named = {name: (one.constraint, one.limit) for name, one in each.items()}
        is_named = named == {"bounded": ("slow", "workers"), "spent": ("brief", "workers")}
        return is_named and each["bounded"].filters["slow"].workers == 2 and each

    each = eventually(look)
    assert each["bounded"].recommended == {"slow": 2}
    assert "bounded by workers=(1, 2)" in each["bounded"].advice
    assert "`duto profile slow`" in each["bounded"].advice
    assert "Restarting its workers" in each["spent"].summary
    assert "Raise max_calls" in each["spent"].advice
    assert project.app.explain(what_if={"brief": 2}).advice.startswith("With brief=2")

    locator = connect(project.url)
    lines = [f'duto_filter_constraint{{filter="{name}"}} 1' for name in ("slow", "brief")]
    lines.append('duto_pipeline_limit{limit="workers",pipeline="bounded"} 1')
    eventually(lambda: all(map(metrics.render(read_overview(locator)).decode().count, lines)))
    locator.connections.close()
    for runner in runners:
        runner.stop()
    text = project.duto("explain").stdout
    assert "Pipeline bounded\nslow was" in text
    assert "Pipeline spent\n" in text


def test_a_collect_is_one_filter_and_shared_workers_are_a_budget(project):
    project.write("""
        app.filter("in", to="rows", name="read")(lambda n: time.sleep(0.02) or n)
        app.collect("rows", size=5, wait=0.2, name="write")(lambda batch: time.sleep(0.3))
    """)
    project.send("in", range(1, 5000))
    runner = project.start("--workers", 1)
    found = explained_as(project, "write", "workers", lambda found: "take turns" in found.summary)
    assert found.filters.keys() == found.recommended.keys() == {"read", "write"}
    assert "--workers" in found.advice
    runner.stop()
