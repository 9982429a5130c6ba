"""Outages and pauses. The scheduler reads no clock, so most of these need no real time."""

import json
from collections import Counter
from contextlib import closing

import pytest
from msgspec.structs import replace

from duto.brokers import open_broker
from duto.brokers.stores.sqlite import SqliteStore
from duto.control.holds import change_hold
from duto.model.envelope import Outgoing
from duto.model.policy import Verdict
from duto.model.records import deliveries
from duto.runner.holds import MOST_GAP_SECONDS
from duto.worker.results import Outcomes
from tests.project import eventually
from tests.runner.parts import HOME, Parts, delivery, failure, success


class Outage:
    """One runner's parts, on a store and a clock that skips ahead. `fails` decides each call."""

    def __init__(self, tmp_path, messages, fails, **options):
        self.parts = parts = Parts(workers=4, pause_on=("OSError",), **options)
        self.store = SqliteStore(f"sqlite:///{tmp_path}/s.db", create=True, clock=lambda: parts.now)
        self.store.send([Outgoing("in", each) for each in messages])
        parts.has_ready = lambda: self.store.depths(["in"])["in"].ready > 0
        self.calls, self._fails = [], fails

    def run(self, until):
        parts, rounds = self.parts, self.parts.rounds[HOME]
        while parts.now < until:
            claims = [claim] if (claim := parts.scheduler.claim()) else []
            reply = self.store.exchange(rounds.seal(claims, {}, recover=False, last=False)[1])
            rounds.committed({})
            for claim in claims:
                parts.scheduler.accept(claim, reply, 0.001, parts.now)
            parts.dispatch()
            is_busy = any(worker.chunks for worker in parts.workers)
            for worker in parts.workers:
                self._call(worker)
            parts.dispatch(after=0.01 if is_busy else 0.25)
        return self.store.depths(["in", "out"])

    def _call(self, worker):
        scheduler, chunks, worker.chunks = self.parts.scheduler, worker.chunks, []
        for chunk in chunks:
            given, outcomes = deliveries(chunk.messages), []
            for call in [given] if self.parts.spec.batch else [[each] for each in given]:
                self.calls.append((self.parts.now, call[0].envelope.id))
                if any(self._fails(self.parts.now, each.envelope.id) for each in call):
                    outcomes += [failure(Verdict.OUTAGE) for _ in call]
                    break
                outcomes += [success(took=0.01) for _ in call]
            scheduler.record(chunk.number, Outcomes(outcomes, 0))
        scheduler.close([chunk.number for chunk in chunks], self.parts.now)

    def dead(self):
        return [(letter.envelope.id, letter.attempts) for letter in self.store.dead_letters("in")]


def envelopes(count):
    return [delivery(n).envelope for n in range(count)]


@pytest.mark.parametrize("options", [{}, {"batch": 10}, {"limit": 1}, {"attempts": 1}], ids=str)
@pytest.mark.parametrize("poison", [0, 30, 999])
def test_ten_minutes_of_outage_kill_only_the_poison_message(tmp_path, poison, options):
    def fails(now, id):
        return 0.025 < now < 600 or id == f"m{poison}"

    outage = Outage(tmp_path, envelopes(1000), fails, dead_to="errors", **options)
    depths = outage.run(until=750)
    assert outage.dead() == [(f"m{poison}", options.get("attempts", 5))]
    assert (depths["in"].load, depths["out"].ready) == (0, 999)
    assert [copy.error for copy in outage.store.peek("errors")] == ["broken"]
    assert 20 < sum(0.025 < at < 600 for at, _ in outage.calls) < 50
    assert min(at for at, _ in outage.calls if at > 600) < 600 + MOST_GAP_SECONDS + 1


def test_a_poison_message_that_comes_first_does_not_keep_the_filter_held(tmp_path):
    messages = envelopes(50)
    messages[0].priority = 7
    outage = Outage(tmp_path, messages, lambda now, id: now < 20 or id == "m0")
    assert outage.run(until=150)["out"].ready == 49
    assert outage.dead() == [("m0", 5)]


