"""Plays the same random calls on the model and on a real store, and compares the answers."""

from copy import deepcopy
from itertools import count

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import astuple, replace

from duto.brokers.interface import DEDUPE_SECONDS, RECEIPT_SECONDS, RESEND_SECONDS
from duto.errors import Conflict, LeaseLost
from duto.model.envelope import BYTES, MIB, Envelope, Membership, Outgoing
from duto.model.records import (
    Claim,
    Death,
    Entry,
    ForwardedHop,
    Lease,
    PutBack,
    Round,
    Settlement,
    Tally,
    Write,
)
from tests.brokers.model.store import ModelStore

PIPES = ("in", "join", "last")
MOST_STEPS = 50
START = 1_800_000_000.0
# The clock moves by whole seconds and every span ends on a half, so nothing hangs on a tie. A
# store may skip renewing a lease with most of its time left: the short waits never add up to that.
LEASE_SECONDS = 10_000.5
WAITS = (1, 3, RESEND_SECONDS + 10, 2 * int(LEASE_SECONDS), DEDUPE_SECONDS + 7, RECEIPT_SECONDS + 7)


def rarely(*values, otherwise=None, odds=3):
    return st.sampled_from([otherwise] * odds * len(values) + list(values))


pipes = st.sampled_from(("in", *PIPES))
delays = rarely(0.5, 2.5, 500.5, otherwise=0.0, odds=2)
options = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"key": st.sampled_from("ab"), "ttl": rarely(9.5, odds=1)}),
    st.fixed_dictionaries(
        {
            "delay": delays,
            "key": rarely("a", "b", odds=1),
            "priority": rarely(0, 7, otherwise=3, odds=1),
            "dedupe": rarely("x", "y", odds=1),
            "headers": rarely({"é": "'"}),
            "size": rarely(3 * MIB, otherwise=0, odds=7),
        }
    ),
)
# Alike messages in a row are what stores have fast paths for.
bursts = st.lists(st.tuples(options, st.sampled_from((1, 1, 2, 3, 10))), min_size=1, max_size=3)
outputs = st.lists(st.tuples(pipes, options), max_size=3)
verdicts = st.one_of(
    st.tuples(st.just("done"), outputs),
    st.tuples(st.just("split"), st.sampled_from(PIPES[1:]), outputs, st.booleans()),
    st.tuples(st.just("back"), delays, st.integers(0, 2), st.integers(0, 3), st.booleans()),
    st.tuples(st.just("dead"), st.integers(1, 3)),
    st.tuples(st.just("keep")),
)
claims = st.lists(
    st.builds(Claim, pipes, st.sampled_from((100, 1, 2, 5)), rarely(4.0, odds=5)),
    max_size=3,
    unique_by=lambda claim: claim.pipe,
)
NAMES = ("a/1", "a/2", "a%", "a_é", "b")
writes = st.lists(
    st.builds(
        Write,
        st.sampled_from(NAMES),
        data=st.sampled_from((None, b"", b"\x00\xff", b"text")),
        add=st.sampled_from((0, 1, -5, 2**40)),
        delete=rarely(True, otherwise=False),
        keep=rarely(2.5, odds=1),
        expect=rarely(0, 1, 2, odds=1),
    ),
    max_size=3,
)
entries = st.builds(
    Entry, st.just("log"), st.binary(min_size=1, max_size=9), st.just(3.5), st.just(12)
)
bookkeeping = st.fixed_dictionaries(
    {},
    optional={
        "note": st.sampled_from((b"\x00note", b"another")),
        "tallies": st.dictionaries(pipes, st.just(Tally(3, 2, 1)), max_size=2),
        "entries": st.lists(entries, max_size=3),
        "writes": writes,
        "watch": st.dictionaries(pipes, st.sampled_from((1, 3, 1000)), max_size=2),
    },
)
picks = st.none() | st.lists(st.integers(0, 20), max_size=3)


class Client:
    """A runner or a receiver, with a connection of its own."""

    def __init__(self, store, lease):
        self.store = store
        self.lease = lease
        self.number = 0
        self.held = []
        """Each delivery's pipe, and the store's copy of it."""
        self.unanswered = None

    def round(self, **steps):
        return Round(lease=self.lease, number=self.number + 1, **steps)


