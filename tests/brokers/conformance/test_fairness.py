"""Whose turn it is, by example. The state machine covers the combinations."""

import pytest

from duto.model.records import Claim, Depth
from tests.brokers.conformance.holder import Holder, debounced_message, depth, message, texts
from tests.brokers.conformance.test_order import keyed
from tests.project import eventually

pytestmark = pytest.mark.needs("store")


def test_keys_take_turns_across_claims_and_leases(broker, runner, connect):
    broker.send([*keyed(*(f"a{n}" for n in range(9))), *keyed("b1", "b2"), message("none")])
    broker.set_fair("in", True)
    assert texts(runner.claim(2)) == ["a0", "b1"]
    assert texts(Holder(connect()).claim(6)) == ["none", "a1", "b2", "a2", "a3", "a4"]


def test_a_key_at_its_rate_waits_and_counts_as_ready(broker, runner):
    broker.set_fair("in", True)
    broker.send(keyed("a1", "a2", cost=600.0) + keyed("b1"))
    reply = runner.exchange(claims=[Claim("in", 10, rate_per_key=1.0)])
    assert texts(reply.claimed["in"]) == ["a1", "b1"]
    assert 599 < reply.ready_in["in"] < 600
    assert depth(broker) == Depth(ready=1, in_flight=2)


def test_a_retry_goes_behind_what_came_before_it_was_due_and_keeps_its_key(broker, runner):
    broker.set_ordered("in", True)
    broker.send(keyed("a1", "a2", "b1"))
    runner.put_back(*runner.claim(1), delay=0.001)
    eventually(lambda: not depth(broker).delayed)
    assert texts(runner.claim()) == ["b1", "a1"]


def test_a_freed_slot_is_news_for_other_runners(broker, runner, connect):
    broker.send([message("first"), message("second")])
    claims, other = [Claim("in", 5, calls=1)], Holder(connect())
    [first] = runner.exchange(claims=claims).claimed["in"]
    assert not other.exchange(claims=claims).claimed
    eventually(lambda: not other.broker.changed())
    runner.finish([first])
    eventually(other.broker.changed)
    assert texts(other.exchange(claims=claims).claimed["in"]) == ["second"]


def test_a_message_that_is_replaced_without_end_runs_in_its_first_place(broker, runner):
    broker.send([debounced_message("first", 0.001)])
    broker.send([message("behind")])
    eventually(lambda: not depth(broker).delayed)
    assert len(broker.send([debounced_message("last", 0.001)], capacity=2)) == 1
    eventually(lambda: not depth(broker).delayed)
    assert texts(runner.claim()) == ["last", "behind"]
