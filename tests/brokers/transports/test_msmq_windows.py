"""The code that only Windows runs, on a stand-in for System.Messaging."""

import pytest

import duto
from duto.brokers.transports.msmq import runtime
from duto.errors import BrokerError, BrokerUnavailable, UsageError
from duto.model.records import Depth, Settlement
from tests.brokers.conformance import test_hint, test_leases, test_queue
from tests.brokers.conformance.holder import Holder, depth, message, texts
from tests.brokers.transports.msmq.standin import MACHINE_ID, MessageQueueException, Msmq, Queue
from tests.brokers.transports.values import read_values, write_values

FAR = "far.example"


@pytest.fixture
def msmq(monkeypatch):
    made = Msmq()
    monkeypatch.setattr(runtime, "system", lambda: made.system)
    return made


@pytest.fixture(params=["true", "false"], ids=["transactional", "plain"])
def transactional(request):
    return request.param


@pytest.fixture
def url(msmq, transactional):
    return f"msmq://.?transactional={transactional}"


@pytest.mark.parametrize(
    "test",
    [
        test_queue.test_messages_come_out_in_order_and_whole,
        test_queue.test_an_unused_pipe_is_empty,
        test_queue.test_a_hop_removes_its_input_and_adds_its_outputs,
        test_queue.test_dead_letters_are_kept_retried_and_deleted,
        test_queue.test_purge_takes_only_the_chosen_waiting_messages,
        test_hint.test_each_output_keeps_its_own_hint,
    ],
)
def test_conformance(broker, runner, test):
    test(broker, runner)


def test_one_reader_has_a_pipe_at_a_time(broker, runner, connect):
    broker.send([message("a"), message("b")])
    first, second = runner.claim(1), Holder(connect())
    assert second.claim() == []
    runner.finish(first)
    assert texts(second.claim()) == ["b"]


def test_a_closed_lease_gives_its_messages_back(broker, runner, connect):
    test_leases.test_closing_a_lease_puts_back_what_it_holds(broker, runner, connect)


CALLS = {
    "depths": depth,
    "peek": lambda broker: list(broker.peek("in")),
    "dead letters": lambda broker: list(broker.dead_letters("in")),
    "records": read_values,
    "purge": lambda broker: broker.purge("in", None),
    "retry": lambda broker: broker.retry_dead("in", None),
    "receive": lambda broker: Holder(broker, is_runner=False).claim(),
    "send": lambda broker: broker.send([message("b")]),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_stopped_service_is_an_outage_and_not_an_empty_pipe(msmq, broker, connect, call):
    broker.send([message("a")])
    msmq.is_running = False
    with pytest.raises(BrokerUnavailable, match="Start the Message Queuing service"):
        CALLS[call](connect(create=False))


def test_looking_needs_no_right_to_receive(msmq, broker, runner, connect):
    write_values(broker, {"a": b"1"})
    broker.send([message("dead"), message("ready"), message("later", delay=600.0)])
    runner.bury(*runner.claim(1))
    msmq.rights = {"Peek", "GetProperties"}
    looker = connect(create=False)
    assert depth(looker) == Depth(ready=1, delayed=1, dead=1)
    assert (texts(looker.peek("in")), texts(looker.dead_letters("in"))) == (["ready"], ["dead"])
    assert read_values(looker) == {"a": b"1"}


def test_a_reader_that_could_not_remove_a_message_is_refused_before_it_gets_one(
    msmq, broker, runner, monkeypatch
):
    broker.send([message("a")])
    opened = msmq.open

    def deny_receiving(place, right=None):
        if (place[1], right) == ("in", "Receive"):
            raise MessageQueueException("AccessDenied")
        return opened(place, right)

    monkeypatch.setattr(msmq, "open", deny_receiving)
    with pytest.raises(BrokerError, match="Receive Message") as refusal:
        runner.claim()
    assert type(refusal.value) is BrokerError


def test_a_deleted_queue_is_made_again(msmq, broker, runner):
    broker.send([message("a")])
    runner.finish(runner.claim())
    del msmq.queues[".", "in"]
    for call in (lambda: broker.send([message("b")]), runner.claim):
        with pytest.raises(BrokerUnavailable):
            call()
    broker.send([message("b")])
    assert texts(runner.claim()) == ["b"]


@pytest.mark.parametrize(
    ("number", "stored"),
    [
        (10**9, 10**9),
        (2**31 - 1, 2**31 - 1),
        (-(2**31), -(2**31)),
        (2**32 - 1, -1),  # As MSMQ's other clients write the same four bytes.
        (2**32, None),
    ],
)
def test_a_correlation_id_has_any_number_of_four_bytes(msmq, broker, number, stored):
    headers = {"CorrelationId": f"{MACHINE_ID}\\{number}"}
    broker.send([message("a", headers=headers)])
    [sent] = msmq.queues[".", "in"].messages.values()
    assert sent.CorrelationId == ("" if stored is None else f"{MACHINE_ID}\\{stored}")
    assert [envelope.headers for envelope in broker.peek("in")] == [headers]


def test_a_round_that_fails_midway_sends_each_output_once(msmq, broker, runner):
    broker.send([message("a")])
    outputs = [message("b", "out"), message("c", "full")]
    round = runner.round(settled={"in": Settlement(done=runner.claim())}, outputs=outputs)

    def refuse(name):
        if name == "full":
            raise MessageQueueException("InsufficientResources")

    msmq.before_send = refuse
    for _ in range(2):
        with pytest.raises(BrokerUnavailable, match="quotas"):
            runner.broker.exchange(round)
    assert texts(broker.peek("in")) == ["a"]
    msmq.before_send = lambda name: None
    runner.broker.exchange(round)
    assert [texts(broker.peek(pipe)) for pipe in ("in", "out", "full")] == [[], ["b"], ["c"]]


# Another machine


@pytest.fixture
def far(msmq, transactional):
    msmq.queues[FAR, "orders"] = Queue(transactional == "true")
    return f"msmq://{FAR}?transactional={transactional}"


def test_a_send_to_a_machine_that_is_down_waits_in_the_outgoing_queue(msmq, far, connect):
    msmq.unreachable.add(FAR)
    duto.Pipeline(url=far).pipe("orders", format="xml").send("a")
    broker = connect(far)
    Holder(broker).exchange(outputs=[message("b", "orders")])
    assert len(msmq.outgoing[FAR, "orders"]) == 2
    with pytest.raises(BrokerUnavailable, match="firewall"):
        depth(broker, "orders")


def test_a_send_to_another_machine_needs_no_right_to_peek(msmq, far, connect):
    msmq.rights = {"Send"}
    connect(far).send([message("a", "orders")])
    assert len(msmq.queues[FAR, "orders"].messages) == 1


def test_a_send_to_a_queue_that_the_other_machine_lacks_is_refused(far, connect):
    with pytest.raises(UsageError, match="has no private queue 'missing'"):
        connect(far).send([message("a", "missing")])
