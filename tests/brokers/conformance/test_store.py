"""What a store keeps beside the messages."""

import time

import pytest

from duto.errors import Conflict
from duto.model.records import Claim, Depth, Entry, ForwardedHop, Settlement, Tally, Value, Write
from tests.brokers.conformance.holder import Holder, depth, message, texts

pytestmark = pytest.mark.needs("store")


def test_every_state_is_counted(broker, runner):
    broker.send([message(n) for n in range(6)] + [message("late", delay=600.0)])
    broker.send([message("due", delay=0.05)])
    runner.bury(runner.claim(3)[0])
    time.sleep(0.1)
    assert depth(broker) == Depth(ready=4, delayed=1, in_flight=2, dead=1)
    assert texts(broker.peek("in")) == ["3", "4", "5", "due"]
    assert broker.pipes() == ["in"]
    assert 590 < runner.exchange(claims=[Claim("in", 9)]).ready_in["in"] <= 600.01


def test_a_round_can_claim_its_own_outputs(broker, runner):
    broker.send([message("a")])
    reply = runner.exchange(
        settled={"in": Settlement(done=runner.claim())},
        outputs=[message("b", "out")],
        claims=[Claim("in", 5), Claim("out", 5)],
        watch={"in": 1, "out": 1},
    )
    assert {pipe: texts(claimed) for pipe, claimed in reply.claimed.items()} == {"out": ["b"]}
    assert reply.depths == {"in": Depth(), "out": Depth(in_flight=1)}


def test_a_message_put_back_keeps_its_place(broker, runner):
    broker.send([message("a"), message("b")])
    runner.put_back(*runner.claim(1))
    assert texts(runner.claim()) == ["a", "b"]


def test_capacity_counts_all_but_the_dead(broker, runner):
    broker.send([message("dead"), message("flying"), message("late", delay=600.0)])
    runner.bury(runner.claim()[0])
    assert len(broker.send([message(n) for n in range(5)], 4)) == 2


def test_a_duplicate_stores_nothing_and_needs_no_room(broker, runner):
    first, again, other = broker.send([message(n, dedupe=key) for n, key in enumerate("kkj")])
    assert first == again != other
    assert broker.send([message("full", dedupe="k")], 2) == [first]
    assert broker.send([message("elsewhere", "out", dedupe="k")]) != [first]
    runner.finish(runner.claim(), [message("from a hop", dedupe="j")])
    assert broker.send([message("after the hop", dedupe="k")]) == [first]
    assert depth(broker) == Depth()


def test_purging_or_deleting_releases_a_dedupe_key(broker, runner):
    broker.send([message("dead", dedupe="d"), message("purged", dedupe="p")])
    runner.bury(*runner.claim(1))
    broker.purge("in", None)
    broker.delete_dead("in", None)
    broker.send([message("d2", dedupe="d"), message("p2", dedupe="p")])
    assert texts(broker.peek("in")) == ["d2", "p2"]


def test_a_repeated_hop_is_dropped_whole(broker):
    broker.forward(
        [ForwardedHop("far", "1", [message("a")]), ForwardedHop("far", "1", [message("twin")])]
    )
    broker.forward(
        [
            ForwardedHop("far", "1", [message("b"), message("c")]),
            ForwardedHop("near", "1", [message("d")]),
        ]
    )
    assert texts(broker.peek("in")) == ["a", "d"]


def test_tallies_add_up(broker, runner):
    runner.exchange(tallies={"in": Tally(3, 1, 0)})
    runner.exchange(tallies={"in": Tally(2, 0, 4)})
    assert broker.tallies()["in"] == Tally(5, 1, 4)


def test_only_live_runners_are_listed(broker, runner, connect):
    runner.exchange(note=b"first")
    runner.exchange(note=b"\x00second")
    runner.exchange()
    Holder(connect(), seconds=0.05).exchange(note=b"expired")
    Holder(connect(), is_runner=False).exchange()
    time.sleep(0.1)
    assert broker.runners() == {runner.lease.id: b"\x00second"}
    runner.exchange(last=True)
    assert broker.runners() == {}


def test_values_are_set_replaced_and_removed(broker, connect):
    broker.write([Write("a", b"1"), Write("b", b"\xff")])
    broker.write([Write("a", delete=True), Write("b", b"\x00"), Write("c", b"3")])
    found = connect().values([""])
    assert {name: value.data for name, value in found.items()} == {"b": b"\x00", "c": b"3"}


def test_a_journal_is_bounded_by_size_and_age(broker, runner):
    for n in range(10):
        runner.exchange(entries=[Entry("sized", b"%010d" % n, 3600, 30)])
    assert list(broker.journal("sized")) == [b"%010d" % n for n in (9, 8, 7)]
    runner.exchange(entries=[Entry("aged", b"old", 0.1, 1000)])
    time.sleep(0.2)
    runner.exchange(entries=[Entry("aged", b"new", 0.1, 1000)])
    assert list(broker.journal("aged")) == [b"new"]


def test_a_long_journal_is_read_whole(broker, runner):
    runner.exchange(entries=[Entry("long", b"%d" % n, 3600, 10**6) for n in range(1200)])
    assert list(broker.journal("long")) == [b"%d" % n for n in reversed(range(1200))]


def test_a_repeated_send_is_answered_as_before_and_stores_nothing(broker, runner):
    [first] = broker.send([message("first", dedupe="k")])
    messages = [message("twin", dedupe="k"), message("a"), message("no room")]
    ids = broker.send(messages, 2)
    runner.finish(runner.claim())
    broker.close()
    assert broker.send(messages, 2) == ids == [first, messages[1].envelope.id]
    assert depth(broker) == Depth()


def test_a_round_with_a_stale_version_is_refused_whole(broker, runner):
    broker.send([message("a")])
    broker.write([Write("cursor", b"1")])
    hop = {"settled": {"in": Settlement(done=runner.claim())}, "outputs": [message("b", "out")]}
    round = runner.round(**hop, writes=[Write("n", add=1), Write("cursor", b"2", expect=0)])
    with pytest.raises(Conflict) as refusal:
        runner.broker.exchange(round)
    assert refusal.value.names == ["cursor"]
    assert (depth(broker), depth(broker, "out")) == (Depth(in_flight=1), Depth())
    round.writes[1].expect = 1
    for _ in range(2):
        runner.broker.exchange(round)
    assert broker.values([""]) == {"cursor": Value(b"2", 0, 2), "n": Value(b"", 1, 1)}
    assert (depth(broker), depth(broker, "out")) == (Depth(), Depth(ready=1))
