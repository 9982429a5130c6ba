"""Tests that load .NET. test_msmq.py runs them in a process of their own, given the address."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from duto.brokers.transports.msmq import MsmqQueue, runtime
from duto.errors import BrokerError, LeaseLost, UsageError
from duto.model.envelope import BYTES, Envelope, Outgoing
from duto.model.records import Claim, Depth, Settlement
from tests import conftest
from tests.brokers.conformance import test_hint, test_leases, test_queue
from tests.brokers.conformance.holder import Holder, depth, message, texts
from tests.brokers.transports.values import read_values, write_values

broker, connect, runner = conftest.broker, conftest.connect, conftest.runner

HOST = os.environ["MSMQ_HOST"]
TRANSACTIONAL = os.environ["MSMQ_TRANSACTIONAL"] == "true"

OMITTED = {
    "test_pipes_with_like_names_stay_apart": "MSMQ ignores case; the other names are tested below",
    "test_racing_runners_never_share_a_message": "Mono redelivers the whole queue for each "
    "receive, so 600 messages outlast its deadline; 60 are raced below",
    "test_an_idle_runner_hears_of_a_send": "there is no hint, and runners poll",
}


def _needs(test):
    marks = getattr(test, "pytestmark", [])
    return {need for mark in marks if mark.name == "needs" for need in mark.args}


CONFORMANCE = {
    name: test
    for module in (test_queue, test_leases, test_hint)
    for name, test in vars(module).items()
    if name.startswith("test_") and _needs(test) <= MsmqQueue.features
}
assert OMITTED.keys() <= CONFORMANCE.keys()
globals().update({name: test for name, test in CONFORMANCE.items() if name not in OMITTED})


@pytest.fixture
def broker_name():
    return "msmq"


@pytest.fixture
def url():
    yield f"msmq://{HOST}?transactional={str(TRANSACTIONAL).lower()}"
    for queue in runtime.system().Messaging.MessageQueue.GetPublicQueues():
        queue.Delete(queue.Path)


def dotnet_queue(name, transactional=TRANSACTIONAL):
    api = runtime.system().Messaging
    return api.MessageQueue.Create(rf"{HOST}\private$\{name}", transactional)


def dotnet_send(name, **properties):
    sent = runtime.system().Messaging.Message()
    for field, value in {"Body": "hello", **properties}.items():
        setattr(sent, field, value)
    dotnet_queue(name).Send(sent)
    return sent.Id


def test_names_stay_apart_unless_only_their_case_differs(broker, runner):
    names = ["a", "a.b", "a_b", "a-b", "a.dead", "x" * 80]
    for name in names:
        broker.send([message(name, name)])
    assert [texts(runner.gather(1, name)) for name in names] == [[name] for name in names]
    with pytest.raises(UsageError, match="'a' and 'A' are one queue"):
        broker.send([message("A", "A")])


def test_racing_runners_take_turns(broker, connect):
    broker.send([message(n) for n in range(60)])
    seen, deadline = [], time.monotonic() + 120

    def work(holder):
        while len(seen) < 60 and time.monotonic() < deadline:
            if claimed := holder.claim(7):
                holder.finish(claimed)
                seen.extend(texts(claimed))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, [Holder(connect()) for _ in range(4)]))
    assert sorted(map(int, seen)) == list(range(60))


def test_the_whole_envelope_survives_a_retry(broker, runner):
    sent = Envelope("i", "t", b"", BYTES, 0, 6, "k", {"Label": "é" * 300}, 60.0, blob="name")
    broker.send([Outgoing("in", sent)])
    runner.put_back(*runner.gather(1), delay=0.01)
    assert runner.gather(1)[0].envelope == sent


def test_another_programs_message_keeps_its_id_label_and_correlation(broker, runner):
    request = "01234567-89ab-cdef-0123-456789abcdef\\2147483647"
    dotnet_send("in", Label="order", CorrelationId=request, Extension=b"its own")
    [first] = runner.gather(1)
    assert b"<string>hello</string>" in first.envelope.body
    assert first.envelope.headers == {"Label": "order", "CorrelationId": request}
    assert abs(first.envelope.sent_at - time.time()) < 120
    runner.put_back(first)
    [again] = runner.gather(1)
    assert again.envelope == first.envelope
    runner.finish([again], [message("b", "out", headers=again.envelope.headers)])
    output = dotnet_queue("out").Receive(runtime.system().TimeSpan.FromSeconds(30))
    assert (output.Label, output.CorrelationId, output.Recoverable) == ("order", request, True)


def test_a_damaged_extension_is_ignored_and_a_newer_one_refused(broker):
    dotnet_send("in", Extension=b"\0duto\x01\xc1")
    assert [envelope.content_type for envelope in broker.peek("in")] == [BYTES]
    dotnet_send("in", Extension=b"\0duto\x02")
    with pytest.raises(BrokerError, match=r"format 2.*Upgrade Duto"):
        list(broker.peek("in"))


def test_a_reader_that_lost_its_lock_cannot_double_a_transactional_hop(broker, runner, connect):
    broker.send([message("a"), message("b")])
    cut_off = Holder(connect())
    stale = cut_off.gather(2)
    cut_off.broker.close()
    a, b = runner.gather(2)
    runner.finish([b], [message("fresh", "out")])
    runner.put_back(a)
    if TRANSACTIONAL:
        with pytest.raises(LeaseLost):
            cut_off.finish(stale, [message("stale", "out")])
        assert (texts(broker.peek("in")), texts(broker.peek("out"))) == (["a"], ["fresh"])
    else:
        cut_off.finish(stale, [message("stale", "out")])
        assert (texts(broker.peek("in")), texts(broker.peek("out"))) == ([], ["fresh", "stale"])


def test_a_round_that_fails_after_its_commit_is_repeated_safely(broker, runner):
    broker.send([message(n) for n in range(3)])
    dotnet_send("other", Extension=b"\0duto\x02")
    round = runner.round(
        settled={"in": Settlement(done=runner.gather(1))},
        outputs=[message("once", "out")],
        claims=[Claim("in", 2), Claim("other", 1)],
    )
    with pytest.raises(BrokerError):
        runner.broker.exchange(round)
    broker.purge("other", None)
    assert texts(runner.broker.exchange(round).claimed["in"]) == ["1", "2"]
    assert texts(broker.peek("out")) == ["once"]
    assert depth(runner.broker) == Depth(in_flight=2)


def test_an_existing_queue_keeps_its_kind_and_the_guarantee_says_so(broker, runner):
    assert ("are transactional" in broker.guarantee()) == TRANSACTIONAL
    dotnet_queue("odd", not TRANSACTIONAL)
    broker.send([message("a", "odd")])
    assert ("are transactional" in broker.guarantee()) != TRANSACTIONAL
    runner.finish(runner.gather(1, "odd"), [message("b", "out")], "odd")
    assert (texts(broker.peek("odd")), texts(broker.peek("out"))) == ([], ["b"])
    assert f"not ({'odd' if TRANSACTIONAL else 'out'})" in runner.broker.guarantee()


def test_the_newest_record_wins_and_old_writes_go(broker, connect):
    write_values(broker, {"a": b"1", "b": b"1"})
    for value in (b"2", b"3"):
        write_values(broker, {"a": value})
    assert read_values(connect()) == {"a": b"3", "b": b"1"}
    write_values(broker, {"b": None})
    assert read_values(connect()) == {"a": b"3"}
    assert depth(broker, "duto~records").ready == 2
