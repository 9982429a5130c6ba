"""Claims survive their holder, and a holder that lost them cannot commit."""

import time
from contextlib import suppress
from itertools import pairwise

import pytest

from duto.brokers.interface import Feature
from duto.errors import LeaseLost
from duto.model.records import Claim, Depth, Settlement, Tally, deliveries
from tests.brokers.conformance.holder import Holder, depth, message, settles_at, texts


def test_closing_a_lease_puts_back_what_it_holds(broker, runner, connect):
    ids = broker.send([message("a"), message("b")])
    runner.gather(2)
    runner.exchange(last=True)
    again = Holder(connect()).gather(2)
    assert [(d.envelope.id, d.attempts) for d in again] == [(id, 0) for id in ids]


def test_the_messages_of_a_vanished_runner_come_back(broker, runner, connect):
    ids = broker.send([message("a"), message("b")])
    gone = Holder(connect(), seconds=1.0)
    gone.gather(2)
    gone.broker.close()
    again = runner.gather(2, recover=True)
    assert [(d.envelope.id, d.attempts) for d in again] == [(id, 0) for id in ids]


def test_a_renewed_lease_keeps_its_messages(broker, runner, connect):
    """A try counts only if the machine let every renewal come in time."""
    for seconds in (3.0, 12.0):
        pipe = f"in-{seconds:g}"
        broker.send([message("a", pipe)])
        holder = Holder(connect(), seconds=seconds)
        began = time.monotonic()
        claimed = holder.gather(1, pipe)
        renewals, stolen = [began], []
        with suppress(LeaseLost):
            while not stolen and renewals[-1] < began + 1.5 * seconds:
                renewals.append(time.monotonic())
                holder.exchange()
                stolen = runner.claim(pipe=pipe, recover=True)
                time.sleep(0.05)
        if max(b - a for a, b in pairwise([*renewals, time.monotonic()])) < seconds / 3:
            break
    assert stolen == []
    holder.finish(claimed, [message("b", "out")], pipe)
    assert texts(broker.peek("out")) == ["b"]


@pytest.mark.needs("store")
def test_an_expired_lease_that_nobody_recovered_still_commits(broker, runner, connect):
    broker.send([message("a")])
    late = Holder(connect(), seconds=0.1)
    claimed = late.claim()
    time.sleep(0.3)
    assert runner.claim() == []
    late.finish(claimed, [message("b", "out")])
    assert (depth(broker), depth(broker, "out")) == (Depth(), Depth(ready=1))


@pytest.mark.needs(Feature.ATOMIC_HOP)
def test_a_stale_commit_is_refused_whole(broker, runner, connect):
    broker.send([message("a")])
    frozen = Holder(connect(), seconds=0.1)
    stale = frozen.claim()
    runner.finish(runner.gather(1, recover=True), [message("fresh", "out")])
    with pytest.raises(LeaseLost):
        frozen.finish(stale, [message("stale", "out")])
    assert texts(broker.peek("out")) == ["fresh"]


@pytest.mark.needs(Feature.ATOMIC_HOP)
def test_a_repeated_round_applies_once_and_strands_nothing(broker, runner):
    broker.send([message(n) for n in range(4)])
    first, kept = runner.claim(2)
    round = runner.round(
        settled={"in": Settlement(done=[first])},
        outputs=[message("once", "out")],
        claims=[Claim("in", 2)],
        tallies={"in": Tally(processed=1)},
    )
    runner.broker.exchange(round)
    runner.broker.close()
    claimed = deliveries(runner.broker.exchange(round).claimed.get("in", [])) + runner.claim()
    assert texts(claimed) == ["2", "3"]
    runner.finish([kept, *claimed])
    settles_at(broker, Depth())
    assert texts(broker.peek("out")) == ["once"]
    assert broker.tallies()["in"] == Tally(processed=1)


@pytest.mark.needs("store")
def test_recovered_messages_come_in_ever_smaller_claims(broker, connect):
    broker.send([message(n) for n in range(200)])
    claims = []
    for _ in range(5):
        claimed = Holder(connect(), seconds=0.01).claim(1000, recover=True)
        claims.append((len(claimed), {delivery.strikes for delivery in claimed}))
        time.sleep(0.02)
    assert claims == [(200, {0}), (128, {1}), (8, {2}), (1, {3}), (1, {4})]


@pytest.mark.needs("store")
def test_a_receiver_recovers_only_receivers_and_strikes_nothing(broker, connect):
    broker.send([message("a"), message("b"), message("c")])
    Holder(connect(), seconds=0.05).claim(1)
    Holder(connect(), seconds=0.05, is_runner=False).claim(2)
    time.sleep(0.1)
    claimed = Holder(connect(), is_runner=False).claim(recover=True)
    assert (texts(claimed), [d.strikes for d in claimed]) == (["b", "c"], [0, 0])
