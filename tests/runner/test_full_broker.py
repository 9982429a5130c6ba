"""A Redis server at its `maxmemory`, where only draining can make room."""

import pytest
import redis

import duto
from duto.model.envelope import MIB
from tests.project import Project, eventually
from tests.servers.redis import RedisServer

GROWER = """
@app.filter("in", to="large", workers=1)
def grow(text):
    return text + "x" * 100_000

@app.filter("large", workers=1)
def sink(text):
    note("sunk", text.split()[0])
"""


@pytest.fixture
def server(own_servers):
    return own_servers.start(RedisServer, appendonly="no")


@pytest.fixture
def admin(server):
    with redis.Redis(host="127.0.0.1", port=server.port) as client:
        yield client


@pytest.fixture
def on_redis(server, tmp_path):
    with Project(tmp_path, server.new_url()) as made:
        yield made


def used(admin):
    return admin.info("memory")["used_memory"]


def send(project, count, padding=0):
    project.send("in", (f"{number} {'.' * padding}" for number in range(count)))


def assert_all_sunk(project, count):
    assert sorted(map(int, project.notes("sunk"))) == list(range(count))


def test_a_filter_that_fills_the_server_waits_for_its_sink(on_redis, admin):
    on_redis.write(GROWER)
    send(on_redis, 600)
    limit = used(admin) + 6 * MIB
    admin.config_set("maxmemory", limit)
    on_redis.drain("--only", "sink")
    assert on_redis.status()["shortages"] == []
    on_redis.duto("pause", "sink")
    runner = on_redis.start()
    [shortage] = eventually(lambda: on_redis.status()["shortages"])
    assert "maxmemory" in shortage
    eventually(lambda: "maxmemory" in runner.log)
    assert "its maxmemory is" in on_redis.duto("status").stdout
    assert on_redis.status()["pipes"]["large"]["ready"] * 100_000 < limit
    on_redis.duto("resume", "sink")
    on_redis.duto("wait")
    runner.stop()
    assert_all_sunk(on_redis, 600)
    assert on_redis.status()["shortages"] == []


def test_a_server_that_is_full_of_that_filters_input_is_drained(on_redis, admin):
    on_redis.write(GROWER)
    send(on_redis, 200, padding=10_000)
    admin.config_set("maxmemory", 1)
    on_redis.drain()
    assert_all_sunk(on_redis, 200)


def test_outputs_from_another_broker_do_not_hold_up_the_sink(project, server, admin):
    project.write(f"app.pipe('large', url={server.new_url()!r})" + GROWER)
    send(project, 100)
    admin.config_set("maxmemory", 1)
    project.drain()
    assert_all_sunk(project, 100)


def test_a_limit_that_is_set_during_a_call_is_followed(on_redis, admin):
    on_redis.write(
        GROWER.replace("    return", "    note('began')\n    wait_for('go')\n    return")
    )
    send(on_redis, 50)
    runner = on_redis.start("--drain")
    eventually(lambda: on_redis.notes("began"))
    admin.config_set("maxmemory", 1)
    on_redis.touch("go")
    runner.finish()
    assert_all_sunk(on_redis, 50)


def test_history_does_not_fill_a_small_server(on_redis, admin):
    on_redis.write("app.filter('in', workers=1)(lambda number: None)")
    on_redis.send("in", range(60_000))
    admin.config_set("maxmemory", 4 * MIB)
    on_redis.drain()
    assert duto.Pipeline(url=on_redis.url).pipe("in").send("there is room")
