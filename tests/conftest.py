"""A test that takes `url` runs on every broker that has the features its `needs` mark names."""

import os
import shutil
import signal
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from zlib import crc32

import pytest

from duto.brokers import broker_class, open_broker
from duto.brokers.interface import Store
from tests.brokers.conformance.holder import Holder
from tests.project import Project
from tests.servers import MissingBinary, server_classes

SERVERS = server_classes()
TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="only SQLite: no server and no browser")
    parser.addoption("--every-store", action="store_true", help="even where any one would do")
    parser.addoption("--slow", action="store_true", help="also the tests that are marked slow")
    parser.addoption("--pdfs", metavar="DIR", help="run the books example on these PDFs")
    parser.addoption("--model-examples", type=int, default=10, help="for the state machine")
    parser.addoption("--model-seed", type=int, default=0, help="for the state machine")
    parser.addoption("--model-shrink", action="store_true", help="shorten its failing example")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "needs(*features): Feature members, or 'store'")
    config.addinivalue_line("markers", "any_store: it tests what is built above the stores")
    config.addinivalue_line("markers", "slow: it runs only in `make test-all`")
    config.addinivalue_line("markers", "posix(what): uses something that Windows does not have")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("core") and collection_path.is_relative_to(TESTS):
        folder, *below = collection_path.relative_to(TESTS).parts or [""]
        if folder in ("chaos", "dashboard") or below[:1] == ["transports"]:
            return True
        if collection_path.name in ("test_postgres.py", "test_redis.py"):
            return True
    return None


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("posix")) and os.name != "posix":
        pytest.skip(f"Windows has no {mark.args[0]}")


def pytest_generate_tests(metafunc):
    if "broker_name" in metafunc.fixturenames:
        needs = [need for mark in metafunc.definition.iter_markers("needs") for need in mark.args]
        names = ["sqlite"] if metafunc.config.getoption("core") else SERVERS
        able = [name for name in names if _has_all(SERVERS[name].scheme, needs)]
        stores = [name for name in able if _has_all(SERVERS[name].scheme, ["store"])]
        if not metafunc.config.getoption("every_store"):
            # Whole runners are costly, and the brokers' own tests hold the stores to one model.
            # Stored data and upgrades do differ by store.
            has_runners = "anywhere" in metafunc.fixturenames
            has_runners &= metafunc.definition.path.parent.name not in ("formats", "release")
            if has_runners or metafunc.definition.get_closest_marker("any_store"):
                queues = [name for name in able if name not in stores]
                able = _one_of(stores, metafunc) + _one_of(queues, metafunc)
        metafunc.parametrize("broker_name", able)


def _one_of(names, metafunc):
    """By the test's name, so that such tests spread over the brokers and each keeps its own."""
    return names and [names[crc32(metafunc.function.__name__.encode()) % len(names)]]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items, config):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # These servers are slow to start, so each one's tests go to a single xdist process.
    for item in items:
        if heavy := next((n for n in ("msmq", "rabbitmq", "azure") if n in item.nodeid), None):
            item.add_marker(pytest.mark.xdist_group(heavy))


def _has_all(scheme, needs):
    broker = broker_class(f"{scheme}://")
    return all(issubclass(broker, Store) if n == "store" else n in broker.features for n in needs)


@pytest.fixture(autouse=True)
def no_ambient_url(monkeypatch):
    monkeypatch.delenv("DUTO_URL", raising=False)


class Servers:
    """Starts servers, and ends them all together."""

    def __init__(self, *, only_sqlite=False):
        self._only_sqlite = only_sqlite
        self._started = []
        self._shared = {}

    def start(self, server_class, **options):
        if self._only_sqlite and server_class is not SERVERS["sqlite"]:
            pytest.skip("The core suite starts no server")
        # Not under pytest's own folder, which a server that drops root cannot enter.
        folder = Path(tempfile.mkdtemp(prefix="duto-test-"))
        server = server_class(folder, **options)
        self._started.append(server)
        try:
            server.start()
        except MissingBinary as missing:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))
        return server

    def shared(self, name):
        if name not in self._shared:
            self._shared[name] = self.start(SERVERS[name])
        return self._shared[name]

    def close(self):
        for server in reversed(self._started):
            server.stop()
            shutil.rmtree(server.folder, ignore_errors=True)


@pytest.fixture(scope="session")
def servers(pytestconfig):
    """Servers that many tests share, and none may harm."""
    started = Servers(only_sqlite=pytestconfig.getoption("core"))
    yield started
    started.close()


@pytest.fixture
def own_servers(pytestconfig):
    """Servers of this test alone, to kill or misconfigure."""
    started = Servers(only_sqlite=pytestconfig.getoption("core"))
    yield started
    started.close()


@pytest.fixture
def url(servers, broker_name):
    return servers.shared(broker_name).new_url()


@pytest.fixture
def project(tmp_path):
    """A user's folder, with its pipes on SQLite."""
    with Project(tmp_path, f"sqlite:///{tmp_path.as_posix()}/duto.db") as made:
        yield made


@pytest.fixture
def anywhere(tmp_path, url):
    """A user's folder, with its pipes on each broker in turn."""
    with Project(tmp_path, url) as made:
        yield made


@pytest.fixture
def connect(url):
    with ExitStack() as opened:
        yield lambda url=url, **options: opened.enter_context(closing(open_broker(url, **options)))


@pytest.fixture
def broker(connect):
    return connect()


@pytest.fixture
def runner(connect):
    return Holder(connect())
