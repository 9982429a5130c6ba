"""Plays the same random calls on the model and on a real store, and compares the answers."""

from copy import deepcopy
from itertools import groupby

import pytest
from hypothesis import note
from hypothesis import strategies as st
from hypothesis.control import current_build_context
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from msgspec.structs import astuple, replace

from duto.brokers.interface import DEDUPE_SECONDS, RECEIPT_SECONDS, RESEND_SECONDS
from duto.brokers.stores.ranges import runs
from duto.errors import Conflict, LeaseLost
from duto.model.bundle import Bundle, bundled
from duto.model.envelope import MIB, Outgoing
from duto.model.jobs import depth_first, job_of, jobs_waiting_for
from duto.model.records import Claim, ForwardedHop, Lease, PutBack, Round, Tally, deliveries
from tests.brokers.model.inputs import PIPES, REPLIES, Inputs
from tests.brokers.model.store import ModelStore

MOST_STEPS = 40
START = 1_800_000_000.0
# The clock moves by whole seconds and every span ends on a half, so nothing hangs on a tie. A
# store may skip renewing a lease with most of its time left: the short waits never add up to that.
LEASE_SECONDS = 10_000.5
SHORT_WAITS = (1, 1, 3, RESEND_SECONDS + 10)
LONG_WAITS = (2 * int(LEASE_SECONDS), DEDUPE_SECONDS + 7, RECEIPT_SECONDS + 7)

seeds = st.binary(min_size=4, max_size=4).map(int.from_bytes)


class Client:
    """A runner or a receiver, with a connection of its own."""

    def __init__(self, store, lease):
        self.store = store
        self.lease = lease
        self.number = 0
        self.held = []
        """Each delivery's pipe, and the store's copy of it."""
        self.unanswered = None
        self.bundles = {}
        """For each message that it was given in a bundle: that, by the message's id."""

    def round(self, **steps):
        return Round(lease=self.lease, number=self.number + 1, **steps)


