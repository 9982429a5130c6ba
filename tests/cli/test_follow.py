import subprocess
import sys

import pytest

from tests.project import PATIENCE, Project, eventually
from tests.servers.redis import RedisServer


def fed(project, *arguments):
    """A send whose standard input stays open."""
    return subprocess.Popen(
        [sys.executable, "-m", "duto", "send", "p", "--file", "-", *arguments],
        cwd=project.folder,
        env=project.environment,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
    )


def test_a_growing_file_reaches_a_follower_that_started_first(project):
    receiver = project.spawn("receive", "p", "--follow")
    eventually(lambda: "no Duto store" in receiver.log)
    with (project.folder / "log.csv").open("wb", buffering=0) as log:
        log.write("Id;Name\r\n1;João\r\n".encode("cp1252"))
        options = "--follow", "--encoding", "cp1252", "--dedupe-by", "id"
        sender = project.spawn("send", "p", "--file", "log.csv", *options)
        eventually(lambda: "João" in receiver.log)
        log.write(b"1;again\r\n2;b\r\n3;ha")
        eventually(lambda: '"b"' in receiver.log)
    sender.stop()
    receiver.stop()
    assert receiver.log.splitlines()[1:] == ['{"Id":"1","Name":"João"}', '{"Id":"2","Name":"b"}']
    assert "Sent 2 messages. Left out 1 duplicate." in sender.log
    assert "'3;ha'" in sender.log
    assert not any(project.status()["pipes"].get("p", {}).values())


def test_standard_input_goes_on_past_bad_records(project):
    with fed(project, "--follow", "--json", "--dedupe-by", "id", "--key", "k") as sender:
        sender.stdin.write(b'{"id": 1}\n')
        assert eventually(lambda: project.app.pipe("p").peek())[0].key == "k"
        _, log = sender.communicate(b'\x1b[2J\n{"no": 2}\n{"id": 3}', PATIENCE)
    assert (sender.returncode, project.bodies("p")) == (2, [{"id": 1}, {"id": 3}])
    bad_json, no_field, *_, summary = log.decode().splitlines()
    assert bad_json.startswith("Standard input, line 2")
    assert bad_json.endswith(r"'\x1b[2J'")
    assert no_field.startswith("Standard input, line 3 has no field 'id'")
    assert "2 bad records" in summary


def test_an_input_that_stays_open_is_explained(project):
    with fed(project) as sender:
        sender.stdin.write(b"a\n")
        assert b"nothing is sent until it ends. Add --follow" in sender.stderr.readline()
        sender.communicate(b"b\n", PATIENCE)
    assert project.bodies("p") == ["a", "b"]


@pytest.mark.posix("named pipes")
def test_a_named_pipe_has_many_writers_and_a_stop_waits_for_room(project):
    project.write("app.pipe('p', capacity=2)\napp.filter('in', to='p')(lambda body: body)")
    project.drain()
    subprocess.run(["mkfifo", fifo := project.folder / "fifo"], check=True)
    sender = project.spawn("send", "p", "--file", "fifo", "--follow")
    for count, text in enumerate(["a\n", "b\nc\n"], 1):
        fifo.write_text(text)
        eventually(lambda count=count: len(project.bodies("p")) == count)
    sender.interrupt()
    eventually(lambda: "waits for room" in sender.log)
    assert project.duto("receive", "p", "--follow", "--limit", 3).stdout == "a\nb\nc\n"
    sender.finish()


def test_both_followers_outwait_a_broker(own_servers, tmp_path):
    server = own_servers.start(RedisServer)
    # The usual patience of a call would hide an outage of under 30 s from the followers.
    hasty = (
        "import duto.cli, duto.control.connections as c; c.PATIENCE_SECONDS = 0; duto.cli.main()"
    )
    with Project(tmp_path, server.new_url()) as project, (tmp_path / "log").open("wb", 0) as log:
        sender = project.spawn("send", "p", "--file", "log", "--follow", program=("-c", hasty))
        receiver = project.spawn("receive", "p", "--follow", program=("-c", hasty))
        log.write(b"before\n")
        eventually(lambda: "before" in receiver.log)
        server.kill()
        log.write(b"during\n")
        eventually(lambda: all("Trying again" in each.log for each in (sender, receiver)))
        server.start()
        eventually(lambda: "during" in receiver.log)
        sender.stop()
        receiver.stop()
