"""From the release to this version, with the release's own code as a separate process."""

import json
import re
import signal
import socket
from contextlib import closing

import apsw
import pytest
import redis

import duto
from duto.brokers import open_broker
from duto.brokers.interface import FORMAT
from duto.errors import UsageError
from duto.model.records import Depth
from tests.brokers.conformance.holder import Holder, depth
from tests.conftest import TESTS
from tests.formats.fixtures import restore
from tests.project import PATIENCE, Project, eventually
from tests.release.source import ReleasedProject

pytestmark = pytest.mark.needs("store")

COUNT = 3000
PIPELINE = """
@app.filter("in", to="middle", workers=1)
def first(number: int) -> int:
    return number

@app.filter("middle", to="out", workers=1)
def second(number: int):
    is_old = hasattr(duto, "catalog")  # A module that has moved since.
    if is_old and number >= 2000:
        note("stuck")
        wait_for("never")
    return [number, "old" if is_old else "new"]
"""


def beside(project, source):
    (folder := project.folder / "released").mkdir()
    with ReleasedProject(folder, project.url, source) as made:
        yield made


@pytest.fixture
def released(anywhere, source_of):
    """The release's commands, on each store in turn."""
    yield from beside(anywhere, source_of("v1"))


@pytest.fixture
def released_here(project, source_of):
    """On SQLite only, for what does not depend on the store."""
    yield from beside(project, source_of("v1"))


def format_of(project):
    with closing(open_broker(project.url)) as store:
        return store.format()


def start_released_runner(released, *options):
    released.write(PIPELINE)
    runner = released.start("--grace", 0, *options)
    eventually(lambda: "Running" in runner.log)
    return runner


def test_a_new_runner_takes_over_from_a_released_one(anywhere, released, broker):
    old = start_released_runner(released)
    anywhere.write(PIPELINE)
    anywhere.send("in", range(1000))
    with anywhere.app.pipe("out").receive(limit=500, wait=60) as messages:
        received = [(message.trace, message.body) for message in messages]
    assert [hop.filter for hop in anywhere.app.trace(received[0][0]).hops] == ["first", "second"]

    new = anywhere.start()
    eventually(lambda: "This runner waits" in new.log)
    in_the_way = f"pipeline 'default', process {old.pid} on {socket.gethostname()}"
    assert in_the_way in new.log
    assert in_the_way in anywhere.duto("migrate", code=1).stderr

    anywhere.duto("scale", "first", 2)
    anywhere.duto("pause", "second")
    eventually(lambda: anywhere.app.status().filters["first"].workers == 2)
    assert released.status()["filters"]["second"]["paused"]
    anywhere.send("in", range(1000, 2000))
    anywhere.duto("resume", "second")
    eventually(lambda: depth(broker, "out").ready == 1500)
    anywhere.send("in", range(2000, COUNT))
    eventually(lambda: released.notes("stuck"))
    assert (broker.format(), len(broker.runners())) == (1, 1)

    old.stop()
    eventually(lambda: depth(broker, "out").ready == COUNT - 500)
    new.stop()
    assert sorted([body for _, body in received] + anywhere.bodies("out")) == [
        [number, "old" if number < 2000 else "new"] for number in range(COUNT)
    ]
    assert broker.depths(["in", "middle"]) == {"in": Depth(), "middle": Depth()}
    assert (new.log.count("This runner waits"), new.log.count("Upgraded")) == (1, 1)
    assert "Upgrade Duto" in released.drain(code=2).stderr


def test_a_waiting_runner_can_be_stopped_and_start_does_not_wait(project, released_here):
    old = start_released_runner(released_here)
    project.write(
        PIPELINE
        + """
if __name__ == "__main__":
    with app.start():
        pass
    with app.start(drain=True) as run:
        note("started")
        run.wait()
"""
    )
    waiting = project.start()
    script = project.spawn(program=["app.py"])
    eventually(lambda: "This runner waits" in waiting.log and project.notes("started"))
    waiting.stop()
    assert format_of(project) == 1

    old.kill()
    project.send("in", [2000])
    script.finish()
    assert project.bodies("out") == [[2000, "new"]]


