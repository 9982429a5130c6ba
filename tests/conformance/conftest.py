import pytest

from duto.brokers import open_broker
from tests.conformance.holder import Holder


@pytest.fixture
def connect(url):
    opened = []

    def connect():
        opened.append(open_broker(url))
        return opened[-1]

    yield connect
    for broker in opened:
        broker.close()


@pytest.fixture
def broker(connect):
    return connect()


@pytest.fixture
def runner(connect):
    return Holder(connect())
