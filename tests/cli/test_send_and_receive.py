import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.project import eventually


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_text_json_and_bytes(project):
    [id] = project.duto("send", "p", "João", "--key", "k", "--header", "a=b=c").stdout.split()
    project.duto("send", "p", "--json", '{"n":\n 12345678901234567890.5}', "null")
    project.send("p", [b"\xff", "after"])
    text, number, null, binary, _ = lines(project.duto("receive", "p", "--peek", "--json"))
    assert (text["id"], text["trace"], text["key"], text["headers"]) == (id, id, "k", {"a": "b=c"})
    assert (text["body"], null["body"], binary["body"]) == ("João", None, "/w==")
    assert list(number["body"]) == ["n"]

    stopped = project.duto("receive", "p", code=2)
    assert stopped.stdout == 'João\n{"n":12345678901234567890.5}\nnull\n'
    assert "--out DIR or --json" in stopped.stderr
    paths = project.duto("receive", "p", "--out", "saved").stdout.splitlines()
    assert [(project.folder / path).read_bytes() for path in paths] == [b"\xff", b"after"]
    assert project.bodies("p") == []


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_receive_keeps_what_it_could_not_write(project):
    project.send("p", ["a", "b"])
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "duto", "receive", "p"]
        done = subprocess.run(command, env=project.environment, stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert done.stderr.decode().rstrip().endswith("still in the pipe.")
    assert project.duto("receive", "p", "--limit", 1).stdout == "a\n"
    assert project.bodies("p") == ["b"]


def test_a_bad_file_sends_nothing(project):
    (project.folder / "rows.csv").write_text("id,name\n" + "1,a\n" * 3000 + "2,b,c\n")
    assert "line 3002" in project.duto("send", "p", "--file", "rows.csv", code=2).stderr
    assert project.bodies("p") == []


def test_an_interrupted_load_can_be_run_again(project):
    project.write("app.pipe('p', capacity=40)\napp.filter('p', to='out')(lambda row: row['Id'])")
    project.drain()
    (project.folder / "rows.csv").write_text("Id;Name\n" + "".join(f"{n};x\n" for n in range(99)))
    load = "send", "p", "--file", "rows.csv", "--dedupe-by", "id"
    assert "Sent before this: 40" in project.duto(*load, "--timeout", 0.1, code=1).stderr
    runner = project.start()
    assert "Sent 59 messages. Left out 40 duplicates." in project.duto(*load).stderr
    project.duto("wait")
    runner.stop()
    assert sorted(map(int, project.bodies("out"))) == list(range(99))


def test_a_send_to_an_unknown_pipe_works_and_warns(project):
    project.write("app.filter('orders')(lambda order: None)")
    project.drain()
    warning = project.duto("send", "ordres", "--file", "-", input="a\r\nb").stderr
    assert "Did you mean 'orders'?" in warning
    assert project.bodies("ordres") == ["a", "b"]


def on_a_terminal(project, *arguments, until=None):
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "duto", *arguments],
        cwd=project.folder,
        env=project.environment | {"TERM": "xterm", "COLUMNS": "120"},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while (until is None or until not in shown) and (more := os.read(ours, 65536)):
            shown += more
    process.kill()
    process.wait()
    os.close(ours)
    return shown.decode(errors="replace")


@pytest.mark.posix("pseudo-terminal")
def test_users_text_cannot_steer_a_terminal(project):
    project.write("""
        @app.filter("in")
        def work(text):
            raise duto.Reject(text)
    """)
    hostile = "\x1b]0;owned\x07[bold]"
    project.send("in", [hostile])
    project.send("p", [hostile])
    for command in (["run", "app.py", "--drain"], ["dead", "list", "in"], ["receive", "p"]):
        shown = on_a_terminal(project, *command)
        assert r"\x1b]0;owned\x07[bold]" in shown
        assert "\x07" not in shown


@pytest.mark.posix("pseudo-terminal")
def test_wait_and_watch_are_live_on_a_terminal(project):
    project.write("app.filter('in', name='work')(lambda number: time.sleep(0.05))")
    project.send("in", range(10_000))
    runner = project.start("--workers", 1)
    eventually(lambda: project.status()["constraint"])
    assert "━" in on_a_terminal(project, "wait", until=b" left")
    assert "work *" in on_a_terminal(project, "status", "--watch", until=b"Time left")
    assert "still wait" in project.duto("wait", "--timeout", 0.2, code=1).stderr
    runner.stop()
