"""The server, as programs and operators meet it."""

import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.project import Project, eventually, is_running
from tests.servers.redis import RedisServer

PIPELINE = """
    @app.filter("in", to="out", workers=1)
    def slow(n):
        if n < 0:
            raise duto.Reject("negative")
        time.sleep(0.05)
        return n
"""
PURGE = {"action": "delete", "pipe": "in", "all": True}


def metrics_of(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def health_becomes(client, status):
    eventually(lambda: client.get("/healthz").status_code == status)


def test_beside_a_run_it_measures_guards_and_ends_with_it(project, reach):
    project.write(PIPELINE)
    runner = project.start("--dashboard", "0")
    client = reach(runner)
    project.send("in", [-1, *range(6000)])

    # One worker passes at most 1,200 a minute, so this backlog asks for several.
    eventually(
        lambda: (
            client.get("/healthz").is_success
            and metrics_of(client).get(("duto_filter_desired_workers", "slow"), 0) >= 4
        )
    )
    found = metrics_of(client)
    assert all(name.startswith("duto_") for name, *_ in found)
    assert found["duto_runners",] == found["duto_filter_workers", "slow"] == 1
    assert found["duto_pipe_messages", "in", "dead"] == 1
    assert found["duto_filter_processed_total", "slow"] > 0

    assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
    port = client.base_url.port
    assert client.get("/", headers={"Host": f"localhost:{port}"}).status_code == 200
    assert client.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200
    for headers in (
        {"Host": f"rebound.example:{port}"},
        {"Host": "127.0.0.1.example", "Origin": "http://127.0.0.1.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert client.get("/api/overview", headers=headers).status_code == 403
        assert client.post("/api/dead", json=PURGE, headers=headers).status_code == 403
    as_form = {"Content-Type": "text/plain"}
    assert client.post("/api/dead", json=PURGE, headers=as_form).status_code == 415

    for path, body, words in (
        ("dead", {"action": "delete", "pipe": "in"}, "Give one of"),
        ("dead", PURGE | {"pipe": "a b"}, "'a b'"),
        ("scale", {"filter": "slow", "workers": 0}, "at least one worker"),
        ("scale", [], "cannot be read"),
        ("pause", {"filter": "slw", "paused": True}, "Did you mean 'slow'?"),
        ("what-if", {"slow": -1}, "Workers"),
    ):
        refusal = client.post(f"/api/{path}", json=body)
        assert refusal.status_code == 400
        assert words in refusal.text
    assert client.post("/api/dead", json={**PURGE, "all": False, "ids": []}).json() == {"count": 0}
    assert client.post("/api/dead", json=PURGE).json() == {"count": 1}
    assert metrics_of(client)["duto_pipe_messages", "in", "dead"] == 0

    [child] = [p for p in runner.descendants() if "duto.dashboard" in p.cmdline()]
    assert project.url not in " ".join(child.cmdline())
    runner.kill()
    eventually(lambda: not is_running(child.pid))


def test_a_token_is_needed_for_all_but_health(project, reach, monkeypatch):
    monkeypatch.setenv("DUTO_DASHBOARD_TOKEN", "open sesame")
    dashboard = project.spawn("dashboard", "0")
    client, bearer = reach(dashboard), {"Authorization": "Bearer open sesame"}

    assert client.get("/healthz").status_code == 503
    assert "no Duto store" in client.get("/api/overview", headers=bearer).text
    assert not (project.folder / "duto.db").exists()
    project.send("in", [1])
    health_becomes(client, 200)

    for path in ("/", "/static/main.js", "/metrics", "/api/overview"):
        assert client.get(path).status_code == 401
    assert client.post("/api/dead", json=PURGE).status_code == 401
    for wrong in (b"Bearer open", b"Bearer", b"Basic !", b"Basic \xe9", b"Bearer \xff"):
        assert client.get("/", headers={b"Authorization": wrong}).status_code == 401
    assert client.get("/", auth=("open sesame", "")).status_code == 401
    assert client.get("/", auth=("anyone", "open sesame")).status_code == 200
    assert client.get("/", headers=bearer | {"Host": "duto.example"}).status_code == 200
    foreign = bearer | {"Origin": "http://other.example"}
    assert client.post("/api/dead", json=PURGE, headers=foreign).status_code == 403

    dashboard.send_signal(signal.SIGINT)
    dashboard.finish()
    assert "sesame" not in dashboard.log
    assert "Traceback" not in dashboard.log


def test_health_follows_the_broker(tmp_path, own_servers, reach):
    server = own_servers.start(RedisServer)
    with Project(tmp_path, server.new_url()) as project:
        project.send("in", [1])
        dashboard = project.spawn("dashboard", "0")
        client = reach(dashboard)
        health_becomes(client, 200)
        server.kill()
        health_becomes(client, 503)
        server.start()
        health_becomes(client, 200)
        server.freeze()
        health_becomes(client, 503)
        dashboard.stop()
        assert "Traceback" not in dashboard.log


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("eighty", "[HOST:]PORT"),
        ("70000", "[HOST:]PORT"),
        ("0.0.0.0:0", "Set DUTO_DASHBOARD_TOKEN"),
        ("{busy}", "already in use"),
    ],
)
def test_a_bad_address_is_refused_before_the_run(project, address, words):
    project.write(PIPELINE)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = address.format(busy=busy.getsockname()[1])
        [line] = project.drain("--dashboard", address, code=2).stderr.splitlines()
    assert words in line
    assert not (project.folder / "duto.db").exists()


def test_a_missing_extra_is_named(project):
    without = "import sys; sys.modules['uvicorn'] = None; from duto.cli import main; main()"
    [line] = project.python("-c", without, "dashboard", "0", code=2).stderr.splitlines()
    assert ".[dashboard]" in line