class Machine(RuleBasedStateMachine):
    def __init__(self, subject):
        super().__init__()
        self.subject = subject
        self.now = START
        self.numbers = count()
        self.model = ModelStore(clock=lambda: self.now)
        subject.reset()
        subject.set_time(self.now)
        self.store = subject.open()
        self.clients = [Client(subject.open(), self.lease(n < 2)) for n in range(3)]
        self.last_send = None

    def teardown(self):
        for store in (self.store, *(client.store for client in self.clients)):
            store.close()

    def lease(self, is_runner):
        return Lease(f"lease{next(self.numbers)}", LEASE_SECONDS, is_runner)

    def message(self, pipe, delay=0.0, size=0, **fields):
        id = f"m{next(self.numbers)}"
        return Outgoing(
            pipe, Envelope(id, f"t{id}", bytes(size) + id.encode(), BYTES, **fields), delay
        )

    def both(self, method, *arguments):
        expected = outcome(getattr(self.model, method), *deepcopy(arguments))
        assert outcome(getattr(self.store, method), *deepcopy(arguments)) == expected, method

    @initialize(ordered=st.sets(pipes), burst=bursts)
    def begin(self, ordered, burst):
        for pipe in sorted(ordered):
            self.both("set_ordered", pipe, True)
        self.send("in", burst, None)
        self.hop(0, [("keep",)], [Claim("in", 2)], {}, False, False)

    @rule(pipe=pipes, burst=bursts, capacity=rarely(1, 4, 12, odds=1))
    def send(self, pipe, burst, capacity):
        messages = [
            self.message(pipe, **given)
            for given, times in burst
            for _ in range(min(times, 3) if given.get("size") else times)
        ]
        self.last_send = messages, capacity
        self.both("send", *self.last_send)

    @precondition(lambda self: self.last_send)
    @rule()
    def repeat_the_send(self):
        self.store.close()
        self.both("send", *self.last_send)
        self.last_send = None

    @rule(
        hops=st.lists(st.tuples(st.sampled_from("pq"), st.sampled_from("12"), outputs), max_size=3)
    )
    def forward(self, hops):
        made = [
            ForwardedHop(source, id, [self.message(pipe, **given) for pipe, given in sent])
            for source, id, sent in hops
        ]
        self.both("forward", made)

    @rule(seconds=st.sampled_from(WAITS))
    def wait(self, seconds):
        self.now += seconds
        self.subject.set_time(self.now)
        self.last_send = None

    # Hypothesis picks evenly among rules, and rounds are most of what a store does.
    @rule(who=st.integers(0, 2), claims=claims)
    def claim(self, who, claims):
        self.hop(who, [("keep",)], claims, {}, False, False)

    @rule(who=st.integers(0, 2), plan=st.lists(verdicts, min_size=1, max_size=3))
    def work(self, who, plan):
        self.hop(who, plan, [Claim(pipe, 5) for pipe in PIPES], {}, False, False)

    @rule(who=st.integers(0, 1), plan=st.lists(verdicts, min_size=1, max_size=3))
    def split_and_work(self, who, plan):
        self.work(who, [("split", "join", [("in", {}), ("join", {})], False), ("keep",)])
        self.work(who, plan)

    @rule(who=st.integers(0, 2), rescuer=st.integers(0, 2), claims=claims)
    def stall_and_recover(self, who, rescuer, claims):
        self.claim(who, [Claim("in", 100)])
        self.wait(2 * int(LEASE_SECONDS))
        self.hop(rescuer, [("keep",)], claims, {}, True, False)

    @rule(
        who=st.integers(0, 2),
        plan=st.lists(verdicts, min_size=1, max_size=3),
        claims=claims,
        extras=bookkeeping,
        recover=st.booleans(),
        lose_answer=rarely(True, otherwise=False),
    )
    def hop(self, who, plan, claims, extras, recover, lose_answer):
        client = self.clients[who]
        if client.unanswered:
            self.exchange(client, client.unanswered)
            return
        if not client.lease.is_runner:
            extras = {name: given for name, given in extras.items() if name in ("watch", "writes")}
        round = client.round(claims=claims, recover=recover, **extras)
        for n, (pipe, delivery) in enumerate(client.held[:12]):
            self.settle(round, pipe, deepcopy(delivery), *plan[n % len(plan)])
        self.exchange(client, round, lose_answer=lose_answer and bool(round.settled))

    @rule(who=st.integers(0, 2), plan=st.lists(verdicts, min_size=1, max_size=2))
    def close_lease(self, who, plan):
        client = self.clients[who]
        if client.number and not client.unanswered:
            round = client.round(last=True, watch={"in": 1000})
            for (pipe, delivery), verdict in zip(client.held, plan, strict=False):
                self.settle(round, pipe, deepcopy(delivery), *verdict)
            self.exchange(client, round)

    def settle(self, round, pipe, delivery, verdict, *details):
        if verdict == "keep":
            return
        settlement = round.settled.setdefault(pipe, Settlement())
        if verdict == "back":
            delay, delivery.attempts, delivery.strikes, delivery.alone = details
            settlement.put_back.append(PutBack(delivery, delay))
        elif verdict == "dead":
            [delivery.attempts] = details
            settlement.dead.append(Death(delivery, "it's broken", "Traceback\n  é"))
        else:
            settlement.done.append(delivery)
            if round.lease.is_runner:
                make = self.split if verdict == "split" else self.outputs
                round.outputs += make(delivery.envelope.groups or [], *details)

    def outputs(self, memberships, wanted):
        """As a worker makes them: a part that reaches its join is in no other group."""
        made = []
        for pipe, given in wanted:
            path = (999_999 - next(self.numbers)).to_bytes(3)
            kept = [m for m in memberships if m.join == pipe][:1] or memberships
            groups = [Membership(m.join, m.group, m.path + path) for m in kept]
            made.append(self.message(pipe, groups=groups or None, **given))
        return made

    def split(self, memberships, join, wanted, twice):
        outer = [m for m in memberships if m.join != join]
        caller = self.message(join, original="root", groups=outer or None, key="a")
        parts = self.outputs([Membership(join, caller.envelope.id, b"")], wanted)
        already_open = [g.caller for g in self.model.groups.values()][:twice]
        repeats = [Outgoing(m.pipe, replace(m.envelope, body=b"again")) for m in already_open]
        return [caller, *parts, *repeats]

    def exchange(self, client, round, *, lose_answer=False):
        expected = outcome(self.model.exchange, with_ids_as_receipts(round))
        reply = outcome(client.store.exchange, deepcopy(round))
        if isinstance(expected, tuple) or isinstance(reply, tuple):
            assert reply == expected
        else:
            compare_replies(reply, expected, round, is_repeat=round is client.unanswered)
        client.unanswered = None
        if expected == (LeaseLost,) or (round.last and not isinstance(expected, tuple)):
            client.lease, client.number, client.held = self.lease(round.lease.is_runner), 0, []
        elif isinstance(expected, tuple):
            return
        elif lose_answer:
            client.store.close()
            client.unanswered = round
        else:
            gone = {delivery.envelope.id for delivery in settled_in(round)}
            client.number = round.number
            client.held = [(pipe, d) for pipe, d in client.held if d.envelope.id not in gone]
            client.held += [(pipe, d) for pipe in PIPES for d in reply.claimed.get(pipe, ())]

    @rule(pipe=pipes, ordered=st.booleans())
    def set_ordered(self, pipe, ordered):
        self.both("set_ordered", pipe, ordered)

    @rule(method=st.sampled_from(("retry_dead", "delete_dead", "purge")), pipe=pipes, picks=picks)
    def sweep(self, method, pipe, picks):
        ids = [m.envelope.id for m in self.model.messages if m.pipe == pipe] + ["unknown"]
        self.both(method, pipe, picks and [ids[n % len(ids)] for n in picks])

    @rule(writes=writes, prefixes=st.lists(st.sampled_from(("a/", "a", "a%", "a_", "b", "c"))))
    def write(self, writes, prefixes):
        self.both("write", writes)
        self.both("values", prefixes)

    @invariant()
    def the_stores_agree(self):
        self.both("depths", PIPES)
        self.both("runners")
        self.both("values", [""])
        assert list(self.store.journal("log")) == list(self.model.journal("log"))
        tallies, expected = self.store.tallies(), self.model.tallies()
        assert set(expected) <= set(self.store.pipes()) == set(tallies) <= set(PIPES)
        assert tallies == dict.fromkeys(tallies, Tally()) | expected
        for pipe in PIPES:
            self.compare_waiting(pipe)
            assert dead_letters(self.store, pipe) == dead_letters(self.model, pipe)
        for pipe in PIPES[1:]:
            assert open_groups(self.store, pipe) == open_groups(self.model, pipe)

    def compare_waiting(self, pipe):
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


