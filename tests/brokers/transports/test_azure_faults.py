"""Azure's documented errors, from a proxy before Microsoft's emulator."""

from contextlib import closing, suppress
from itertools import count

import pytest

from duto.errors import BrokerError, BrokerUnavailable
from duto.model.records import Claim, Depth, Settlement
from tests.brokers.conformance.holder import depth, message, texts
from tests.brokers.transports.values import read_values, write_values
from tests.project import Project
from tests.servers.azure import VARIABLE, FaultyProxy

BUSY = 503, "ServerBusy"
TRANSIENT = [BUSY, (500, "OperationTimedOut"), (500, "InternalError"), FaultyProxy.HANG_UP]


@pytest.fixture
def proxy(servers):
    with closing(FaultyProxy(servers.shared("azure"))) as started:
        yield started


@pytest.fixture
def url(servers, proxy, monkeypatch):
    url = servers.shared("azure").new_url()
    monkeypatch.setenv(VARIABLE, proxy.connection_string)
    return url


def no_fault(method, path):
    return None


def one_in_ten(faults):
    requests = count(1)

    def fault(method, path):
        turn, rest = divmod(next(requests), 10)
        return None if rest else faults[turn % len(faults)]

    return fault


def busy_after(successes, wanted_method, part=""):
    """Of the requests with that method and that part in their path, only the first succeed."""
    requests = count()

    def fault(method, path):
        if method == wanted_method and part in path and next(requests) >= successes:
            return BUSY
        return None

    return fault


def test_every_call_gets_through_when_one_request_in_ten_fails(broker, runner, proxy):
    proxy.fault = one_in_ten(TRANSIENT)
    write_values(broker, {str(n): b"x" for n in range(5)})
    assert len(read_values(broker)) == 5
    ids = broker.send([message(n) for n in range(40)])
    assert sorted(envelope.id for envelope in broker.peek("in")) == sorted(ids)
    claimed = runner.claim(watch={"in": 100})
    assert [delivery.strikes for delivery in claimed] == [0] * 40
    runner.finish(claimed[2:], [message(n, "out") for n in range(20)])
    runner.put_back(claimed[0], delay=600.0)
    runner.bury(claimed[1])
    assert depth(broker) == Depth(delayed=1, dead=1)
    assert broker.retry_dead("in", None) == 1
    assert (broker.purge("in", None), broker.purge("out", None)) == (2, 20)


def test_a_pipeline_drains_when_one_request_in_ten_fails(tmp_path, url, proxy):
    with Project(tmp_path, url) as project:
        project.write("app.filter('in', to='out', workers=1)(lambda n: n)")
        project.send("in", range(60))
        proxy.fault = one_in_ten([BUSY])
        project.drain()
        assert sorted(m.body for m in project.app.pipe("out").peek(limit=100)) == list(range(60))


@pytest.mark.parametrize(
    "failing",
    [(2, "GET", "/messages?numofmessages"), (0, "GET", "watched"), (5, "POST"), (1, "DELETE")],
    ids=["a later page", "a count", "an output", "a removal"],
)
def test_the_repeat_of_a_round_does_what_is_left_and_strands_nothing(
    broker, runner, proxy, failing
):
    broker.send([message(n) for n in range(38)])
    round = runner.round(
        settled={"in": Settlement(done=runner.gather(3))},
        outputs=[message(n, "out") for n in range(12)],
        claims=[Claim("in", 100)],
        watch={"watched": 1},
    )
    proxy.fault = busy_after(*failing)
    with pytest.raises(BrokerUnavailable, match="ServerBusy"):
        runner.broker.exchange(round)
    proxy.fault = no_fault
    claimed = runner.broker.exchange(round).claimed.get("in", []) + runner.claim()
    assert [delivery.strikes for delivery in claimed] == [0] * 35
    assert (depth(broker), depth(broker, "out")) == (Depth(in_flight=35), Depth(ready=12))


def test_a_retry_that_is_half_claimed_is_not_doubled(broker, runner, proxy):
    broker.send([message("a", delay=0.1)])
    proxy.fault = busy_after(0, "DELETE")
    with pytest.raises(BrokerUnavailable):
        runner.gather(1)
    proxy.fault = no_fault
    runner.number -= 1
    runner.finish(runner.gather(1))
    assert depth(broker) == Depth()


def test_the_repeat_of_a_send_tells_messages_with_one_id_apart(broker, proxy):
    broker.send([message("makes the queue")])
    twins = [message(body, id="reused") for body in ("first", "second")]
    proxy.fault = busy_after(1, "POST")
    with pytest.raises(BrokerUnavailable):
        broker.send(twins)
    proxy.fault = no_fault
    broker.send(twins)
    assert sorted(texts(broker.peek("in"))) == ["first", "makes the queue", "second"]


def test_what_a_broken_listing_hid_is_released_by_its_repeat(broker, proxy):
    broker.send([message(n) for n in range(35)])
    proxy.fault = busy_after(0, "PUT")
    with suppress(BrokerUnavailable):
        list(broker.peek("in"))
    proxy.fault = no_fault
    assert broker.purge("in", None) == 35


def test_an_output_that_azure_finds_too_large_is_a_dead_letter(broker, runner, proxy):
    proxy.fault = lambda method, path: (
        (400, "MessageTooLarge") if method == "POST" and "-dead-" not in path else None
    )
    runner.exchange(outputs=[message("a")])
    [letter] = broker.dead_letters("in")
    assert "64 KiB" in letter.error


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ((409, "QueueBeingDeleted"), BrokerUnavailable),
        ((429, "TooManyRequests"), BrokerUnavailable),
        ((403, "AccountIsDisabled"), BrokerError),
        ((501, "NotImplemented"), BrokerError),
    ],
)
def test_an_error_is_waited_out_only_if_it_can_pass(broker, proxy, fault, kind):
    proxy.fault = lambda method, path: fault
    with pytest.raises(BrokerError, match=fault[1]) as refusal:
        depth(broker)
    assert type(refusal.value) is kind