def test_poison_messages_in_a_row_die_although_they_look_like_an_outage(tmp_path):
    poison = {f"m{n}" for n in range(20, 26)}
    outage = Outage(tmp_path, envelopes(50), lambda now, id: id in poison, limit=1)
    assert outage.run(until=150)["out"].ready == 44
    assert {id for id, _ in outage.dead()} == poison
    assert Counter(id for _, id in outage.calls)["m20"] == 5


def test_a_lone_message_waits_out_an_outage(tmp_path):
    outage = Outage(tmp_path, envelopes(1), lambda now, id: now < 300, attempts=1)
    assert (outage.run(until=340)["out"].ready, outage.dead()) == (1, [])


def test_the_load_returns_gradually():
    parts = Parts(concurrency=64, workers=1)
    [worker], running = parts.workers, []
    parts.claim(64)
    parts.finish(worker, failure(Verdict.OUTAGE))
    assert (parts.wanted, parts.stored_hold.error) == (0, "broken")
    parts.dispatch(after=1)
    for _ in range(8):
        if parts.wanted:
            parts.claim(parts.wanted)
        running.append(len(worker.messages))
        parts.finish(worker)
        parts.dispatch(after=0.5)
    assert running == [1, 2, 4, 8, 16, 32, 64, 64]


def test_while_pauses_keep_coming_fewer_calls_run_at_once():
    parts = Parts(concurrency=64, workers=1)
    [worker], running = parts.workers, []
    for _ in range(4):
        parts.claim(parts.wanted)
        running.append(len(worker.messages))
        parts.finish(worker, failure(Verdict.PAUSE, delay=3))
        parts.dispatch(after=3)
        parts.dispatch(after=2)
    assert running == [64, 16, 10, 6]


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_two_runners_hold_through_an_outage_and_say_so(anywhere):
    anywhere.write("""
        class Down(OSError):
            pass

        @app.filter("in", to="out", pause_on=Down, dead_to="errors", backoff=0, workers=2)
        def call(n: int):
            if not Path("up").exists() or n == 7:
                note("poison" if Path("up").exists() else "probes")
                raise Down("refused")
            return n

        if __name__ == "__main__":
            app.run()
    """)
    anywhere.send("in", range(1000))
    runners = [anywhere.start(), anywhere.spawn(program=["app.py"])]
    eventually(lambda: all("call holds" in runner.log for runner in runners))
    eventually(lambda: anywhere.app.explain().limit == "failing")
    assert "refused" in anywhere.app.explain().summary
    assert anywhere.status()["filters"]["call"]["hold"]["cause"] == "outage"
    assert "call has held since" in anywhere.duto("status").stdout

    with closing(open_broker(anywhere.url)) as broker:  # As after a long outage.
        change_hold(broker, "in", lambda hold: replace(hold, until=hold.until + 3600, probes=20))
    anywhere.touch("up")
    anywhere.duto("resume", "call")
    eventually(lambda: len(anywhere.bodies("out")) == 999 and anywhere.bodies("errors"))
    eventually(lambda: all("carries on" in runner.log for runner in runners))
    assert [letter.body for letter in anywhere.app.pipe("in").dead()] == [7]
    copy = json.loads(anywhere.duto("receive", "errors", "--json").stdout)
    assert (copy["body"], "Down: refused" in copy["error"]) == (7, True)
    assert len(anywhere.notes("probes")) < 100
    assert [runner.log.count("call holds") for runner in runners] == [1, 1]


@pytest.mark.needs("store")
@pytest.mark.any_store
def test_a_pause_holds_the_filter_in_every_runner(anywhere):
    anywhere.write("""
        @app.filter("in", to="out", attempts=1, workers=1)
        def call(n: int):
            if not Path("asked").exists():
                Path("asked").touch()
                raise duto.Pause(3600)
            return n
    """)
    anywhere.send("in", range(20))
    first = anywhere.start()
    eventually(lambda: (anywhere.status()["filters"].get("call") or {}).get("hold"))
    first.stop()
    second = anywhere.start("--drain")
    eventually(lambda: "call holds for 60 min" in second.log)
    status = json.loads(anywhere.duto("status", "--json").stdout)
    assert (status["pipes"]["in"]["ready"], status["filters"]["call"]["failed"]) == (20, 0)
    anywhere.app.resume("call")
    second.finish()
    assert anywhere.bodies("out") == list(range(20))