class Machine(RuleBasedStateMachine):
    def __init__(self, subject):
        super().__init__()
        self.subject = subject
        self.now = START
        self.model = ModelStore(clock=lambda: self.now)
        subject.reset()
        subject.set_time(self.now)
        self.store = subject.open()
        self.clients = []
        self.last_send = None
        self.jobs = ["unknown/job"]

    def teardown(self):
        for store in (self.store, *(client.store for client in self.clients)):
            store.close()

    @initialize(seed=seeds)
    def begin(self, seed):
        self.inputs = Inputs(seed)
        self.clients = [Client(self.subject.open(), self.lease(n < 2)) for n in range(3)]
        self.both("set_ordered", "in", self.inputs.chance(0.4))
        for pipe in PIPES:
            self.both("set_fair", pipe, self.inputs.chance(self.inputs.fair_share))
        self.send()

    # One rule, since Hypothesis leaves a random share of the rules out of each example.
    @rule(seed=seeds)
    def step(self, seed):
        self.inputs.reseed(seed)
        common = [self.hop] * 14 + [self.send, self.wait, self.sweep] * 3
        common += [self.rush, self.keep_debouncing]
        others = self.repeat_the_send, self.forward, self.close_lease, self.set_ordered, self.write
        self.inputs.pick(*common, *others, self.set_fair, self.end_jobs, self.open_a_job_again)()

    def lease(self, is_runner):
        return Lease(self.inputs.name("lease"), LEASE_SECONDS, is_runner)

    def both(self, method, *arguments):
        show(method, arguments)
        self.compare(method, *arguments)

    def compare(self, method, *arguments):
        expected = outcome(getattr(self.model, method), *deepcopy(arguments))
        found = outcome(getattr(self.store, method), *deepcopy(arguments))
        assert found == expected, (method, found, expected)

    def send(self):
        self.last_send = self.inputs.burst(self.inputs.pipe()), self.inputs.pick(None, None, 4, 12)
        self.jobs += [job_of(message.envelope) for message in self.last_send[0] if message.keep]
        self.both("send", *self.last_send)

    def end_jobs(self):
        chosen = self.inputs.some(self.jobs, 3)
        if self.inputs.chance(0.7):
            self.both("cancel_jobs", chosen)
        else:
            show("forget_jobs", chosen)
            for store in (self.model, self.store):
                store.forget_jobs(chosen)

    def open_a_job_again(self):
        """Not while it has messages from an earlier life, which no sender allows."""
        job = self.inputs.pick(*self.jobs)
        if self.model.known_jobs.get(job) or not self.model._pending(job):
            self.both("send", [self.inputs.job_again(job)], None)

    def repeat_the_send(self):
        if self.last_send:
            self.store.close()
            self.both("send", *self.last_send)
            self.last_send = None

    def forward(self):
        inputs = self.inputs
        hops = [
            ForwardedHop(inputs.pick(*"pq"), inputs.pick(*"12"), inputs.outputs()) for _ in "ab"
        ]
        self.both("forward", hops)

    def keep_debouncing(self):
        pipe = self.inputs.pipe()
        for _ in range(3):
            self.both("send", self.inputs.burst_to_debounce(pipe), self.inputs.pick(None, 4))
            self.wait(self.inputs.pick(1, 3))

    def rush(self):
        """Takes messages through several states, which single hops seldom do in one run."""
        client = self.inputs.pick(*self.clients[:2])
        for _ in range(3):
            self.hop(client, in_haste=True)
            self.wait(1)

    def wait(self, seconds=None):
        seconds = seconds or self.inputs.pick(*SHORT_WAITS * 2, *LONG_WAITS)
        note(f"    {seconds} s pass")
        self.now += seconds
        self.subject.set_time(self.now)
        self.last_send = None

    def hop(self, client=None, *, in_haste=False):
        inputs, client = self.inputs, client or self.inputs.pick(*self.clients, *self.clients[:2])
        if client.unanswered:
            self.exchange(client, client.unanswered)
            return
        extras = inputs.bookkeeping(is_runner=client.lease.is_runner)
        round = client.round(claims=inputs.claims(), recover=inputs.chance(0.5), **extras)
        if in_haste:
            round.claims = [Claim(pipe, 2) for pipe in PIPES]
        for pipe, delivery in client.held[-6:] if in_haste else inputs.some(client.held, 20):
            inputs.settle(round, pipe, deepcopy(delivery))
        if client.lease.is_runner and inputs.chance(0.6):
            round.outputs += inputs.shared([d for s in round.settled.values() for d in s.done])
        running = [job for job, known in self.model.known_jobs.items() if not known.has_ended]
        for job in inputs.some(self.jobs if inputs.chance(0.1) else running, 2):
            round.jobs[job] = inputs.pick("", "[1,null]", "[2,3]")
        if client.lease.is_runner and self.model.groups and inputs.chance(0.1):
            caller = inputs.pick(*self.model.groups.values()).caller
            round.outputs.insert(0, Outgoing(caller.pipe, replace(caller.envelope, body=b"again")))
        self.exchange(client, round, lose_answer=inputs.chance(0.2))

    def close_lease(self):
        client = self.inputs.pick(*self.clients)
        if client.number and not client.unanswered:
            round = client.round(last=True, watch={"in": 1000})
            for pipe, delivery in self.inputs.some(client.held, 2):
                self.inputs.settle(round, pipe, deepcopy(delivery))
            self.exchange(client, round)

    def exchange(self, client, round, *, lose_answer=False):
        show("exchange", round)
        expected = outcome(self.model.exchange, with_ids_as_receipts(round))
        reply = outcome(client.store.exchange, self.in_bundles(client, deepcopy(round)))
        if isinstance(expected, tuple) or isinstance(reply, tuple):
            assert reply == expected
        else:
            compare_replies(reply, expected, round, is_repeat=round is client.unanswered)
        if round is not client.unanswered and not isinstance(reply, tuple):
            for pipe in {claim.pipe for claim in round.claims}:
                assert self.subject.lanes(pipe) <= self.model.lanes_needed(pipe)
        client.unanswered = None
        if expected == (LeaseLost,) or (round.last and not isinstance(expected, tuple)):
            client.lease, client.number, client.held = self.lease(round.lease.is_runner), 0, []
        elif isinstance(expected, tuple):
            return
        # A store need not record a round that did nothing, and may then run its repeat afresh.
        elif lose_answer and (round.settled or reply.claimed):
            client.store.close()
            client.unanswered = round
        else:
            gone = {delivery.envelope.id for delivery in settled_in(round)}
            client.number = round.number
            client.held = [(pipe, d) for pipe, d in client.held if d.envelope.id not in gone]
            for pipe, item in [(p, item) for p in PIPES for item in reply.claimed.get(p, ())]:
                for delivery in deliveries([item]):
                    client.held.append((pipe, delivery))
                    client.bundles[delivery.envelope.id] = item if type(item) is Bundle else None

    def in_bundles(self, client, round):
        """The same round. The model knows nothing of bundles, so they can change no answer."""
        if self.inputs.chance(0.8):
            round.outputs = bundled(round.outputs)
        for settled in round.settled.values() if self.inputs.chance(0.8) else ():
            held = {d.envelope.id: d for _, d in client.held if client.bundles[d.envelope.id]}
            done = [d for d in settled.done if d.envelope.id in held]
            back = [b for b in settled.put_back if b == PutBack(held.get(b.delivery.envelope.id))]
            settled.done = [delivery for delivery in settled.done if delivery not in done]
            settled.put_back = [each for each in settled.put_back if each not in back]
            settled.done_bundles = slices(client, done)
            settled.returned_bundles = slices(client, [each.delivery for each in back])
        return round

    def set_ordered(self):
        self.both("set_ordered", self.inputs.pipe(), self.inputs.chance(0.7))

    def set_fair(self):
        self.both("set_fair", self.inputs.pipe(), self.inputs.chance(0.7))

    def correct(self):
        for message in self.inputs.some(self.model.messages, 1):
            if dead := [m for m in self.model.messages if m.death]:
                message = self.inputs.pick(message, *dead)
            corrected = replace(message.envelope, body=message.envelope.body[:100] + b"!")
            self.both("retry_dead_as", message.pipe, corrected)

    def sweep(self):
        inputs, pipe = self.inputs, self.inputs.pipe()
        if inputs.chance(0.25):
            self.correct()
        ids = [m.envelope.id for m in self.model.messages if m.pipe == pipe] + ["unknown"]
        ids += inputs.some(self.jobs, 2)
        failed = [(m.pipe, jobs_waiting_for(m.envelope)) for m in self.model.messages if m.death]
        if (failed := [each for each in failed if each[1]]) and inputs.chance(0.6):
            pipe, ids = inputs.pick(*failed)
        method = inputs.pick("retry_dead", "retry_dead", "delete_dead", "purge")
        self.both(method, pipe, inputs.pick(None, inputs.some(ids, 5)))

    def write(self):
        self.both("write", self.inputs.writes())
        self.both("values", self.inputs.some(("a/", "a", "a%", "a_", "b", "c"), 2))

    @invariant()
    def the_stores_agree(self):
        self.compare("depths", PIPES)
        self.compare("runners")
        self.compare("values", [""])
        self.compare_jobs()
        assert list(self.store.journal("log")) == list(self.model.journal("log"))
        tallies, expected = self.store.tallies(), self.model.tallies()
        assert set(expected) <= set(self.store.pipes()) == set(tallies) <= {*PIPES, REPLIES}
        assert tallies == dict.fromkeys(tallies, Tally()) | expected
        for pipe in PIPES:
            self.compare_waiting(pipe)
            assert dead_letters(self.store, pipe) == dead_letters(self.model, pipe)
        for pipe in PIPES[1:]:
            assert open_groups(self.store, pipe) == open_groups(self.model, pipe)

    def compare_jobs(self):
        found, expected = (s.jobs(self.jobs, with_replies=True) for s in (self.store, self.model))
        assert {id: job_facts(job) for id, job in found.items()} == {
            id: job_facts(job) for id, job in expected.items()
        }
        for id, job in found.items():
            if job.death:
                assert any(id in jobs_waiting_for(e) for e in dead_in(self.model, job.death[0]))
        assert self.store.depths([REPLIES]) == self.model.depths([REPLIES])

    def compare_waiting(self, pipe):
        assert unready(self.store, pipe) == unready(self.model, pipe)
        found, expected = list(self.store.peek(pipe)), list(self.model.peek(pipe))
        assert {e.id: brief(e) for e in found} == {e.id: brief(e) for e in expected}
        assert len(found) == len(expected)
        # One whose delay has passed may be listed late, until a claim moves it.
        prompt = {
            m.envelope.id
            for m in self.model.messages
            if not m.due and self.model.state(m) == "ready"
        }
        assert [e.id for e in found if e.id in prompt] == [e.id for e in expected if e.id in prompt]


