"""Bundles are invisible: each message keeps its own fate, id, place and history."""

import json
from contextlib import closing

import pytest

import duto
from duto.brokers import open_broker
from duto.model.bundle import MAX_MESSAGES, Bundle, count_of
from duto.model.envelope import derived_id
from duto.model.records import Claim
from tests.brokers.conformance.holder import message
from tests.project import eventually

pytestmark = pytest.mark.needs("store")


def raw_claim(holder, limit):
    return holder.broker.exchange(holder.round(claims=[Claim("in", limit)])).claimed["in"]


def test_a_store_hands_out_what_was_sent_together_in_few_pieces(broker, runner):
    broker.send([message(n) for n in range(1000)])
    claimed = raw_claim(runner, 900)
    assert count_of(claimed) == 900
    assert {type(item) for item in claimed} == {Bundle}
    assert len(claimed) <= 8


def test_a_claim_of_one_cuts_the_whole_bundle_up_once(broker, runner):
    broker.send([message(n) for n in range(100)])
    raw_claim(runner, 1)
    assert Bundle not in map(type, raw_claim(runner, 99))


def test_a_poison_an_expired_and_a_purged_message_leave_their_bundle_alone(anywhere):
    anywhere.write("""
        @app.filter("in", to="middle", workers=1, attempts=2, backoff=0)
        def first(n: int):
            if n == 1100:
                os._exit(1)
            if n == 2100 and not Path("go").exists():
                note("reached")
                wait_for("go")
            return n

        @app.filter("middle", to="out", workers=2)
        def second(n: int):
            return n
    """)
    anywhere.send("in", [duto.Message(n, ttl=0.001) if n == 600 else n for n in range(3000)])
    ids = {m.body: m.id for m in anywhere.app.pipe("in").peek(limit=3000)}
    with closing(open_broker(anywhere.url)) as store:
        assert store.purge("in", [ids[100]]) == 1
    runner = anywhere.start("--lease", "1")
    eventually(lambda: anywhere.notes("reached"))
    runner.kill()
    anywhere.touch("go")
    anywhere.drain("--lease", "1", code=3)
    assert sorted(letter["body"] for letter in anywhere.dead("in")) == [600, 1100]
    outputs = anywhere.app.pipe("out").peek(limit=4000)
    assert sorted(m.body for m in outputs) == sorted(set(range(3000)) - {100, 600, 1100})
    for output in outputs:
        trace = ids[output.body]
        middle = derived_id(trace, trace, 0, "middle")
        assert (output.trace, output.id) == (trace, derived_id(middle, trace, 0, "out"))
    hops = json.loads(anywhere.duto("trace", ids[1500], "--json").stdout)["hops"]
    assert [(hop["filter"], hop["outcome"]) for hop in hops] == [
        ("first", "done"),
        ("second", "done"),
    ]


def test_outputs_of_every_kind_keep_their_order_keys_and_priorities(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", workers=1)
        def work(n: int):
            if n % 97 == 0:
                return duto.Message(n, headers={"odd": "yes"})
            if n % 331 == 0:
                return [n, "x" * 20_000]
            return None if n % 3 == 0 else n
    """)
    sent = [duto.Message(n, key=str(n % 7), priority=5 if n < 900 else 1) for n in range(2000)]
    anywhere.send("in", sent)
    dropped = anywhere.app.pipe("in").peek(limit=2000)[1500].id
    anywhere.drain()
    kept = [m for m in sent if m.body % 3 or not m.body % 97 or not m.body % 331]
    found = anywhere.app.pipe("out").peek(limit=3000)
    numbers = [m.body[0] if isinstance(m.body, list) else m.body for m in found]
    assert numbers == [m.body for m in kept]
    assert [(m.key, m.priority) for m in found] == [(m.key, m.priority) for m in kept]
    totals = anywhere.status()["filters"]["work"]
    assert (totals["processed"], totals["dropped"]) == (2000, 2000 - len(kept))
    [hop] = json.loads(anywhere.duto("trace", dropped, "--json").stdout)["hops"]
    assert hop["outcome"] == "dropped"


def test_a_split_that_is_packed_as_it_comes_joins_in_order(anywhere):
    anywhere.write("""
        @app.filter("in", to=["aside", "parts"])
        def split(count: int):
            for n in range(1200):
                yield duto.Message(n, to="aside")
            for n in range(count):
                yield duto.Message(n, to="parts", priority=7 if n == 1500 else None)

        @app.filter("parts", to="worked", workers=2)
        def work(n: int):
            return n

        @app.join("worked", of="in", to="out")
        def bind(parts: list[int], count: int):
            return [count, parts == list(range(count))]
    """)
    ids = [anywhere.app.pipe("in").send(count) for count in (0, 1, 10 * MAX_MESSAGES)]
    anywhere.drain()
    assert sorted(anywhere.bodies("out")) == [[0, True], [1, True], [2500, True]]
    assert anywhere.bodies("aside") == [*range(1200)] * 3
    hops = json.loads(anywhere.duto("trace", ids[1], "--json").stdout)["hops"]
    assert [(hop["filter"], hop["parent"]) for hop in hops[:2]] == [
        ("split", None),
        ("work", ids[1]),
    ]
