"""Each gets one line that names the cause, and loses nothing."""

import apsw
import pytest


def refusal(project, *arguments, code=2):
    done = project.duto(*arguments, code=code)
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("status --url mysql://me:hunter2@db/x", "is not a broker URL"),
        ("status --url sqlite:///missing.db", "There is no Duto store"),
        ("send p x --url sqlite:///no/folder/x.db", "folder exists"),
        ("send p x --url sqlite:///app.py", "not a Duto store"),
        ("send p x --prio 3", "--priority"),
        ("send p x --priority 9", "from 0 to 7"),
        ("send p --json {", "is not JSON"),
        ("send p", "either BODY arguments or --file"),
        ("send p x --follow", "--follow needs --file"),
        ("send p --file - --follow --dedupe-by id", "Lines have no fields"),
        ("receive p --follow --peek", "same messages for ever"),
        ("send ../p x", "not a pipe name"),
        ("run missing.py", "no file missing.py"),
        ("run missing", "no module 'missing'"),
        ("run app.py:ap", "Did you mean 'app'"),
        ("run app.py --only wrok", "Did you mean 'work'"),
        ("run app.py --lease 0.01", "0.5 or more"),
        ("run app.py --reload --drain", "Give one of them"),
        ("run missing.py --reload", "no file missing.py"),
        ("run app.py --heartbeat no/beat", "cannot touch 'no/beat'"),
        ("try app.py wrok x", "Did you mean 'work'"),
        ("try app.py work", "either a BODY or --dead"),
        ("try app.py work --dead nope", "no dead letter 'nope'"),
        ("run twice.py", "twice.py, line 21: Pipe 'p' has two filters"),
        ("dead retry p", "either ids or --all"),
        ("dead retry p nope", "no dead letter for 'nope'"),
        ("pause nobody", "No runner has recorded a filter"),
        ("scale work many", "whole number"),
        ("explain --what-if work", "FILTER=N"),
        ("trace nope", "No hop is on record"),
    ],
)
def test_wrong_usage(project, command, words):
    project.write("app.filter('p', name='work')(lambda text: None)")
    project.write("app.filter('p', name='a')(print)\napp.filter('p', name='b')(print)", "twice.py")
    project.send("p", ["kept"])
    files = {path.name for path in project.folder.iterdir()}
    line = refusal(project, *command.split())
    assert words in line
    assert "hunter2" not in line
    assert project.bodies("p") == ["kept"]
    assert {path.name for path in project.folder.iterdir()} - {"__pycache__"} == files


def test_a_store_from_a_newer_version(project):
    project.duto("send", "p", "a")
    connection = apsw.Connection(str(project.folder / "duto.db"))
    connection.pragma("user_version", 99)
    connection.execute("UPDATE format SET oldest_writer = 99")
    connection.close()
    project.write("app.filter('p')(lambda text: None)")
    assert "Upgrade Duto" in refusal(project, "status")
    assert "Upgrade Duto" in refusal(project, "run", "app.py")


def test_a_missing_extra_gives_the_install_command(project):
    (project.folder / "redis.py").write_text("raise ModuleNotFoundError('No module named redis')")
    assert 'pip install ".[redis]"' in refusal(project, "status", "--url", "redis://127.0.0.1:1")


def test_purge_asks_first(project):
    first, _, _ = project.duto("send", "p", "a", "b", "c").stdout.split()
    project.duto("purge", "p", first)
    assert "--yes" in project.duto("purge", "p", code=2).stderr
    project.duto("purge", "p", input="n\n", code=1)
    assert project.bodies("p") == ["b", "c"]
    project.duto("purge", "p", input="y\n")
    assert project.bodies("p") == []
