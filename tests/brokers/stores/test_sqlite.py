from contextlib import closing

import apsw
import pytest

from duto.brokers.stores.sqlite import store
from duto.errors import BrokerError
from duto.model.records import Claim, Depth
from tests.brokers.conformance.holder import Holder, depth, message
from tests.project import eventually


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/duto.db"


def test_a_disk_with_little_space_is_named(broker, monkeypatch):
    broker.send([message("a")])
    assert broker.space().shortage is None
    monkeypatch.setattr(store, "LEAST_FREE_BYTES", 2**80)
    assert "duto.db has" in broker.space().shortage


def steps_of(broker, action):
    """Of SQLite's virtual machine, which count work with no clock."""
    steps = []
    broker._database._connection.set_progress_handler(lambda: bool(steps.append(None)), 1)
    assert len(action()) == 1
    broker._database._connection.set_progress_handler(None)
    return len(steps)


def steps_to_claim_one(broker):
    broker.send([message("now")])
    return steps_of(broker, Holder(broker).claim)


def test_a_send_with_a_capacity_does_not_count_the_pipe(broker):
    broker.send([message("first")])
    shallow = steps_of(broker, lambda: broker.send([message("a")], 10_000))
    broker.send([message(n) for n in range(5000)])
    assert steps_of(broker, lambda: broker.send([message("b")], 10_000)) < 2 * shallow


def test_a_claim_does_not_read_the_delayed_messages(broker):
    broker.send([message("later", delay=3600)])
    with_one = steps_to_claim_one(broker)
    broker.send([message("later", delay=3600) for _ in range(5000)])
    assert steps_to_claim_one(broker) < 2 * with_one


def test_a_fair_claim_reads_neither_waiting_keys_nor_a_keys_backlog(broker):
    runner = Holder(broker)

    def claim(limit):
        return runner.exchange(claims=[Claim("in", limit, limit_per_key=1)]).claimed["in"]

    broker.set_fair("in", True)
    broker.send([message("a", key="first")])
    with_one = steps_of(broker, lambda: claim(1))
    broker.send([message(n, key=f"full {n % 500}") for n in range(1000)])
    assert len(claim(1000)) == 500
    broker.send([message(n, key="long" if n < 1000 else str(n)) for n in range(2000)])
    assert steps_of(broker, lambda: claim(1)) < 2 * with_one


def test_more_messages_than_one_bite_fall_due_together(broker, runner):
    broker.send([message(number, delay=0.01) for number in range(10_500)])
    eventually(lambda: depth(broker) == Depth(ready=10_500))
    assert [int(d.envelope.body) for d in runner.gather(10_500)] == list(range(10_500))


def test_a_refused_statement_is_not_called_damage(broker, tmp_path):
    broker.send([message("first")])
    with closing(apsw.Connection(str(tmp_path / "duto.db"))) as stranger:
        stranger.execute("DROP TABLE queue")
    with pytest.raises(BrokerError, match=r"SQLite refused .*no such table: queue"):
        broker.send([message("second")])