def test_a_runner_whose_filter_does_not_load_upgrades_nothing(project, released_here):
    released_here.duto("send", "in", 1)
    project.write(
        """
        @app.filter("in")
        class Broken(duto.Filter):
            def __init__(self):
                raise ValueError("broken")

            def process(self, body):
                pass
        """
    )
    assert "broken" in project.drain(code=1).stderr
    assert format_of(project) == 1


@pytest.mark.any_store
def test_a_runner_leaves_alone_a_store_that_it_only_feeds(project, released, broker):
    old = start_released_runner(released)
    project.write(
        f"""
        app.pipe("in", url={released.url!r}, capacity=100)
        app.filter("source", to="in", name="feed", workers=1)(lambda number: number)
        """
    )
    project.start()
    project.send("source", [1])
    eventually(lambda: depth(broker, "out").ready == 1)
    old.stop()
    assert broker.format() == 1

    assert "Upgraded" in project.duto("migrate", "--url", released.url).stderr
    project.send("source", [2])
    eventually(lambda: depth(broker, "in").ready == 1)


CONNECTED_CLIENT = """
import json

def receive(app):
    with app.pipe("taken").receive() as messages:
        return [message.body for message in messages]

def hold(app):
    with app.pipe("held").receive() as messages:
        bodies = [message.body for message in messages]
        note("connected")
        wait_for("upgraded")
    return bodies

def send_within(app):
    url = os.environ["DUTO_URL"]
    if not url.startswith("postgres"):
        return bool(app.pipe("within").send("a"))
    import psycopg

    with psycopg.connect(url.partition("?")[0]) as connection:
        return bool(app.pipe("within").send("a", connection=connection))

STEPS = {
    "hold": hold,
    "receive": receive,
    "send": lambda app: bool(app.pipe("send").send("a", key="k", dedupe="d")),
    "send_many": lambda app: app.pipe("send_many", capacity=200).send_many(range(100)),
    "send_within": send_within,
    "peek": lambda app: [message.body for message in app.pipe("kept").peek()],
    "status": lambda app: app.status().pipes["kept"].ready,
}
apps, outcomes = {name: duto.Pipeline() for name in STEPS}, {}
for pipe in ("held", "taken", "kept"):
    app.pipe(pipe).send(pipe)
for connected in apps.values():
    connected.status()
for name, step in STEPS.items():
    try:
        outcomes[name] = {"answer": step(apps[name])}
    except duto.DutoError as error:
        outcomes[name] = {"refusal": str(error)}
note("outcomes", json.dumps(outcomes))
"""


def test_a_connected_released_client_is_served_or_refused_clearly(anywhere, released, broker):
    released.write(CONNECTED_CLIENT)
    client = released.spawn(program=["app.py"])
    eventually(lambda: released.notes("connected"))
    anywhere.duto("migrate")
    released.touch("upgraded")
    client.finish()

    outcomes = json.loads(released.notes("outcomes")[0])
    # The right answer, its pipe, and that pipe's load if it was served or refused.
    for name, (answer, pipe, if_served, if_refused) in {
        "hold": (["held"], "held", 0, 1),
        "receive": (["taken"], "taken", 0, 1),
        "send": (True, "send", 1, 0),
        "send_many": (100, "send_many", 100, 0),
        "send_within": (True, "within", 1, 0),
        "peek": (["kept"], "kept", 1, 1),
        "status": (1, "kept", 1, 1),
    }.items():
        refusal = outcomes[name].get("refusal")
        assert "Upgrade Duto" in refusal if refusal else outcomes[name] == {"answer": answer}
        assert depth(broker, pipe).load == (if_refused if refusal else if_served), name
    assert "Upgrade Duto" in released.duto("send", "in", "late", code=2).stderr