def outcome(method, *arguments):
    try:
        return method(*arguments)
    except LeaseLost:
        return (LeaseLost,)
    except Conflict as conflict:
        return Conflict, sorted(conflict.names)


def slices(client, members):
    members = sorted(members, key=lambda delivery: delivery.receipt)
    found = []
    for _, same in groupby(members, lambda delivery: id(client.bundles[delivery.envelope.id])):
        same = list(same)
        whole = client.bundles[same[0].envelope.id]
        for first, last in runs([delivery.receipt - whole.first for delivery in same]):
            found.append(whole.slice(first, last + 1))
    return found


def settled_in(round):
    for settlement in round.settled.values():
        yield from settlement.done
        yield from (each.delivery for each in (*settlement.put_back, *settlement.dead))


def with_ids_as_receipts(round):
    round = deepcopy(round)
    for delivery in settled_in(round):
        delivery.receipt = delivery.envelope.id
    return round


def show(method, arguments):
    if current_build_context().is_final:
        note(f"    {method} {arguments!r}".replace("." * 3 * MIB, "(3 MiB)"))


def brief(envelope):
    """With a large body cut short, so that a difference can be read."""
    return replace(envelope, body=(len(envelope.body), envelope.body[-9:]))


def job_facts(job):
    """The dead letter may be any of the job's, and a reply's time is not kept."""
    replies = [replace(brief(reply), sent_at=0) for reply in depth_first(job.replies)]
    return replace(job, death=job.death and job.death[1:], replies=replies)


