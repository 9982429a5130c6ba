"""The two web applications, through real HTTP."""

import shutil
from contextlib import suppress
from pathlib import Path

import httpx

from tests.project import PATIENCE, eventually
from tests.servers import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"


def copy(example, project):
    leftovers = shutil.ignore_patterns("*.db*", "*.sqlite3*")
    shutil.copytree(EXAMPLES / example, project.folder, ignore=leftovers, dirs_exist_ok=True)


def client_of(server, port):
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)

    def answers():
        assert server.poll() is None, server.log
        with suppress(httpx.ConnectError), httpx.Client(trust_env=False) as probe:
            return probe.get(client.base_url)

    eventually(answers)
    return client


def test_the_django_shop(project):
    copy("django_shop", project)
    port, manage = free_port(), {"program": ["manage.py"]}
    project.python("manage.py", "migrate")
    server = project.spawn("runserver", "--noreload", f"127.0.0.1:{port}", **manage)
    project.spawn("duto", "run", "shop.pipeline", **manage)
    project.spawn("duto", "run", **manage)
    with client_of(server, port) as client:
        assert client.post("/orders", data={"buyer": "Bo", "cents": 200_000}).status_code == 400
        id = client.post("/orders", data={"buyer": "Ann", "cents": 1200}).json()["id"]
        eventually(lambda: client.get(f"/orders/{id}").json()["receipt"])
        assert client.get(f"/orders/{id}").json() == {"booked": [1200], "receipt": "Ann paid 12.00"}
    assert list(project.app.pipe("paid").dead()) == []
    assert "Ran 2 tests" in project.python("manage.py", "test").stderr


def test_the_fastapi_shop(project):
    copy("fastapi_shop", project)
    port = free_port()
    server = project.spawn("shop:api", "--port", port, program=["-m", "uvicorn"])
    with client_of(server, port) as client:
        project.spawn("run", "shop.py")
        assert client.post("/orders", json={"buyer": "Bo", "cents": 200_000}).status_code == 402
        for cents in (1200, 50):
            job = client.post("/orders", json={"buyer": "Ann", "cents": cents}).json()["job"]
            assert client.get(f"/receipts/{job}").json() == f"Ann paid {cents / 100:.2f}"
        assert client.get("/receipts/nobody").status_code == 404
        assert client.get("/ledger").json() == [1200, 50]
