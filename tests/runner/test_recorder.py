"""What each outcome adds to the coming commits."""

import msgspec

from duto.model import history
from duto.model.envelope import MIB, new_id
from duto.model.policy import Verdict
from duto.model.records import Tally
from duto.runner import history as unwritten
from tests.runner.parts import EDGE, HOME, Parts, delivery, failure, numbers, steps, success


def test_each_kind_of_outcome_in_one_round():
    parts = Parts(attempts=2, backoff=8)
    given = [delivery(0), delivery(1), delivery(2), delivery(3, attempts=1), *map(delivery, (4, 5))]
    outcomes = [success(2), success(0), *[failure(Verdict.RETRY)] * 2]
    outcomes += [failure(Verdict.REJECT), failure(Verdict.DEFER, delay=3)]
    assert parts.recorder.record(given, outcomes, 0) == []
    round = parts.commit()
    settled = round.settled["in"]
    assert (numbers(settled.done), numbers(settled.dead), len(round.outputs)) == ([0, 1], [3, 4], 2)
    retry, deferral = settled.put_back
    assert (retry.delivery.attempts, deferral.delivery.attempts, deferral.delay) == (1, 0, 3)
    assert 8 <= retry.delay <= 10
    assert round.tallies == {"in": Tally(processed=2, dropped=1, failed=3)}
    assert sorted((step.id, step.attempt, step.ending, step.outputs) for step in steps(round)) == [
        ("m0", 1, "done", ["out", "out"]),
        ("m1", 1, "done", []),
        ("m2", 1, "failed", []),
        ("m3", 2, "dead", []),
        ("m4", 1, "dead", []),
        ("m5", 1, "deferred", []),
    ]


def test_a_hop_too_large_for_this_round_waits_whole_for_the_next():
    parts = Parts()
    for number in range(2):
        parts.recorder.record([delivery(number)], [success()], 20 * MIB)
    assert parts.wanted == 0
    for number in range(2):
        round = parts.commit()
        assert numbers(round.settled["in"].done) == [number]
        assert len(round.outputs) == len(steps(round)) == 1


def test_an_input_on_another_broker_stays_until_its_outputs_are_committed():
    parts = Parts(source=EDGE)
    parts.recorder.record([delivery(0)], [success()], 0)
    assert parts.commit(EDGE).settled == {}
    parts.commit(HOME)
    assert numbers(parts.commit(EDGE).settled["in"].done) == [0]


def test_an_input_is_not_removed_under_a_lease_that_did_not_claim_it():
    parts = Parts(source=EDGE)
    parts.recorder.record([delivery(0)], [success()], 0)
    parts.rounds[EDGE].seal([], {}, recover=False, last=False)
    parts.rounds[EDGE].refused()
    parts.commit(HOME)
    assert parts.commit(EDGE).settled == {}


def receipts(id, trace, bodies):
    parts = Parts(source=EDGE)
    for body in bodies:
        message = delivery(0)
        message.envelope.id, message.envelope.trace, message.envelope.body = id, trace, body
        parts.recorder.record([message], [success()], 0)
    forwarded, _ = parts.rounds[HOME].seal([], {}, recover=False, last=False)
    return [hop.input_id for hop in forwarded]


def test_a_foreign_id_has_a_receipt_for_each_body():
    first, other, repeat = receipts("order-1", "order-1", [b"a", b"b", b"a"])
    assert first == repeat != other


def test_an_output_or_a_message_of_format_1_has_the_receipt_that_format_1_gave_it():
    sent = new_id()
    for id in (sent, f"{sent}-0123456789abcdef"):
        assert receipts(id, sent, [b"a", b"b"]) == [id, id]


def gaps(round):
    found = [entry.data for entry in round.entries if entry.journal == history.GAPS_JOURNAL]
    return [set(msgspec.msgpack.decode(data)) for data in found]


def test_unwritten_history_keeps_its_newest_steps_and_records_the_gap(monkeypatch):
    monkeypatch.setattr(unwritten, "MAX_UNWRITTEN_BYTES", 1000)
    parts = Parts(source=EDGE)
    for number in range(100):
        parts.recorder.record([delivery(number)], [success(0)], 0)
    round = parts.commit()
    assert 900 < len(round.entries[0].data) <= 1005
    assert (steps(round)[-1].id, gaps(round)) == ("m99", [{"in"}])
    assert parts.commit().entries == []


def test_history_in_a_refused_round_leaves_a_gap():
    parts = Parts(source=EDGE)
    parts.recorder.record([delivery(0)], [success(0)], 0)
    parts.rounds[HOME].seal([], {}, recover=False, last=False)
    parts.rounds[HOME].refused()
    assert gaps(parts.commit()) == [{"in"}]


def test_a_flood_of_failures_is_logged_now_and_then_with_a_count(caplog):
    parts = Parts()
    parts.recorder.record(list(map(delivery, range(50))), [failure(Verdict.REJECT)] * 50, 0)
    parts.now += 5
    parts.recorder.record([delivery(50)], [failure(Verdict.REJECT)], 0)
    assert len(caplog.messages) == 11
    assert caplog.messages[-1].endswith("(40 more since the last line)")