@pytest.mark.posix("SIGSTOP")
@pytest.mark.any_store
def test_a_released_runner_that_was_frozen_meanwhile_is_refused(anywhere, released, broker):
    old = start_released_runner(released, "--lease", 1)
    anywhere.send("in", [2000])
    eventually(lambda: released.notes("stuck"))
    released.freeze_between_commits(old)
    anywhere.write(PIPELINE)
    anywhere.drain("--lease", 1)
    anywhere.send("in", [1])
    old.send_signal(signal.SIGCONT)
    assert old.wait(PATIENCE) != 0
    assert "Upgrade Duto" in old.log
    assert (anywhere.bodies("in"), anywhere.bodies("out")) == ([1], [[2000, "new"]])


def test_a_connected_client_of_this_version_carries_on(anywhere, released, broker):
    released.duto("send", "in", "a", "b")
    pipe = anywhere.app.pipe("in", capacity=3)
    with pipe.receive(limit=1) as messages:
        assert [message.body for message in messages] == ["a"]
        first = pipe.send("c", dedupe="once")
        assert broker.format() == 1
        anywhere.duto("migrate")
        with pytest.raises(duto.PipeFull):
            pipe.send("d", timeout=0)
    assert broker.format() == FORMAT
    assert pipe.send("c again", dedupe="once") == first
    pipe.send("d", timeout=0)
    assert anywhere.bodies("in") == ["b", "c", "d"]
    assert "nothing to do" in anywhere.duto("migrate").stderr


def test_no_other_command_upgrades(project, released_here):
    released_here.write(PIPELINE)
    id = released_here.duto("send", "in", 1).stdout.strip()
    released_here.drain()
    for line in (f"trace {id}", "explain", "wait", "receive out", "send in 2", "purge in --yes"):
        project.duto(*line.split())
    assert format_of(project) == 1
    assert released_here.status()["filters"]["first"]["processed"] == 1


def test_a_lease_with_no_note_is_in_the_way_too(anywhere, released, broker):
    released.duto("send", "in", 1)
    Holder(broker).claim()
    assert "lease has yet to end" in anywhere.duto("migrate", code=1).stderr
    assert broker.format() == 1


@pytest.mark.posix("fork")
@pytest.mark.slow
def test_an_upgrade_that_is_killed_anywhere_resumes(broker_name, tmp_path, servers, own_servers):
    url, _ = restore("v1", broker_name, tmp_path, servers, own_servers)
    with Project(TESTS.parent, url) as project, closing(open_broker(url)) as store:
        points = project.python("-m", "tests.release.kill_upgrades").stdout.splitlines()
        assert len(points) > 10
        assert (store.format(), depth(store, "plain").load) == (FORMAT, 200)


def record_format(servers, url, version, oldest_writer):
    """As the upgrade of a later Duto would."""
    place, _, namespace = url.partition("?namespace=")
    if url.startswith("sqlite"):
        with closing(apsw.Connection(url.removeprefix("sqlite:///"))) as database:
            database.execute("UPDATE format SET oldest_writer = ?", (oldest_writer,))
            database.pragma("user_version", version)
    elif url.startswith("postgres"):
        statement = f"INSERT INTO {namespace}.duto_format VALUES (%s, %s)"
        servers.shared("postgres").sql(statement, version, oldest_writer)
    else:
        with redis.Redis.from_url(place) as client:
            fields = {"format": version, "oldest_writer": oldest_writer}
            client.hset(f"{namespace}:store", mapping=fields)


def test_a_newer_store_serves_or_refuses_by_its_oldest_writer(anywhere, broker, servers):
    anywhere.write(PIPELINE)
    anywhere.send("in", [1])
    record_format(servers, anywhere.url, FORMAT + 1, FORMAT)
    anywhere.send("in", [2])
    anywhere.drain()
    assert anywhere.bodies("out") == [[1, "new"], [2, "new"]]
    assert "nothing to do" in anywhere.duto("migrate").stderr
    assert broker.format() == FORMAT + 1

    record_format(servers, anywhere.url, FORMAT + 2, FORMAT + 1)
    refusal = rf"newer Duto \(format {FORMAT + 2}.*Upgrade Duto"
    for use in (broker.tallies, lambda: anywhere.send("in", [3])):
        with pytest.raises(UsageError, match=refusal):
            use()
    for command in (anywhere.duto("migrate", code=2), anywhere.drain(code=2)):
        assert re.search(refusal, command.stderr)
