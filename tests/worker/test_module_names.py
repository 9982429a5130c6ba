"""Users' files that are named like modules of the standard library."""

import pytest

# The `duto` command, which unlike `python -m duto` does not start with the folder on its path.
DUTO = ("-P", "-m", "duto")

FILTERS = """
import queue
queue.SimpleQueue

@app.filter("in", to="next", concurrency=2, attempts=1)
def threads(text):
    return text.upper()

@app.filter("next", to="out", attempts=1)
async def tasks(text):
    return await asyncio.to_thread(text.__add__, "!")
"""


@pytest.mark.parametrize("name", ["queue.py", "logging.py"])
def test_the_pipelines_file_may_have_any_name(project, name):
    project.write(FILTERS, name)
    project.send("in", ["a"])
    project.python(*DUTO, "run", name, "--drain")
    assert project.bodies("out") == ["A!"]


def test_neighbours_that_nobody_imports_do_no_harm(project):
    for name in ("random", "select", "types", "asyncio", "concurrent", "ssl", "email", "heapq"):
        (project.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    (project.folder / "app.py").write_text("""
import duto

app = duto.Pipeline()

@app.filter("in", to="out", concurrency=2, attempts=1)
async def work(text):
    return text.upper() + "!"
""")
    project.send("in", ["a"])
    project.python(*DUTO, "run", "app.py", "--drain")
    assert project.bodies("out") == ["A!"]


def test_a_program_keeps_the_neighbour_that_it_imports(project):
    (project.folder / "queue.py").write_text("MARK = '!'")
    (project.folder / "app.py").write_text("""
import duto, queue

app = duto.Pipeline()

@app.filter("in", to="out", concurrency=2, attempts=1)
def work(text):
    from queue import MARK
    return text + MARK

if __name__ == "__main__":
    app.run(drain=True)
""")
    project.send("in", ["a"])
    project.python("app.py")
    assert project.bodies("out") == ["a!"]


def test_a_neighbour_that_cannot_be_imported_is_named(project):
    (project.folder / "types.py").write_text("Order = dict")
    project.write("from types import Order")
    errors = project.python(*DUTO, "run", "app.py", code=1).stderr
    assert errors.endswith("types.py has the name of Python's own module 'types'. Rename it.\n")
    assert "Rename it" in project.python(*DUTO, "run", "types", code=2).stderr
