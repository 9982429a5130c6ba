"""How much is claimed, who gets it, and what goes back."""

import pytest

from duto.model.policy import Verdict
from duto.runner.rounds import MAX_CLAIM
from duto.worker.results import MAX_CHUNK, Outcomes
from tests.runner.parts import Parts, failure, numbers, success


def after_one_call(seconds, **options):
    parts = Parts(**options)
    parts.claim(1)
    parts.finish(parts.workers[0], success(took=seconds))
    parts.commit()
    return parts


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({"workers": 3}, 3), ({"concurrency": 5}, 5), ({"batch": 8, "workers": 2}, 16)],
)
def test_the_first_claim_is_one_call_for_each_slot(options, wanted):
    assert Parts(**options).wanted == wanted


@pytest.mark.parametrize(("seconds", "wanted"), [(1e-6, MAX_CLAIM), (0.011, 17), (5, 1)])
def test_later_claims_follow_the_length_of_a_call(seconds, wanted):
    assert after_one_call(seconds).wanted == wanted


def test_a_claim_is_shared_evenly_and_in_chunks():
    parts = after_one_call(1e-6, workers=2)
    parts.claim(10)
    assert [worker.messages for worker in parts.workers] == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]]
    parts.claim(3 * MAX_CHUNK)
    parts.finish(parts.workers[0], success(took=1e-6))
    assert len(parts.workers[0].messages) == MAX_CHUNK


def test_a_short_batch_waits_its_time_and_no_longer():
    parts = Parts(batch=4, batch_wait=2)
    parts.claim(3)
    parts.dispatch(after=1.9)
    assert (parts.workers[0].messages, parts.scheduler.wake_at) == ([], 2)
    parts.dispatch(after=0.2)
    assert parts.workers[0].messages == [0, 1, 2]


def test_the_messages_behind_a_long_call_go_to_another_worker_and_then_back():
    parts = after_one_call(1e-6, workers=2)
    slow, other = parts.workers
    parts.claim(10)
    parts.finish(other)
    parts.scheduler.record(slow.chunks[0].number, Outcomes([success()], 0))
    parts.scheduler.take_back(slow.chunks[0].number, parts.now)
    parts.dispatch()
    assert other.messages == [3]
    parts.dispatch(after=1)
    settled = parts.commit().settled["in"]
    assert (numbers(settled.done), numbers(settled.put_back)) == ([6, 7, 8, 9, 10, 1], [4, 5])
    assert parts.scheduler.held == 2


def test_a_pause_puts_back_what_has_not_started_and_claims_nothing():
    parts = Parts()
    parts.claim(3)
    parts.scheduler.set_paused(True)
    parts.dispatch()
    assert (numbers(parts.commit().settled["in"].put_back), parts.wanted) == ([1, 2], 0)


def test_claims_fit_the_room_downstream_at_the_measured_fan_out():
    parts = Parts(capacity=100)
    assert parts.wanted == 0  # The pipe has not been counted.
    parts.commit()
    parts.claim(1)
    parts.finish(parts.workers[0], success(outputs=10, took=1e-6))
    assert parts.wanted == 9
    parts.commit(out=100)
    assert parts.wanted == 0


def test_results_that_come_after_the_lease_was_lost_are_discarded():
    parts = Parts()
    parts.claim(2)
    parts.scheduler.forget()
    parts.finish(parts.workers[0])
    assert (parts.commit().settled, parts.scheduler.held, parts.workers[0].messages) == ({}, 0, [])


def test_what_one_crashed_runner_held_is_claimed_and_run_in_bulk():
    parts = after_one_call(1e-6)
    parts.claim(128, strikes=1)
    assert len(parts.workers[0].messages) == 128
    assert parts.wanted > 128
    assert parts.scheduler.is_due(parts.now)


def test_a_message_that_outlived_three_runners_has_its_filter_to_itself():
    parts = after_one_call(1e-6, workers=2, concurrency=4)
    parts.claim(1, strikes=3)
    assert (parts.wanted, parts.workers[0].free_slots) == (0, 0)
    parts.finish(parts.workers[0], failure(Verdict.RETRY))
    assert parts.commit().settled["in"].put_back[0].delivery.strikes == 0
    assert parts.wanted


@pytest.mark.parametrize(
    ("marks", "error"), [({"strikes": 11}, "10 runners in a row"), ({"ttl": 1}, "expired")]
)
def test_a_message_that_is_unfit_to_run_reaches_no_worker(marks, error):
    parts = Parts()
    parts.claim(1, **marks)
    assert error in parts.commit().settled["in"].dead[0].error
    assert (parts.workers[0].messages, parts.scheduler.held) == ([], 0)


@pytest.mark.parametrize("culprit", [0, 37, 63])
@pytest.mark.parametrize(
    "options", [{"batch": 64}, {"concurrency": 64}, {"batch": 8, "concurrency": 8}]
)
def test_halving_finds_the_message_that_kills_its_worker(options, culprit):
    parts = Parts(attempts=1, **options)
    [worker], sizes = parts.workers, []
    parts.claim(64)
    while worker.messages:
        sizes.append(len(worker.messages))
        parts.crash(worker) if culprit in worker.messages else parts.finish(worker)
    is_batch = "batch" in options
    assert sizes == [64] * is_batch + [64, 32, 32, 16, 16, 8, 8, 4, 4, 2, 2, 1, 1]
    round = parts.commit()
    settled = round.settled["in"]
    assert (numbers(settled.dead), len(settled.done), settled.put_back) == ([culprit], 63, [])
    assert parts.scheduler.held == 0
    if "concurrency" not in options or not is_batch:
        assert round.tallies["in"].failed == (8 if is_batch else 1)


def test_a_batch_that_fails_once_runs_again_whole():
    parts = Parts(batch=500)
    [worker] = parts.workers
    parts.claim(500)
    parts.finish(worker, failure(Verdict.CULPRIT_UNKNOWN))
    assert worker.messages == list(range(500))
    parts.finish(worker)
    round = parts.commit()
    assert (len(round.settled["in"].done), round.tallies["in"].failed) == (500, 1)


def test_one_crash_by_chance_costs_two_more_calls():
    parts = Parts(batch=100)
    parts.claim(100)
    parts.crash(parts.workers[0])
    parts.finish(parts.workers[0])
    parts.finish(parts.workers[0])
    assert len(parts.commit().settled["in"].done) == 100


def test_halves_wait_for_a_slow_restart_and_run_alone_if_they_must_go_back():
    parts = Parts(batch=4)
    parts.claim(4)
    parts.crash(parts.workers.pop())
    parts.dispatch(after=60)
    assert parts.commit().settled == {}
    parts.scheduler.put_back_waiting()
    put_back = parts.commit().settled["in"].put_back
    assert [(each.delivery.alone, each.delivery.attempts) for each in put_back] == [(True, 0)] * 4
