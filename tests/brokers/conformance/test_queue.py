"""Sending, claiming and settling."""

import threading
import time

import pytest

from duto.brokers.interface import Feature
from duto.model.envelope import BYTES, Envelope, Outgoing
from duto.model.records import CLAIM_BYTES, Claim, Depth, ForwardedHop
from tests.brokers.conformance.holder import Holder, depth, message, settles_at, texts
from tests.project import eventually


def test_messages_come_out_in_order_and_whole(broker, runner):
    sent = Envelope("id-1", "trace-1", bytes(range(256)), BYTES, key="ké'y", headers={"á": 'b"'})
    assert broker.send([Outgoing("in", sent)]) == ["id-1"]
    broker.send([message(n) for n in range(20)] + [message("")])
    first, *rest = runner.gather(22)
    got = first.envelope
    assert (got.id, got.trace, got.content_type) == ("id-1", "trace-1", BYTES)
    assert (got.body, got.key, got.headers) == (bytes(range(256)), "ké'y", {"á": 'b"'})
    assert (got.priority, first.attempts, first.strikes, first.alone) == (3, 0, 0, False)
    assert abs(got.sent_at - time.time()) < 120
    assert texts(rest) == [*map(str, range(20)), ""]


def test_a_reference_to_a_blob_survives_a_retry_and_a_death(broker, runner):
    broker.send([message("", blob="name")])
    [delivery] = runner.gather(1)
    delivery.attempts = 1
    runner.put_back(delivery)
    runner.bury(runner.gather(1)[0])
    [letter] = eventually(lambda: list(broker.dead_letters("in")))
    assert letter.envelope.blob == "name"


def test_pipes_with_like_names_stay_apart(broker, runner):
    names = ["a", "A", "a.b", "a_b", "a-b", "a.dead", "x" * 80]
    for name in names:
        broker.send([message(name, name)])
    assert [texts(runner.gather(1, name)) for name in names] == [[name] for name in names]


def test_an_unused_pipe_is_empty(broker, runner):
    assert runner.claim() == []
    assert depth(broker, "never") == Depth()
    assert list(broker.peek("never")) == list(broker.dead_letters("never")) == []
    assert broker.purge("never", None) == broker.retry_dead("never", None) == 0


def test_a_hop_removes_its_input_and_adds_its_outputs(broker, runner):
    broker.send([message("a")])
    runner.finish(runner.gather(1), [message("b", "out"), message("c", "out"), message("d", "x")])
    runner.exchange(last=True)
    settles_at(broker, Depth())
    assert texts(broker.peek("out")) == ["b", "c"]
    assert texts(broker.peek("x")) == ["d"]