def settled_in(round):
    for settlement in round.settled.values():
        yield from settlement.done
        yield from (each.delivery for each in (*settlement.put_back, *settlement.dead))


def with_ids_as_receipts(round):
    round = deepcopy(round)
    for delivery in settled_in(round):
        delivery.receipt = delivery.envelope.id
    return round


def brief(envelope):
    """With a large body cut short, so that a difference can be read."""
    return replace(envelope, body=(len(envelope.body), envelope.body[-9:]))


def claimed(reply):
    return {
        pipe: [
            (
                brief(d.envelope),
                d.attempts,
                d.strikes,
                d.alone,
                d.parts and list(map(brief, d.parts)),
            )
            for d in deliveries
        ]
        for pipe, deliveries in reply.claimed.items()
    }


def compare_replies(reply, expected, round, *, is_repeat):
    assert reply.now == expected.now
    assert claimed(reply) == claimed(expected)
    if not is_repeat:
        assert reply.ready_in == pytest.approx(expected.ready_in, abs=0.002)
    for pipe, most in round.watch.items():
        found, wanted = ([min(n, most) for n in astuple(r.depths[pipe])] for r in (reply, expected))
        assert found == wanted, pipe


def dead_letters(store, pipe):
    letters = [replace(d, envelope=brief(d.envelope)) for d in store.dead_letters(pipe)]
    return sorted(letters, key=lambda letter: letter.envelope.id)


def open_groups(store, pipe):
    """Groups that opened at the same time may come in any order."""
    found = store.open_groups(pipe, 1000)
    times = [group.opened_at for group in found.oldest]
    return found.count, times, sorted(map(astuple, found.oldest))
