"""Running a pipeline from a program of one's own."""

import pytest

from tests.project import eventually, is_running

UPPER = """
    @app.filter("in", to="out")
    def upper(text: str) -> str:
        return text.upper()
"""


@pytest.mark.parametrize(
    "how",
    ["app.run(drain=True)", "app.start(drain=True).wait()", "with app.start(): wait_for_output()"],
)
def test_a_script_runs_its_own_filters(project, how):
    project.write(f"""{UPPER}
    def wait_for_output():
        while not app.pipe("out").peek():
            time.sleep(0.02)

    if __name__ == "__main__":
        app.pipe("in").send("hello")
        {how}
        status = app.status()
        print(status.pipes["out"].ready, status.filters["upper"].processed, status.runners)
    """)
    assert project.python("app.py").stdout == "1 1 0\n"


@pytest.mark.parametrize("call", ["app.run(drain=True)", "app.start()"])
def test_an_unguarded_run_is_refused_with_the_remedy(project, call):
    project.write(f"{UPPER}\n    {call}")
    assert '__name__ == "__main__"' in project.python("app.py", code=1).stderr
    assert '__name__ == "__main__"' in project.drain(code=2).stderr


def test_a_filter_that_a_worker_cannot_import_is_refused(project):
    project.write("""
        if __name__ == "__main__":
            app.filter("in")(lambda text: None)
            app.run(drain=True)
    """)
    assert "Define it at the top level" in project.python("app.py", code=1).stderr


def test_a_background_run_ends_with_its_program(project):
    project.write(f"""{UPPER}
    if __name__ == "__main__":
        import psutil
        app.start()
        for process in psutil.Process().children(recursive=True):
            note("pids", process.pid)
        os._exit(0)
    """)
    project.python("app.py")
    assert len(project.notes("pids")) == 2
    eventually(lambda: not any(is_running(int(pid)) for pid in project.notes("pids")))


def test_the_url_option_wins_in_workers_too(project):
    project.write("""
        app = duto.Pipeline(url="sqlite:///wrong.db")

        @app.filter("in")
        def work(text):
            app.pipe("side").send(text)
    """)
    project.send("in", ["a"])
    project.drain("--url", project.url)
    assert project.bodies("side") == ["a"]
    assert not (project.folder / "wrong.db").exists()


def test_a_renamed_filter_carries_on_with_its_pipe(project):
    project.write(UPPER)
    project.send("in", ["a"])
    project.drain()
    project.write(UPPER.replace("def upper", "def shout"), "package.py")
    project.send("in", ["b"])
    project.duto("run", "package:app", "--drain")
    assert {n: f["processed"] for n, f in project.status()["filters"].items()} == {"shout": 2}


def test_a_worker_may_have_a_pool_of_its_own(project):
    project.write("""
        from concurrent.futures import ProcessPoolExecutor

        @app.filter("in", to="out")
        def work(numbers):
            with ProcessPoolExecutor(1) as pool:
                return list(pool.map(abs, numbers))
    """)
    project.send("in", [[-1, -2]])
    project.drain()
    assert project.bodies("out") == [[1, 2]]