def test_racing_runners_never_share_a_message(broker, connect):
    broker.send([message(n) for n in range(600)])
    seen = []

    def work(holder):
        deadline = time.monotonic() + 60
        while len(seen) < 600 and time.monotonic() < deadline:
            if claimed := holder.claim(7):
                holder.finish(claimed)
                seen.extend(texts(claimed))

    threads = [threading.Thread(target=work, args=(Holder(connect()),)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(map(int, seen)) == list(range(600))


def test_a_claim_keeps_to_its_limit_and_to_a_size(broker, runner):
    broker.send([message(n) for n in range(5)])
    assert len(eventually(lambda: runner.claim(2))) <= 2
    size = min(CLAIM_BYTES // 2 + 1, broker.max_body_bytes)
    most = CLAIM_BYTES // size + 1
    for _ in range(most + 3):
        broker.send([message("x" * size, "big")])
    assert len(eventually(lambda: runner.claim(most + 3, "big"))) <= most


def test_a_retry_keeps_its_id_and_marks_and_waits(broker, runner):
    [id] = broker.send([message("a")])
    [delivery] = runner.gather(1)
    delivery.attempts, delivery.alone = 2, True
    before = time.monotonic()
    runner.put_back(delivery, delay=1.0)
    [again] = runner.gather(1)
    assert time.monotonic() - before >= 0.99
    assert (again.envelope.id, again.attempts, again.alone) == (id, 2, True)


def test_dead_letters_are_kept_retried_and_deleted(broker, runner):
    ids = broker.send([message("a", ttl=3600.0), message("b"), message("c")])
    for delivery in runner.gather(3):
        delivery.attempts = 5
        runner.bury(delivery, "ValueError: é")
    settles_at(broker, Depth(dead=3))
    letters = list(broker.dead_letters("in"))
    assert texts(letters) == ["a", "b", "c"]
    assert {(d.attempts, d.error, d.traceback) for d in letters} == {
        (5, "ValueError: é", "Traceback")
    }
    assert broker.retry_dead("in", [ids[0], "unknown"]) == 1
    [again] = runner.gather(1)
    assert (again.envelope.id, again.attempts, again.envelope.ttl) == (ids[0], 0, None)
    assert broker.delete_dead("in", [ids[2]]) == 1
    assert texts(broker.dead_letters("in")) == ["b"]
    assert broker.delete_dead("in", None) == 1


def test_long_lists_are_read_whole(broker, broker_name):
    count = 150 if broker_name == "azure" else 1200  # Azure's pages are of 32.
    broker.send([message(n) for n in range(count)])
    arrange = sorted if broker_name == "azure" else list  # Azure keeps no order.
    assert arrange(texts(broker.peek("in"))) == arrange(map(str, range(count)))
    settles_at(broker, Depth(ready=count))
    assert broker.purge("in", None) == count


def test_purge_takes_only_the_chosen_waiting_messages(broker, runner):
    ids = broker.send([message("a"), message("b"), message("c", delay=600.0)])
    assert broker.purge("in", [ids[1]]) == 1
    assert texts(broker.peek("in")) == ["a"]
    assert broker.purge("in", None) == 2
    settles_at(broker, Depth())


def test_forwarded_outputs_arrive(broker):
    broker.forward([ForwardedHop("far", "id", [message("a"), message("b", "out")])])
    assert (texts(broker.peek("in")), texts(broker.peek("out"))) == (["a"], ["b"])


def test_a_round_reports_depths(broker, runner):
    broker.send([message(n) for n in range(10)])
    settles_at(broker, Depth(ready=10))
    assert runner.exchange(watch={"in": 100}).depths == {"in": Depth(ready=10)}
    assert 3 <= runner.exchange(watch={"in": 3}).depths["in"].ready <= 10


def test_an_idle_runner_hears_of_a_send(broker, runner):
    runner.claim()
    runner.broker.changed()
    broker.send([message("a")])
    eventually(runner.broker.changed, 30)
    assert texts(runner.gather(1)) == ["a"]


@pytest.mark.needs(Feature.PRIORITY)
def test_higher_priority_goes_first(broker, runner):
    broker.send([message(f"{p}{n}", priority=p) for n in "ab" for p in (0, 7, 3)])
    assert texts(broker.peek("in")) == ["7a", "7b", "3a", "3b", "0a", "0b"]
    assert texts(runner.claim(3) + runner.claim(3)) == ["7a", "7b", "3a", "3b", "0a", "0b"]


@pytest.mark.needs(Feature.DELAY)
def test_a_delayed_message_is_never_early(broker, runner):
    before = time.monotonic()
    broker.send([message("far", delay=600.0), message("soon", delay=1.0)])
    assert texts(runner.gather(1)) == ["soon"]
    assert time.monotonic() - before >= 0.99
    assert runner.claim() == []
    assert depth(broker).delayed == 1


@pytest.mark.needs(Feature.CAPACITY)
def test_a_send_stops_at_the_capacity(broker):
    assert len(broker.send([message(n) for n in range(5)], 3)) == 3
    settles_at(broker, Depth(ready=3))
    assert broker.send([message("more")], 3) == []


@pytest.mark.needs(Feature.RATE)
def test_a_rate_is_shared_by_all_runners(broker, connect):
    broker.send([message(n) for n in range(200)])
    holders = [Holder(connect()), Holder(connect())]
    taken, waits = 0, []
    start = time.monotonic()
    while taken < 30:
        for holder in holders:
            reply = holder.exchange(claims=[Claim("in", 50, rate=20.0)])
            taken += len(reply.claimed.get("in", []))
            waits.append(reply.ready_in["in"])
        assert taken <= 2 + 20 * (time.monotonic() - start)
    assert 0 < max(waits) <= 0.051
