"""What the adapter promises on every plain queue."""

import pytest

from duto.brokers.transports.msmq import runtime
from duto.model.envelope import MAX_ERROR_CHARACTERS
from duto.model.records import Depth, Value, Write
from tests.brokers.conformance.holder import message, settles_at, texts
from tests.brokers.transports.msmq.standin import Msmq
from tests.project import eventually


@pytest.fixture(params=["rabbitmq", "azure", "msmq"])
def url(request, servers, monkeypatch):
    if request.param != "msmq":
        return servers.shared(request.param).new_url()
    system = Msmq().system
    monkeypatch.setattr(runtime, "system", lambda: system)
    return "msmq://."


def test_messages_that_share_an_id_stay_apart_in_every_state(broker, runner):
    bodies = ["a", "b", "b"]
    broker.send([message(body, id="reused") for body in ["done", *bodies]])
    done, *others = runner.gather(4)
    runner.finish([done])
    for delivery in others:
        delivery.attempts = 1
        runner.put_back(delivery)
    for delivery in runner.gather(3):
        runner.bury(delivery)
    settles_at(broker, Depth(dead=3))
    assert sorted(texts(broker.dead_letters("in"))) == bodies
    assert broker.retry_dead("in", ["reused"]) == 3
    settles_at(broker, Depth(ready=3))
    assert sorted(texts(broker.peek("in"))) == bodies


def test_a_cost_and_an_error_survive_a_retry_and_a_death(broker, runner):
    error = "\0\n'é" + "😀" * (MAX_ERROR_CHARACTERS - 4)
    broker.send([message("a", cost=0.1, error=error)])
    [sent] = runner.gather(1)
    sent.attempts = 1
    runner.put_back(sent)
    [retried] = runner.gather(1)
    runner.bury(retried)
    [letter] = eventually(lambda: list(broker.dead_letters("in")))
    assert {(e.envelope.cost, e.envelope.error) for e in (sent, retried, letter)} == {(0.1, error)}
    assert letter.error == "broken"


def test_a_retry_may_wait_for_weeks(broker, runner):
    broker.send([message("a")])
    runner.put_back(*runner.gather(1), delay=20 * 24 * 3600.0)
    settles_at(broker, Depth(delayed=1))
    assert runner.claim() == []


def test_retries_that_are_due_do_not_starve_a_new_message(broker, runner):
    broker.send([message("retry") for _ in range(4)])
    for delivery in runner.gather(4):
        runner.put_back(delivery, delay=0.01)
    broker.send([message("new")])
    settles_at(broker, Depth(ready=5))
    for _ in range(5):
        [delivery] = runner.gather(1)
        if texts([delivery]) == ["new"]:
            break
        runner.put_back(delivery, delay=0.01)
        settles_at(broker, Depth(ready=5))
    assert texts([delivery]) == ["new"]


def test_a_purge_by_id_counts_every_message_with_it_however_far_apart(broker):
    between = [message(n) for n in range(33)]
    broker.send([message("first", id="reused"), *between])
    broker.send([message("last", id="reused")])
    assert broker.purge("in", ["reused"]) == 2
    settles_at(broker, Depth(ready=33))


def test_named_values_are_written_deleted_and_read_by_prefix(broker, connect):
    broker.write([Write("a/1", b"x"), Write("a/2", b"y"), Write("b/1", b""), Write("c/1", b"z")])
    broker.write([Write("a/2", delete=True)])
    assert connect().values(["a/", "b/"]) == {"a/1": Value(b"x"), "b/1": Value(b"")}
