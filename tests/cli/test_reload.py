import os
import signal
import time

import pytest

from duto.cli.reloading.edits import edits, project_folders
from tests.project import eventually, is_running

APP = """
    import words

    @app.filter("in", to="out", workers=1)
    def work(text):
        note("began")
        wait_for("go")
        return f"{text} {words.VERSION}"
"""


def set_version(project, text):
    """Always with one time, as for quick edits, which Python's compiled copy then hides."""
    (draft := project.folder / "draft").write_text(text)
    os.utime(draft, (1e9, 1e9))
    draft.replace(project.folder / "words.py")


def test_edits_restart_the_runner_and_lose_nothing(project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    project.write(APP)
    set_version(project, "VERSION = 1")
    project.send("in", ["a", "b"])
    runner = project.start("--reload")
    eventually(lambda: project.notes("began"))
    set_version(project, "VERSION = 2")
    eventually(lambda: "Stopping" in runner.log)
    project.touch("go")
    eventually(lambda: runner.log.count("Running work") == 2)
    project.send("in", ["c"])
    eventually(lambda: "c 2" in project.bodies("out"))
    assert "a 1" in project.bodies("out")

    set_version(project, "VERSION = (")
    eventually(lambda: "Waiting for an edit" in runner.log)
    assert "SyntaxError" in runner.log
    project.send("in", ["d"])
    set_version(project, "VERSION = 3")
    eventually(lambda: "d 3" in project.bodies("out"))
    family = runner.descendants()
    runner.stop()
    eventually(lambda: not any(is_running(process.pid) for process in family))
    assert sorted(body[0] for body in project.bodies("out")) == list("abcd")


def test_no_process_outlives_a_parent_that_is_killed(project):
    project.write(APP)
    set_version(project, "VERSION = 1")
    project.send("in", ["a"])
    runner = project.start("--reload", "--grace", 1000)
    eventually(lambda: project.notes("began"))
    family = runner.descendants()
    assert len(family) >= 2
    runner.kill()
    eventually(lambda: not any(is_running(process.pid) for process in family))


def test_only_the_projects_own_python_files_count(tmp_path):
    folder = tmp_path.resolve() / ".hidden" / "project"
    others = ["env/lib/a.py", "env/pyvenv.cfg", ".git/a.py", "duto.db", "run.log", ".#a.py"]
    files = [folder / name for name in [*others, "package/own.py"]]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    batches = edits([folder])
    next(batches)
    for file in files:
        file.write_text("edited")
    assert next(filter(None, batches)) == {files[-1]}


def test_code_outside_the_working_folder_is_watched_too(tmp_path, monkeypatch):
    here, package = tmp_path.resolve() / "here", tmp_path.resolve() / "shop"
    (package / "inner").mkdir(parents=True)
    here.mkdir()
    for name in ("__init__.py", "inner/__init__.py", "inner/app.py"):
        (package / name).write_text("raise SystemExit")
    monkeypatch.chdir(here)
    monkeypatch.syspath_prepend(tmp_path)
    assert project_folders("../shop/inner/app.py:app") == [here, package]
    assert project_folders("shop.inner.app") == [here, package]


@pytest.mark.posix("signal handlers that interrupt the runner's loop")
def test_the_heartbeat_follows_the_runners_loop(project):
    project.write("""
        def hang(*_):
            note("hung")
            wait_for("go")

        signal.signal(signal.SIGUSR1, hang)
        app.filter("in", workers=1)(lambda text: None)
    """)
    runner, beat = project.start("--heartbeat", "beat"), project.folder / "beat"
    eventually(beat.exists)
    runner.send_signal(signal.SIGUSR1)
    eventually(lambda: project.notes("hung"))
    beat.unlink()
    time.sleep(1.6)  # A thread that beat for the loop would do so meanwhile.
    assert not beat.exists()
    project.touch("go")
    eventually(beat.exists)
    runner.stop()
