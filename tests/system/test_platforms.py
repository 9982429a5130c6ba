"""What differs between operating systems: process trees, consoles, paths and encodings."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from duto.brokers.stores.sqlite import SqliteStore
from duto.model.envelope import TEXT, Envelope, Outgoing
from duto.system.channel import start_child
from tests.project import PATIENCE, eventually, is_running

on_windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows")

UPPER = "app.filter('in', to='out', name='upper')(lambda text: text.upper())"

# The call's child leaves a process behind and ends, so no line of parents leads to that process.
HOLDS_THE_GIL = """
    ORPHAN = '''
    import subprocess, sys
    print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"],
                           stdout=subprocess.DEVNULL).pid)
    '''

    @app.filter("in", workers=1, attempts=1, timeout={timeout})
    def work(text):
        import re
        note("pids", int(subprocess.check_output([sys.executable, "-c", ORPHAN])))
        note("pids", os.getpid())
        re.match("(a+)+b", "a" * 99)
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="there a thread watches for the runner's end")
def test_a_killed_runner_takes_a_worker_that_holds_the_gil_and_its_orphans(project):
    project.write(HOLDS_THE_GIL.format(timeout=None))
    project.send("in", ["a"])
    runner = project.start()
    eventually(lambda: len(project.notes("pids")) == 2)
    assert all(is_running(int(pid)) for pid in project.notes("pids"))
    runner.kill()
    eventually(lambda: not any(is_running(int(pid)) for pid in project.notes("pids")))


def test_a_crash_in_native_code_is_named(project):
    project.write("""
        import faulthandler

        @app.filter("in", attempts=1)
        def work(text):
            if os.name == "posix":
                faulthandler._sigsegv()
            faulthandler._raise_exception(faulthandler._EXCEPTION_ACCESS_VIOLATION)
    """)
    project.send("in", ["a"])
    project.drain(code=3)
    [letter] = project.dead("in")
    assert ("SIGSEGV" if os.name == "posix" else "access violation") in letter["error"]


