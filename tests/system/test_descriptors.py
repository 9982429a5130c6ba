"""Running out of file descriptors gets an error that names the limit, and loses nothing."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")

CAUSE = "run out of file descriptors: too many open files for its limit of 64"
HOARD = """
import resource

hoard = []

def leave_free(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    try:
        while True:
            hoard.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        for _ in range(count):
            os.close(hoard.pop())
"""


@pytest.mark.needs("store")
def test_in_a_sender(anywhere):
    anywhere.write(f"""{HOARD}
duto.Pipeline().pipe("warm").send("so that the client is imported")
for free in range(8):
    leave_free(free)
    try:
        duto.Pipeline().pipe("in").send(free)
    except duto.DutoError as error:
        print(error)
    else:
        print("sent")
""")
    lines = anywhere.python("app.py").stdout
    assert CAUSE in lines
    assert lines.count(CAUSE) + lines.splitlines().count("sent") == 8, lines


def test_in_a_runner_and_as_workers_start(project):
    project.write(f"""{HOARD}
app.filter("in", to="out", name="work", workers=2)(lambda text: text)

if __name__ == "__main__":
    import duto.runner.foreground
    app.status()
    for free in range(40):
        leave_free(free)
        try:
            app.run(drain=True)
            break
        except duto.DutoError as error:
            print(repr(error))
""")
    project.send("in", ["a"])
    errors = project.python("app.py").stdout.splitlines()
    assert [error for error in errors if CAUSE not in error] == []
    assert any("No process could be started" in error for error in errors)
    assert project.bodies("out") == ["a"]


def test_in_the_command(project):
    project.write(f"{HOARD}\napp.filter('in', name='work')(lambda _: None)\nleave_free(0)")
    [line] = project.drain(code=1).stderr.splitlines()
    assert CAUSE in line


def test_in_a_call(project):
    project.write(f"""{HOARD}
import sqlite3

@app.filter("in", attempts=1)
def work(name):
    leave_free(0)
    sqlite3.connect(name)
""")
    project.send("in", ["own.db"])
    project.drain(code=3)
    assert CAUSE in project.dead("in")[0]["error"]
