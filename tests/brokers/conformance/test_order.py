"""Ordered pipes."""

import time

import pytest

from duto.brokers.interface import Feature
from duto.model.records import Depth
from tests.brokers.conformance.holder import Holder, depth, message, texts

pytestmark = pytest.mark.needs(Feature.ORDERED)


def keyed(*names, **fields):
    return [message(name, key=name[0], **fields) for name in names]


@pytest.fixture
def ordered(broker):
    broker.set_ordered("in", True)
    return broker


def test_a_key_gives_one_message_at_a_time(ordered, runner):
    ordered.send([*keyed("a1", "a2", "b1", "a3"), message("free"), message("free")])
    assert texts(ordered.peek("in")) == ["a1", "b1", "free", "free", "a2", "a3"]
    first, *others = runner.claim()
    assert texts([first, *others]) == ["a1", "b1", "free", "free"]
    assert runner.claim() == []
    assert depth(ordered) == Depth(held=2, in_flight=4)
    runner.finish([first])
    assert texts(runner.claim()) == ["a2"]


def test_outputs_of_a_hop_are_ordered_too(ordered, runner):
    runner.exchange(outputs=keyed("a1", "a2"))
    assert texts(runner.claim()) == ["a1"]


def test_priority_chooses_between_keys_only(ordered, runner):
    ordered.send(keyed("a1", priority=1) + keyed("a2", priority=7) + keyed("b1", priority=5))
    assert texts(runner.claim()) == ["b1", "a1"]


def test_a_delay_or_a_back_off_holds_the_key(ordered, runner):
    ordered.send(keyed("a1", delay=600.0) + keyed("a2", "b1", "b2"))
    runner.put_back(*runner.claim(), delay=600.0)
    assert runner.claim() == []


def test_a_held_message_keeps_its_own_delay(ordered, runner):
    ordered.send(keyed("a1") + keyed("a2", delay=600.0))
    runner.finish(runner.claim())
    assert runner.claim() == []
    assert depth(ordered) == Depth(delayed=1)


def test_a_dead_letter_holds_its_key_until_retried_or_deleted(ordered, runner):
    ordered.send(keyed("a1", "a2", "a3"))
    runner.bury(*runner.claim())
    assert depth(ordered) == Depth(held=2, dead=1)
    ordered.retry_dead("in", None)
    [again] = runner.claim()
    assert texts([again]) == ["a1"]
    runner.bury(again)
    ordered.delete_dead("in", None)
    assert texts(runner.claim()) == ["a2"]


def test_purging_moves_a_key_on(ordered, runner):
    ids = ordered.send(keyed("a1", "a2", "a3", "a4"))
    assert ordered.purge("in", ids[:2]) == 2
    assert texts(runner.claim()) == ["a3"]
    assert ordered.purge("in", None) == 1


def test_a_recovered_message_is_still_first(ordered, runner, connect):
    ordered.send(keyed("a1", "a2"))
    Holder(connect(), seconds=0.05).claim()
    time.sleep(0.1)
    assert texts(runner.claim(recover=True) + runner.claim()) == ["a1"]


def test_order_applies_to_messages_sent_before_it_and_can_be_lifted(broker, runner):
    broker.send(keyed("a1", "a2", "b1", "a3"))
    broker.set_ordered("in", True)
    broker.set_ordered("in", True)
    assert texts(runner.claim()) == ["a1", "b1"]
    broker.set_ordered("in", False)
    assert texts(runner.claim()) == ["a2", "a3"]


@pytest.mark.parametrize("how", ["put back", "closed", "recovered"])
def test_of_two_in_flight_when_order_begins_the_later_waits_once_back(broker, connect, how):
    broker.send(keyed("a1", "a2"))
    first, second = Holder(connect()), Holder(connect(), seconds=0.01)
    [a1], [a2] = first.claim(1), second.claim(1)
    broker.set_ordered("in", True)
    if how == "put back":
        second.put_back(a2)
    elif how == "closed":
        second.exchange(last=True)
    time.sleep(0.02)
    assert first.claim(recover=True) == []
    first.finish([a1])
    assert texts(first.claim()) == ["a2"]


def test_retrying_a_dead_letter_lifts_the_ttl_of_those_held_behind_it(ordered, runner):
    ordered.send(keyed("a1", "a2", "a3", "b1", "b2", ttl=5.0))
    runner.bury(*runner.claim(1))
    ordered.retry_dead("in", None)
    ttls = {text: e.ttl for e in ordered.peek("in") for text in texts([e])}
    assert ttls == {"a1": None, "a2": None, "a3": None, "b1": 5.0, "b2": 5.0}
