"""Random arguments for a store's calls, of the shapes that senders and runners make.

Hypothesis chooses the steps, and a seed for each. Its own strategies favour simple values so
strongly that short runs seldom reached the states in which stores differ.
"""

from itertools import count
from random import Random

from duto.model.envelope import BYTES, MIB, Envelope, Membership, Outgoing
from duto.model.jobs import NO_PIPE, SHARED, group_of, is_job
from duto.model.records import Claim, Death, Entry, PutBack, Settlement, Tally, Write

PIPES = ("in", "join", "last")
REPLIES = "replies"
OPTIONS = ("key", "delay", "priority", "dedupe", "ttl", "cost", "debounce")
NAMES = ("a/1", "a/2", "a%", "a_é", "b")
TASTES = (
    ("done", "done", "split", "back", "dead"),
    ("done", "split", "split"),
    ("done", "back", "back", "dead", "dead"),
)


class Inputs:
    def __init__(self, seed):
        self._numbers = count()
        self.reseed(seed)
        # Each run has a taste of its own. Some are all plain messages, for the fast paths.
        self._shares = {option: self.pick(0, 0, 0.2, 0.9) for option in OPTIONS}
        self.fair_share = self.pick(0, 0.9)
        if self.fair_share:
            self._shares["key"] = self.pick(0.7, 0.9)
        self._large_left = self.pick(0, 0, 0, 12)
        if self.chance(0.3):
            self._shares = dict.fromkeys(OPTIONS, 0) | {"key": self.pick(0, 0.5)}
        self._job_share = self.pick(0, 0.3, 0.9)
        self._slot_share = self.pick(0, 0.3, 0.9)
        self._keys = self.pick("ab", "abcde")
        self._limits_per_key = self.pick((None,), (1,), (2,), (None, 1, 3))
        self._rates_per_key = self.pick((None,), (None,), (0.25,), (None, 4.0, 64.0))
        self._verdicts = self.pick(*TASTES)

    def reseed(self, seed):
        self._random = Random(seed)

    def pick(self, *values):
        return self._random.choice(values)

    def chance(self, share):
        return self._random.random() < share

    def some(self, values, most):
        return self._random.sample(values, self._random.randint(0, min(most, len(values))))

    def name(self, kind):
        return f"{kind}{next(self._numbers)}"

    def pipe(self):
        return self.pick("in", "in", *PIPES)

    def _option(self, option, otherwise, *values):
        return self.pick(*values) if self.chance(self._shares[option]) else otherwise

    def _delay(self):
        return self._option("delay", 0.0, 0.5, 2.5, 500.5)

    def _message(self, pipe, *, is_large=False, **fields):
        id = self.name("m")
        is_large = is_large and self._large_left > 0
        self._large_left -= is_large
        options = {
            "key": self._option("key", None, *self._keys),
            "cost": self._option("cost", None, 0.25, 2.0, 50.0),
            "priority": self._option("priority", 3, 0, 7),
            "dedupe": self._option("dedupe", None, *"uvwxyz"),
            "ttl": self._option("ttl", None, 9.5),
            "headers": self.pick(None, None, {"é": "'"}),
        }
        body = b"." * (3 * MIB * is_large) + id.encode()
        envelope = Envelope(id, f"t{id}", body, BYTES, **options | fields)
        may_debounce = envelope.key and not (
            envelope.dedupe or envelope.groups or envelope.original
        )
        if may_debounce and (seconds := self._option("debounce", 0.0, 0.25, 0.5, 2.5)):
            return Outgoing(pipe, envelope, debounce=seconds)
        return Outgoing(pipe, envelope, self._delay())

    def burst(self, pipe):
        is_large = self.chance(0.4)
        burst = [self._message(pipe, is_large=is_large) for _ in range(self.pick(1, 2, 4, 12))]
        for message in burst if self.chance(self._job_share) else ():
            self.open_job(message, group_of(message.envelope.id))
        return burst

    def burst_to_debounce(self, pipe):
        burst = [self._message(pipe, key="a", dedupe=None) for _ in range(self.pick(1, 3))]
        for message in burst:
            message.delay, message.debounce = 0.0, self.pick(0.0, 0.25, 0.5, 0.5)
        return burst

    def open_job(self, message, job):
        message.keep, message.debounce = self.pick(2.5, 500.5), 0.0
        message.envelope.groups = [Membership(self.pick("", REPLIES, REPLIES), job, b"")]

    def job_again(self, job):
        message = self._message("in")
        self.open_job(message, job)
        return message

    def outputs(self, memberships=(), *, is_large=False):
        """As a worker makes them: a part that reaches its join is in no other group."""
        made = []
        for _ in range(self.pick(0, 1, 1, 2, 5)):
            joins = [member.join for member in memberships if member.join not in ("", NO_PIPE)]
            pipe = self.pick(self.pipe(), *joins)
            step = self._random.randbytes(4)
            kept = [member for member in memberships if member.join == pipe][:1] or memberships
            groups = [Membership(m.join, m.group, m.path + step) for m in kept]
            made.append(self._message(pipe, groups=groups or None, is_large=is_large))
        return made

    def shared(self, done):
        """What the jobs of these messages all wait for, such as a batch of them."""
        jobs = {m.group: m for d in done for m in d.envelope.groups or () if is_job(m.group)}
        groups = [Membership(NO_PIPE, self.name(SHARED), b""), *jobs.values()]
        made = [self._message(self.pipe(), groups=groups, priority=7) for _ in range(3)]
        return made[: self.pick(1, 3)] if jobs else []

    def split(self, memberships):
        join = self.pick(*PIPES[1:])
        outer = [member for member in memberships if member.join != join]
        caller = self._message(join, original="root", groups=outer or None, dedupe=None, cost=None)
        caller.delay = 0.0
        inner = [*filter(_is_of_job, memberships), Membership(join, caller.envelope.id, b"")]
        return [caller, *self.outputs(inner, is_large=True)]

    def settle(self, round, pipe, delivery):
        settlement = round.settled.setdefault(pipe, Settlement())
        verdict = self.pick(*self._verdicts)
        if verdict == "back" and self.chance(0.5):
            settlement.put_back.append(PutBack(delivery))
        elif verdict == "back":
            delivery.attempts, delivery.strikes = self.pick(0, 2), self.pick(0, 0, 1, 3, 3)
            delivery.alone = self.chance(0.2)
            settlement.put_back.append(PutBack(delivery, self.pick(0.0, 0.5, 0.5, 2.5, 500.5)))
        elif verdict == "dead":
            delivery.attempts = self.pick(1, 3)
            settlement.dead.append(Death(delivery, "it's broken", "Traceback\n  é"))
        else:
            settlement.done.append(delivery)
            if round.lease.is_runner:
                make = self.split if verdict == "split" else self.outputs
                round.outputs += make(delivery.envelope.groups or [])

    def claims(self):
        return [self._claim(pipe) for pipe in PIPES if self.chance(0.7)]

    def _claim(self, pipe):
        claim = Claim(pipe, self.pick(1, 2, 5, 100), self.pick(None, None, None, 4.0, 64.0))
        if self.chance(self._slot_share):
            claim.calls, claim.call_size = self.pick(1, 3, 6), self.pick(1, 1, 3)
        claim.limit_per_key = self.pick(*self._limits_per_key)
        claim.rate_per_key = self.pick(*self._rates_per_key)
        return claim

    def writes(self):
        return [
            Write(
                self.pick(*NAMES),
                data=self.pick(None, b"", b"\x00\xff", b"text"),
                add=self.pick(0, 1, -5, 2**40),
                delete=self.chance(0.2),
                keep=self.pick(None, 2.5),
                expect=self.pick(None, None, None, 0, 1),
            )
            for _ in range(self.pick(1, 2, 3))
        ]

    def bookkeeping(self, *, is_runner):
        steps = {"writes": self.writes(), "watch": {self.pipe(): self.pick(1, 3, 1000)}}
        if is_runner:
            steps["note"] = self.pick(b"\x00note", b"another")
            steps["tallies"] = {self.pipe(): Tally(3, 2, 1)}
            steps["entries"] = [Entry("log", self._random.randbytes(self.pick(1, 5)), 3.5, 12)]
        return {step: given for step, given in steps.items() if self.chance(0.3)}


def _is_of_job(member):
    return is_job(member.group) or member.join == NO_PIPE
