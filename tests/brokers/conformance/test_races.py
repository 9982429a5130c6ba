"""What a store promises while many clients commit at once."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from duto.errors import LeaseLost
from duto.model.envelope import Membership
from duto.model.records import Claim, Depth, ForwardedHop, PutBack, Settlement, Tally
from tests.brokers.conformance.holder import Holder, debounced_message, depth, message, texts
from tests.project import PATIENCE

pytestmark = pytest.mark.needs("store")


def race(*jobs):
    """Start the jobs together, and give their results."""
    start = threading.Barrier(len(jobs))

    def run(job):
        start.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def until(finished):
    """Loop until the condition holds, and fail if something is stuck."""
    deadline = time.monotonic() + PATIENCE
    while not finished():
        assert time.monotonic() < deadline, "the work never finished"
        yield
        time.sleep(0.001)


def test_ordered_keys_never_overlap_or_stick(broker, connect):
    broker.set_ordered("in", True)
    keys, length = "abcd", 40
    finished = {key: [] for key in keys}

    def send(key):
        sender = connect()
        for n in range(length):
            sender.send([message(n, key=key)])
            # Keeps close behind the runners, so that a key is often added to as it runs out.
            for _ in until(lambda n=n: len(finished[key]) >= n):
                pass

    def work():
        runner = Holder(connect())
        for _ in until(lambda: all(len(done) >= length for done in finished.values())):
            for delivery in runner.claim(2):
                done = finished[delivery.envelope.key]
                assert int(delivery.envelope.body) == len(done)
                if random.random() < 0.2:
                    runner.put_back(delivery)
                else:
                    done.append(delivery)
                    runner.finish([delivery])

    race(*[lambda key=key: send(key) for key in keys], work, work, work)
    assert depth(broker) == Depth()


def test_one_key_fed_by_racing_senders_runs_one_at_a_time(broker, connect):
    broker.set_ordered("in", True)
    running = threading.Lock()
    order = []

    def send(name):
        sender = connect()
        for n in range(25):
            sender.send([message(f"{name}{n}", key="k")])

    def work():
        runner = Holder(connect())
        for _ in until(lambda: len(order) >= 75):
            if claimed := runner.claim():
                assert len(claimed) == 1 and running.acquire(blocking=False)
                time.sleep(0.002)
                order.extend(texts(claimed))
                running.release()
                runner.finish(claimed)

    race(*[lambda name=name: send(name) for name in "xyz"], work, work, work)
    for name in "xyz":
        assert [text for text in order if text[0] == name] == [f"{name}{n}" for n in range(25)]


def test_order_switched_on_during_sends_misses_none(broker, connect):
    senders = [connect() for _ in range(3)]
    for pipe in map(str, range(10)):

        def send(sender, pipe=pipe):
            for n in range(3):
                sender.send([message(n, pipe, key="k")])

        race(*[lambda s=s: send(s) for s in senders], lambda p=pipe: broker.set_ordered(p, True))
        assert depth(broker, pipe) == Depth(ready=1, held=8)


def test_groups_complete_exactly_once_with_every_part(broker, runner, connect):
    groups, size = [f"g{n}" for n in range(40)], 4
    outputs = []
    for group in groups:
        outputs.append(message(group, "join", id=group, original="root"))
        for n in range(size):
            outputs.append(message(n, "work", groups=[Membership("join", group, bytes([n]))]))
    runner.exchange(outputs=outputs)
    calls = []

    def work():
        runner = Holder(connect())
        for _ in until(lambda: len(calls) >= len(groups)):
            for part in runner.claim(1, "work"):
                [text] = texts([part])
                kept = [] if text == "2" else [message(text, "join", groups=part.envelope.groups)]
                runner.finish([part], kept, "work")
            if claimed := runner.claim(pipe="join"):
                runner.finish(claimed, pipe="join")
                calls.extend((call.envelope.id, texts(call.parts)) for call in claimed)

    race(*[work] * size)
    assert sorted(calls) == [(group, ["0", "1", "3"]) for group in sorted(groups)]
    assert (broker.open_groups("join", 1).count, depth(broker, "join")) == (0, Depth())


def test_racing_senders_never_pass_a_capacity(broker, connect):
    senders = [connect() for _ in range(5)]
    for capacity in range(3, 60, 3):
        taken = race(
            *[lambda s=s, c=capacity: s.send([message("a"), message("b")], c) for s in senders]
        )
        assert sum(map(len, taken)) == 3
        assert depth(broker) == Depth(ready=capacity)


def test_racing_duplicates_store_one(broker, connect):
    senders = [connect() for _ in range(4)]
    hopping = Holder(connect())
    for turn in range(15):
        keys = [f"{turn} {n}" for n in range(5)]

        def send(sender, keys=keys):
            # Each in its own order, which is what deadlocks locks taken key by key.
            mixed = random.sample(keys, len(keys))
            ids = sender.send([message(key, dedupe=key) for key in mixed])
            return dict(zip(mixed, ids, strict=True))

        def hop(keys=keys):
            hopping.exchange(outputs=[message(key, dedupe=key) for key in keys])

        _, *answers = race(hop, *[lambda s=s: send(s) for s in senders])
        stored = [(e.dedupe, e.id) for e in broker.peek("in") if e.dedupe in keys]
        assert [sorted(answer.items()) for answer in answers] == [sorted(stored)] * len(senders)


def test_racing_repeats_of_a_parcel_store_one(broker, connect):
    brokers = [connect() for _ in range(4)]
    for n in range(15):
        race(
            *[
                lambda b=b, n=n: b.forward([ForwardedHop("far", str(n), [message(n)])])
                for b in brokers
            ]
        )
    assert texts(broker.peek("in")) == [str(n) for n in range(15)]


def test_racing_runners_never_pass_a_rate(broker, connect):
    broker.send([message(n) for n in range(500)])
    runners = [Holder(connect()) for _ in range(4)]
    for runner in runners:
        runner.exchange()
    taken = []
    start = time.monotonic()

    def work(runner):
        for _ in until(lambda: len(taken) >= 100):
            taken.extend(runner.exchange(claims=[Claim("in", 50, 100.0)]).claimed.get("in", []))
            assert len(taken) <= 6 + 100 * (time.monotonic() - start)

    race(*[lambda runner=runner: work(runner) for runner in runners])


def test_racing_runners_never_pass_a_limit_of_calls(broker, connect):
    broker.send([message(n) for n in range(100)])
    runners = [Holder(connect()) for _ in range(4)]

    def claim(runner):
        return runner.exchange(claims=[Claim("in", 2, calls=3)]).claimed.get("in", [])

    for _ in range(15):
        held = race(*[lambda runner=runner: claim(runner) for runner in runners])
        assert sorted(map(len, held)) == [0, 0, 1, 2]
        for runner, claimed in zip(runners, held, strict=True):
            runner.finish(claimed)


def test_racing_runners_keep_to_each_keys_limit_and_strand_nothing(broker, connect):
    keys, length, finished = "abc", 20, []
    slots = {key: threading.Semaphore(2) for key in keys}
    broker.set_fair("in", True)

    def send(key):
        sender = connect()
        for n in range(length):
            sender.send([message(n, key=key)])

    def work():
        runner = Holder(connect())
        for _ in until(lambda: len(finished) == len(keys) * length):
            claimed = runner.exchange(claims=[Claim("in", 4, limit_per_key=2)]).claimed
            held = [slots[delivery.envelope.key] for delivery in claimed.get("in", [])]
            assert all(slot.acquire(blocking=False) for slot in held)
            time.sleep(0.002)
            for slot in held:
                slot.release()
            runner.finish(claimed.get("in", []))
            finished.extend(held)

    race(*[lambda key=key: send(key) for key in keys], work, work, work)
    assert depth(broker) == Depth()


def test_racing_debounced_sends_leave_one(broker, connect):
    senders = [connect() for _ in range(4)]
    for n in range(10):
        race(*[lambda s=s, n=n: s.send([debounced_message("a", key=str(n))]) for s in senders])
    assert depth(broker) == Depth(delayed=10)


def test_a_commit_that_races_its_recovery_lands_whole_or_not_at_all(broker, connect):
    count = 120
    broker.send([message(n) for n in range(count)])

    def work():
        own = connect()
        for _ in until(lambda: depth(own).work == 0):
            # A lease that has expired by the time it commits, so that anyone may recover it.
            runner = Holder(own, seconds=0.001)
            with suppress(LeaseLost):
                claimed = runner.claim(3, recover=True)
                time.sleep(random.uniform(0, 0.003))
                runner.exchange(
                    settled={"in": Settlement(done=claimed)},
                    outputs=[message(text, "out") for text in texts(claimed)],
                    tallies={"in": Tally(processed=len(claimed))},
                )

    race(work, work, work)
    assert sorted(map(int, texts(broker.peek("out")))) == list(range(count))
    assert broker.tallies()["in"].processed == count


def test_runners_that_cross_ordered_pipes_both_get_through(broker, connect):
    pipes = ["left", "right"]
    for pipe in pipes:
        broker.set_ordered(pipe, True)
        broker.send([message(0, pipe, key=f"{pipe} {n}") for n in range(10)])
    arrived = []

    def work(source, target):
        runner = Holder(connect())
        for _ in until(lambda: len(arrived) >= 20):
            claimed = runner.claim(4, source)
            going, back = claimed[:3], claimed[3:]
            hops = [(int(d.envelope.body) + 1, d.envelope.key) for d in going]
            runner.exchange(
                settled={source: Settlement(done=going, put_back=[PutBack(d) for d in back])},
                outputs=[message(n, target, key=key) for n, key in hops if n < 10],
                tallies={source: Tally(processed=len(going)), target: Tally()},
            )
            arrived.extend(key for n, key in hops if n == 10)

    race(*[lambda: work(*pipes), lambda: work(*reversed(pipes))] * 2)
    assert len(arrived) == len(set(arrived)) == 20
    assert sum(tally.processed for tally in broker.tallies().values()) == 200