def test_a_childs_last_message_outlives_it(tmp_path, monkeypatch):
    (tmp_path / "last_words.py").write_text(
        "import os\nfrom duto import system\nfrom duto.system.channel import Channel\n"
        "channel = Channel(system.inherit()[0], str)\nchannel.send('farewell')\nos._exit(0)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    child = start_child("last_words", "test", str)
    child.channel.send("never read")
    assert child.process.wait(PATIENCE) == 0
    assert child.channel.next() == "farewell"
    with pytest.raises(EOFError):
        child.channel.next()
    child.release()


def test_workers_use_the_runners_virtual_environment(project):
    folder = project.folder / "env"
    venv.create(folder, system_site_packages=True, symlinks=os.name == "posix")
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    Path(paths["purelib"], "outer.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    project.write("app.filter('in', to='out', name='work')(lambda text: sys.prefix)")
    project.send("in", ["a"])
    command = [Path(paths["scripts"], "python"), "-m", "duto", "run", "app.py", "--drain"]
    done = subprocess.run(command, cwd=project.folder, env=project.environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert [Path(prefix) for prefix in project.bodies("out")] == [folder]


def test_stores_and_blobs_in_a_folder_with_an_awkward_name(project):
    folder = project.folder / "Łódź & 100% #1"
    folder.mkdir()
    project.url = f"sqlite:///{folder / 'duto.db'}"
    project.write(f"""
        app = duto.Pipeline(blobs={f"file://{folder / 'blobs'}"!r})
        {UPPER}

        if __name__ == "__main__":
            app.pipe("in").send("a" * 300_000)
            app.run(drain=True)
            assert [message.body for message in app.pipe("out").peek()] == ["A" * 300_000]
    """)
    project.python("app.py")
    assert (folder / "duto.db").exists()
    assert len(list((folder / "blobs").iterdir())) == 1


def raw(project, *arguments, **options):
    """A command's bytes, where redirected text is in a Windows code page."""
    done = subprocess.run(
        [sys.executable, "-m", "duto", *arguments],
        cwd=project.folder,
        env=project.environment | {"PYTHONIOENCODING": "cp1252"},
        **{"input": b"", "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_redirected_data_is_utf8_with_its_own_line_ends(project):
    text = "Łukasz\r\nJoão\n\x1a😀"
    raw(project, "send", "p", "--file", "-", input="Дмитрий\r\n".encode())
    project.send("p", [text])
    assert raw(project, "receive", "p", "--peek").stdout == f"Дмитрий\n{text}\n".encode()
    paths = raw(project, "receive", "p", "--out", "Łódź").stdout.decode().splitlines()
    assert [(project.folder / p).read_bytes().decode() for p in paths] == ["Дмитрий", text]


def test_text_can_go_to_the_null_device_which_windows_calls_a_terminal(project):
    project.send("p", ["Łukasz"])
    raw(project, "receive", "p", stdout=subprocess.DEVNULL)
    assert project.bodies("p") == []


def test_json_logs_are_json_in_any_code_page(project):
    project.write("import logging\napp.filter('in', name='work')(lambda text: logging.error(text))")
    project.send("in", ["João 😀"])
    lines = raw(project, "run", "app.py", "--drain", "--log-format", "json").stderr.splitlines()
    assert "João 😀" in [json.loads(line)["message"] for line in lines]


def test_an_id_that_names_a_windows_device_is_not_used_for_a_file(project):
    store = SqliteStore(project.url, create=True)
    store.send([Outgoing("p", Envelope(id, id, id.encode(), TEXT)) for id in ("nul", "COM1")])
    store.close()
    project.duto("receive", "p", "--out", "saved")
    saved = {path.read_text(): path.stem for path in (project.folder / "saved").iterdir()}
    assert sorted(saved) == ["COM1", "nul"]
    assert not set(saved) & set(saved.values())


@on_windows
def test_a_store_on_a_share_is_warned_of(tmp_path):
    [warning] = SqliteStore(r"sqlite:///\\localhost\share\duto.db", create=False).warnings()
    assert "network file system" in warning
    assert SqliteStore(f"sqlite:///{tmp_path}/duto.db", create=False).warnings() == []


@on_windows
def test_no_more_workers_start_than_select_can_watch(project):
    project.write("""
        import duto.system.windows
        duto.system.windows.MAX_CHILDREN = 1
        app.filter("in", name="work", workers=2)(lambda text: None)
    """)
    assert "at most 1 workers" in project.drain(code=1).stderr


HELD_CALL = """
    @app.filter("in", to="out", workers=1, attempts=1)
    def work(text):
        note("started")
        wait_for("go")
        return text

    if __name__ == "__main__":
        with app.start() as run:
            try:
                run.wait()
            except KeyboardInterrupt:
                pass
"""


@pytest.mark.parametrize("program", ["-m duto run app.py", "app.py"])
def test_ctrl_c_lets_the_running_call_finish(project, program):
    project.write(HELD_CALL)
    project.send("in", ["a"])
    command = project.spawn(program=program.split())
    eventually(lambda: project.notes("started"))
    command.interrupt()
    eventually(lambda: "Stopping" in command.log)
    project.touch("go")
    command.finish()
    assert project.bodies("out") == ["a"]


@on_windows
def test_ctrl_break_lets_the_running_call_finish(project):
    """Wine cannot press it, so the runner and the worker each raise it."""
    project.write(f"""{HELD_CALL}
    import threading

    def press():
        wait_for("started.notes")
        signal.raise_signal(signal.SIGBREAK)
        Path(f"{{os.getpid()}}.pressed").touch()

    threading.Thread(target=press, daemon=True).start()
    """)
    project.send("in", ["a"])
    runner = project.start()
    eventually(lambda: "Stopping" in runner.log and len([*project.folder.glob("*.pressed")]) == 2)
    project.touch("go")
    runner.finish()
    assert project.bodies("out") == ["a"]
