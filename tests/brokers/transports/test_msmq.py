"""MSMQ, on Mono's System.Messaging over RabbitMQ. .NET never loads in this process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from duto.brokers import open_broker
from duto.brokers.transports.msmq import MsmqQueue, wire
from duto.brokers.transports.msmq.address import Address
from duto.brokers.transports.transport import Stored
from duto.errors import UsageError
from duto.model.envelope import BYTES, MAX_HEADER_BYTES, Envelope
from tests.brokers.transports.msmq.dotnet import (
    MONO_CLIENT,
    PROVIDER,
    compile_program,
    require_mono,
)
from tests.project import Project, eventually

ROOT = Path(__file__).parents[3]
EITHER_KIND = pytest.mark.parametrize("transactional", ["true", "false"])


@pytest.fixture
def mono(monkeypatch):
    require_mono()
    for name, value in PROVIDER.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(MONO_CLIENT), prepend=os.pathsep)


@pytest.fixture
def host(mono, servers):
    """Mono uses the default virtual host, which is emptied for each test."""
    server = servers.shared("rabbitmq")
    server.evaluate(
        '[rabbit_amqqueue:delete(Q, false, false, <<"test">>) '
        '|| Q <- rabbit_amqqueue:list(<<"/">>)], ok'
    )
    return f"127.0.0.1:{server.port}"


@EITHER_KIND
def test_conformance_and_the_other_tests_that_load_dotnet(host, transactional):
    options = ["--noconftest", "-o", "markers=needs", "-p", "no:cacheprovider", "--tb=short"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "tests/brokers/transports/msmq/on_mono.py"],
        cwd=ROOT,
        env=os.environ
        | {"MSMQ_HOST": host, "MSMQ_TRANSACTIONAL": transactional, "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        timeout=230,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_uppercase_example_between_two_csharp_programs(host, tmp_path):
    produce = compile_program(ROOT / "examples/dotnet/Producer.cs", tmp_path)
    consume = compile_program(ROOT / "examples/dotnet/Consumer.cs", tmp_path)
    produce(host, "João <&>\r\n日本")
    with Project(tmp_path, f"msmq://{host}") as project:
        run = project.duto("run", ROOT / "examples/uppercase.py", "--drain")
        assert (run.stdout, "not transactional" in run.stderr) == ("", True)
        status = json.loads(project.duto("status", "--json").stdout)
        assert status["pipes"]["sample_transformed"]["ready"] == 1
    assert "Received: JOÃO <&>\r\n日本\n" in consume(host)


@EITHER_KIND
@pytest.mark.slow
def test_sigkill_of_the_runner_loses_nothing(host, tmp_path, transactional):
    with Project(tmp_path, f"msmq://{host}?transactional={transactional}") as project:
        project.write(
            """
            @app.filter("in", to="out", workers=1, attempts=2, backoff=0.1)
            def double(number: int) -> int:
                note("started", number)
                if number == 20:
                    wait_for("go")
                if number == 30:
                    raise ValueError("thirty")
                time.sleep(0.02)
                return 2 * number
            """
        )
        project.duto("send", "in", *range(40))
        for reached in ("8", "20"):  # Among commits, and then in a call.
            runner = project.start()
            eventually(lambda reached=reached: reached in project.notes("started"))
            runner.kill()
            runner.wait()
        project.touch("go")
        said = project.drain(code=3).stderr
        assert ("are transactional" in said) == (transactional == "true")
        printed = project.duto("receive", "out", "--json").stdout.splitlines()
        outputs = [(line["body"], line["id"]) for line in map(json.loads, printed)]
        distinct = outputs if transactional == "true" else set(outputs)
        assert sorted(body for body, _ in distinct) == [2 * n for n in range(40) if n != 30]
        assert {(d["body"], d["attempts"]) for d in project.dead("in")} == {("30", 2)}


def test_an_unreachable_server_is_one_line(mono, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with Project(tmp_path, f"msmq://127.0.0.1:{closed.getsockname()[1]}") as project:
            [line] = project.duto("send", "in", "a", code=1).stderr.splitlines()
    assert "MSMQ on '127.0.0.1:" in line
    assert "reachable" in line


def test_mono_without_its_client_names_the_remedy(mono, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].removeprefix(str(MONO_CLIENT)))
    with Project(tmp_path, "msmq://.") as project:
        assert "add tests/mono" in project.duto("send", "in", "a", code=2).stderr


def test_opening_a_broker_does_not_load_dotnet():
    code = (
        "import sys, duto.brokers; duto.brokers.open_broker('msmq://.').close(); "
        "sys.exit('clr' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "url", ["msmq://", "msmq://./queue", "msmq://.?transactional=1", "msmq://me:secret@host"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(UsageError, match="Write msmq://HOST") as refusal:
        open_broker(url)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("host", "path"),
    [
        (".", r".\private$\orders"),
        (socket.gethostname().upper(), r".\private$\orders"),
        ("far.example", r"FormatName:DIRECT=OS:far.example\private$\orders"),
        ("192.0.2.1", r"FormatName:DIRECT=TCP:192.0.2.1\private$\orders"),
    ],
    ids=["dot", "own name", "name", "address"],
)
def test_a_pipe_is_a_private_queue(host, path):
    assert Address.parse(f"msmq://{host}").path("orders") == path


@pytest.mark.parametrize(
    ("size", "headers"),
    [(MsmqQueue.max_body_bytes, {"h": "x" * MAX_HEADER_BYTES}), (wire.MESSAGE_BYTES - 1000, None)],
    ids=["ours", "another program's"],
)
def test_the_largest_dead_letter_still_fits(size, headers):
    envelope = Envelope("id", "id", bytes(size), BYTES, headers=headers)
    sent = wire.write(Stored(envelope, error="é" * 10**5, traceback="t" * 10**6))
    assert len(sent.body) + len(sent.extension) <= wire.MESSAGE_BYTES
    found = wire.read(sent)
    assert found.envelope == envelope
    assert found.error.startswith("é" * 100)
