"""Groups that wait for a join. Parts travel through `work`, to the pipe `join`."""

import pytest

from duto.brokers.interface import Feature
from duto.model.envelope import Membership
from duto.model.jobs import NO_PIPE, SHARED, group_of
from duto.model.records import CLAIM_BYTES, Depth
from tests.brokers.conformance.holder import Holder, depth, message, texts

pytestmark = pytest.mark.needs(Feature.JOIN)


def caller(group="g", pipe="join", **fields):
    return message(f"original of {group}", pipe, id=group, original="root", **fields)


def member(path, group="g", join="join"):
    return Membership(join, group, bytes(path))


def part(body, path, pipe="work", group="g", **fields):
    return message(body, pipe, groups=[member(path, group)], **fields)


def deliver(runner, delivery):
    """The hop that takes a part to its join."""
    output = message(*texts([delivery]), "join", groups=delivery.envelope.groups)
    runner.finish([delivery], [output], "work")


def open_count(broker, pipe="join"):
    return broker.open_groups(pipe, 10).count


def test_a_join_is_called_once_with_its_parts_in_path_order(broker, runner):
    runner.exchange(outputs=[caller(), part("b", [0, 255]), part("c", [1]), part("a", [0, 2])])
    *early, last = runner.claim(pipe="work")
    for delivery in early:
        deliver(runner, delivery)
    [group] = broker.open_groups("join", 10).oldest
    assert (group.id, group.trace, group.arrived, group.pending) == ("g", "g", 2, 1)
    assert depth(broker, "join") == Depth()
    deliver(runner, last)
    [call] = runner.claim(pipe="join")
    assert (texts([call]), texts(call.parts)) == (["original of g"], ["a", "b", "c"])
    runner.finish([call], pipe="join")
    assert (open_count(broker), depth(broker, "join")) == (0, Depth())


def test_a_group_with_no_parts_or_only_direct_ones_completes_at_once(runner):
    outputs = [caller("empty"), caller(), part("a", [0], "join"), part("b", [1], "join")]
    calls = runner.claim(pipe="join", outputs=outputs)
    assert {call.envelope.id: texts(call.parts) for call in calls} == {"empty": [], "g": ["a", "b"]}


def test_dropped_split_and_duplicate_parts_are_accounted_for(runner):
    outputs = [caller(), part("drop", [0], dedupe="k"), part("split", [1])]
    dropped, split = runner.claim(pipe="work", outputs=[*outputs, part("twin", [2], dedupe="k")])
    runner.finish([dropped, split], [part("x", [1, 0]), part("y", [1, 1])], "work")
    assert runner.claim(pipe="join") == []
    for delivery in runner.claim(pipe="work"):
        deliver(runner, delivery)
    assert texts(runner.claim(pipe="join")[0].parts) == ["x", "y"]


def test_a_dead_part_holds_its_group_and_a_dead_join_keeps_its_parts(broker, runner):
    runner.bury(*runner.claim(pipe="work", outputs=[caller(), part("a", [0])]), pipe="work")
    assert (runner.claim(pipe="join"), open_count(broker)) == ([], 1)
    broker.retry_dead("work", None)
    deliver(runner, *runner.claim(pipe="work"))
    runner.bury(*runner.claim(pipe="join"), pipe="join")
    broker.retry_dead("join", None)
    assert texts(runner.claim(pipe="join")[0].parts) == ["a"]


def test_an_outer_group_waits_for_an_inner_one(runner):
    outer = [member([0], "outer", "last")]
    runner.exchange(outputs=[caller("outer", "last"), caller(groups=outer), part("a", [0])])
    deliver(runner, *runner.claim(pipe="work"))
    assert runner.claim(pipe="last") == []
    runner.finish(runner.claim(pipe="join"), [message("joined", "last", groups=outer)], "join")
    assert texts(runner.claim(pipe="last")[0].parts) == ["joined"]


@pytest.mark.parametrize("how", ["purge", "delete", "receive", "purge the join"])
def test_removing_a_part_discards_its_groups(broker, runner, connect, how):
    outer = [member([0], "outer", "last")]
    parts = [part("parked", [0], "join"), part("sibling", [1]), part("removed", [2])]
    outputs = [caller("outer", "last"), caller(groups=outer), *parts]
    [sibling] = runner.claim(1, "work", outputs=outputs)
    if how == "purge":
        broker.purge("work", None)
    elif how == "delete":
        runner.bury(*runner.claim(pipe="work"), pipe="work")
        broker.delete_dead("work", None)
    elif how == "receive":
        receiver = Holder(connect(), is_runner=False)
        receiver.finish(receiver.claim(pipe="work"), pipe="work")
    else:
        broker.purge("join", None)
    assert open_count(broker) == open_count(broker, "last") == 0
    deliver(runner, sibling)
    assert [(*texts([d]), d.parts) for d in runner.claim(pipe="join")] == [("sibling", None)]
    assert runner.claim(pipe="last") == []


def test_an_ordered_join_takes_groups_as_they_complete(broker, runner):
    broker.set_ordered("join", True)
    outputs = [caller(key="k"), part("a", [0]), caller("h", key="k")]
    deliver(runner, *runner.claim(pipe="work", outputs=outputs))
    assert texts(runner.claim(pipe="join")) == ["original of h"]
    assert depth(broker, "join") == Depth(held=1, in_flight=1)


def test_the_parts_count_in_the_size_of_a_claim(runner):
    large = "x" * (CLAIM_BYTES * 2 // 3)
    for group in "ghi":
        runner.exchange(outputs=[caller(group), part(large, [0], "join", group)])
    assert [len(runner.claim(pipe="join")) for _ in range(2)] == [2, 1]


def test_a_group_that_is_opened_again_stays_as_it_was(broker, runner):
    [only] = runner.claim(pipe="work", outputs=[caller(), part("a", [0])])
    runner.exchange(outputs=[caller(key="again")])
    deliver(runner, only)
    [call] = runner.claim(pipe="join")
    assert (call.envelope.key, texts(call.parts), open_count(broker)) == (None, ["a"], 0)


def test_a_shared_dead_letter_fails_each_job_and_any_of_them_retries_it(broker, runner):
    jobs = [group_of(name) for name in "ab"]
    firsts = [message(job, groups=[Membership("", job, b"")]) for job in jobs]
    for first in firsts:
        first.keep = 60.0
    broker.send(firsts)
    groups = [Membership(NO_PIPE, SHARED, b""), *(first.envelope.groups[0] for first in firsts)]
    runner.finish(runner.claim(), [message("batch", id="batch", groups=groups)])
    runner.bury(*runner.claim())
    assert [job.state for job in broker.jobs(jobs).values()] == ["failed"] * 2
    assert (broker.delete_dead("in", jobs), broker.retry_dead("in", jobs[1:])) == (0, 1)
    assert [job.state for job in broker.jobs(jobs).values()] == ["running"] * 2
    assert (broker.purge("in", jobs), broker.purge("in", ["batch"])) == (0, 1)
    assert [job.fault for job in broker.jobs(jobs).values()] == ["lost"] * 2
    assert broker.pipes() == ["in"]