def dead_in(store, pipe):
    return [letter.envelope for letter in store.dead_letters(pipe)]


def claimed(reply):
    return {pipe: list(map(described, deliveries(items))) for pipe, items in reply.claimed.items()}


def path_of(part):
    return part.groups[0].path


def described(d):
    assert d.parts is None or d.parts == sorted(d.parts, key=path_of)
    parts = None if d.parts is None else sorted(map(brief, d.each_part()), key=path_of)
    return brief(d.envelope), d.attempts, d.strikes, d.alone, parts


def compare_replies(reply, expected, round, *, is_repeat):
    assert reply.now == expected.now
    assert claimed(reply) == claimed(expected)
    if not is_repeat:
        assert reply.ready_in == pytest.approx(expected.ready_in, abs=0.002)
    for pipe, most in round.watch.items():
        found, wanted = ([min(n, most) for n in astuple(r.depths[pipe])] for r in (reply, expected))
        assert found == wanted, pipe


def unready(store, pipe):
    return sorted((envelope.id, state) for envelope, state in store.unready(pipe))


def dead_letters(store, pipe):
    letters = [replace(d, envelope=brief(d.envelope)) for d in store.dead_letters(pipe)]
    return sorted(letters, key=lambda letter: letter.envelope.id)


def open_groups(store, pipe):
    """Groups that opened at the same time may come in any order."""
    found = store.open_groups(pipe, 1000)
    times = [group.opened_at for group in found.oldest]
    return found.count, times, sorted(map(astuple, found.oldest))
