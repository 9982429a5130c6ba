"""What a store does, written to be read. A new rule is written here first."""

import math
from collections import Counter, defaultdict
from copy import copy, deepcopy
from dataclasses import dataclass, field
from itertools import count

from duto.brokers.interface import (
    DEDUPE_SECONDS,
    FORMAT,
    LONGEST_DEBOUNCE,
    RATE_BURST_SECONDS,
    RECEIPT_SECONDS,
    RESEND_SECONDS,
    Store,
)
from duto.errors import Conflict, LeaseLost
from duto.model.envelope import Envelope
from duto.model.jobs import JobRecord, is_among, is_job, job_of, jobs_waiting_for
from duto.model.records import (
    CLAIM_BYTES,
    DeadLetter,
    Delivery,
    Depth,
    Group,
    OpenGroups,
    Reply,
    Tally,
    Value,
    most_suspects,
)


@dataclass(eq=False)
class Message:
    pipe: str
    envelope: Envelope
    due: float = 0.0
    """Cleared by the first claim after it."""
    number: int = 0
    """Its place in the order of arrival."""
    leads_key: bool = False
    was_claimed: bool = False
    debounced_since: float | None = None
    attempts: int = 0
    strikes: int = 0
    alone: bool = False
    lease: str | None = None
    death: tuple | None = None
    parts: list | None = None


@dataclass
class Allowance:
    """Of a rate."""

    spent_until: float = 0.0

    def spend(self, message, rate, now):
        if rate is not None:
            start = max(self.spent_until, now - RATE_BURST_SECONDS)
            self.spent_until = start + (message.envelope.cost or 1) / rate


@dataclass
class Lane(Allowance):
    """A key of a fair pipe, as of its last turn."""

    turn: int = 0
    limit: int | None = None


@dataclass
class OpenGroup:
    caller: Message
    opened_at: float


@dataclass
class Job:
    keep: float
    has_ended: bool = False
    fault: str = ""
    progress: str = ""
    replies: list = field(default_factory=list)


@dataclass
class OpenLease:
    is_runner: bool
    expires_at: float = 0.0
    round: int = 0
    claimed: dict = field(default_factory=dict)
    note: bytes | None = None


class Expiring:
    """A mapping whose entries go when their time is up."""

    def __init__(self, clock):
        self._clock = clock
        self._entries = {}

    def get(self, key, default=None):
        value, expires_at = self._entries.get(key, (default, math.inf))
        return value if expires_at > self._clock() else default

    def set(self, key, value, seconds):
        self._entries[key] = value, math.inf if seconds is None else self._clock() + seconds

    def delete(self, key):
        self._entries.pop(key, None)

    def items(self):
        return [(key, self.get(key)) for key in self._entries if self.get(key) is not None]


class ModelStore(Store):
    title = "The model"

    def __init__(self, url="", *, create=True, clock):
        self._clock = clock
        self.messages = []
        """A message's receipt is its id."""
        self._numbers = count(1)
        self.groups = {}
        """In order of opening."""
        self.known_jobs = Expiring(clock)
        self._leases = {}
        self._ordered = set()
        self._lanes = {}
        """For each fair pipe, by key."""
        self._allowances = defaultdict(Allowance)
        self._tallies = defaultdict(Tally)
        self._journals = defaultdict(list)
        self._first_ids = Expiring(clock)
        self._answers = Expiring(clock)
        self._receipts = Expiring(clock)
        self._values = Expiring(clock)

    # States. Each follows from the facts, so no step can forget to change one.

    def state(self, message):
        if message.death:
            return "dead"
        if message.lease:
            return "in_flight"
        if self._line_of(message)[0] is not message:
            return "held"
        return "delayed" if message.due > self._clock() else "ready"

    def _line_of(self, message):
        """The messages that take turns with this one, and itself, oldest first."""
        key = message.envelope.key
        if key is None or message.pipe not in self._ordered:
            return [message]
        line = [m for m in self.messages if m.pipe == message.pipe and m.envelope.key == key]
        return sorted(line, key=lambda m: (not m.leads_key, m.number))

    def _find(self, pipe, *states, ids=None, shared=False):
        return [
            m
            for m in self.messages
            if m.pipe == pipe
            and self.state(m) in states
            and is_among(m.envelope, ids, shared=shared)
        ]

    def _ready(self, pipe):
        return sorted(self._find(pipe, "ready"), key=lambda m: (-m.envelope.priority, m.number))

    def set_ordered(self, pipe, ordered):
        (self._ordered.add if ordered else self._ordered.discard)(pipe)
        for message in self.messages:
            message.leads_key &= message.pipe in self._ordered

    def set_fair(self, pipe, fair):
        if fair:
            self._lanes.setdefault(pipe, defaultdict(Lane))
        else:
            self._lanes.pop(pipe, None)

    # Adding messages.

    def send(self, messages, capacity=None):
        call = tuple(message.envelope.id for message in messages)
        if ids := self._answers.get(call):
            return ids
        ids = []
        for message in messages:
            is_full = capacity is not None and self._depth(message.pipe).load >= capacity
            if is_full and self._first_id(message) is None and not self._replaced_by(message):
                break
            ids.append(self._add(message))
        self._complete_groups()
        self._answers.set(call, ids, RESEND_SECONDS)
        return ids

    def forward(self, hops):
        for hop in hops:
            if not self._receipts.get((hop.source, hop.input_id)):
                self._receipts.set((hop.source, hop.input_id), True, RECEIPT_SECONDS)
                for output in hop.outputs:
                    self._add(output)
        self._complete_groups()

    def _first_id(self, outgoing):
        return self._first_ids.get((outgoing.pipe, outgoing.envelope.dedupe))

    def _add(self, outgoing):
        if first := self._first_id(outgoing):
            return first
        pipe, envelope, now = outgoing.pipe, copy(outgoing.envelope), self._clock()
        if envelope.dedupe is not None:
            self._first_ids.set((pipe, envelope.dedupe), envelope.id, DEDUPE_SECONDS)
        envelope.sent_at = now
        joined = next((m.group for m in envelope.groups or () if m.join == pipe), None)
        if outgoing.keep is not None:
            if self.known_jobs.get(job_of(envelope)):
                return envelope.id
            self.known_jobs.set(job_of(envelope), Job(outgoing.keep), None)
        if envelope.original is not None:
            self.groups.setdefault(envelope.id, OpenGroup(Message(pipe, envelope, parts=[]), now))
        elif joined and is_job(joined):
            if job := self._running_jobs().get(joined):
                job.replies.append(envelope)
        elif joined in self.groups:
            self.groups[joined].caller.parts.append(envelope)
        elif outgoing.debounce:
            self._debounce(Message(pipe, envelope), outgoing.debounce, self._replaced_by(outgoing))
        else:
            self._enqueue(Message(pipe, envelope, self._due_after(outgoing.delay)))
        return envelope.id

    def _replaced_by(self, outgoing):
        for m in self.messages if outgoing.debounce else ():
            is_same_key = (m.pipe, m.envelope.key) == (outgoing.pipe, outgoing.envelope.key)
            if is_same_key and m.debounced_since and not m.was_claimed:
                return m
        return None

    def _debounce(self, message, seconds, old):
        since = message.debounced_since = old.debounced_since if old else self._clock()
        message.due = min(self._clock() + seconds, since + LONGEST_DEBOUNCE * seconds)
        if old:
            message.number = old.number if self._line_of(old)[-1] is old else 0
            self.messages.remove(old)
        self._enqueue(message)

    def _enqueue(self, message):
        self._tallies.setdefault(message.pipe, Tally())
        message.number = message.number or next(self._numbers)
        self.messages.append(message)

    def _due_after(self, delay):
        return self._clock() + delay if delay else 0.0

    # Groups.

    def _pending(self, group):
        everyone = self.messages + [other.caller for other in self.groups.values()]
        return sum(member.group == group for m in everyone for member in m.envelope.groups or ())

    def _complete_groups(self):
        for group in [group for group in self.groups if not self._pending(group)]:
            caller = self.groups.pop(group).caller
            caller.envelope.sent_at = self._clock()
            caller.parts.sort(key=lambda part: part.groups[0].path)
            self._enqueue(caller)
        for id in [id for id in self._running_jobs() if not self._pending(id)]:
            self._end_job(id)

    def _discard_groups_of(self, message):
        for member in message.envelope.groups or ():
            self._discard_group(member.group)

    def _discard_group(self, group):
        if discarded := self.groups.pop(group, None):
            self._discard_groups_of(discarded.caller)
        elif job := self._running_jobs().get(group):
            job.fault = "lost"

    def open_groups(self, pipe, limit):
        found = [
            Group(id, g.caller.envelope.trace, g.opened_at, len(g.caller.parts), self._pending(id))
            for id, g in self.groups.items()
            if g.caller.pipe == pipe
        ]
        return OpenGroups(len(found), found[:limit])

    # Jobs.

    def _running_jobs(self):
        return {id: job for id, job in self.known_jobs.items() if not job.has_ended}

    def _end_job(self, id):
        job = self.known_jobs.get(id)
        job.has_ended = True
        self.known_jobs.set(id, job, job.keep)

    def jobs(self, ids, *, with_replies=False):
        found = {}
        for id in filter(self.known_jobs.get, ids):
            job = self.known_jobs.get(id)
            record = found[id] = JobRecord(0, job.has_ended, job.fault, job.progress)
            if not job.has_ended:
                dead = [m for m in self.messages if m.death and id in jobs_waiting_for(m.envelope)]
                record.pending = self._pending(id)
                record.death = (dead[0].pipe, *dead[0].death[:2]) if dead else None
            elif with_replies and not job.fault:
                record.replies = job.replies
        return found

    def cancel_jobs(self, ids):
        running = self._running_jobs().keys() & set(ids)
        for id in running:
            self.known_jobs.get(id).fault = "cancelled"
            self._end_job(id)
        return len(running)

    def forget_jobs(self, ids):
        for id in ids:
            self.known_jobs.delete(id)
        return 0

    # Rounds.

    def exchange(self, round):
        id = round.lease.id
        if id not in self._leases and round.number > 1:
            raise LeaseLost("The lease ran out, and its messages were handed on.")
        lease = self._leases.get(id, OpenLease(round.lease.is_runner))
        reply = Reply(now=self._clock())
        if round.number > lease.round:
            if ended := round.jobs.keys() - self._running_jobs():
                raise Conflict(sorted(ended))
            self._check_versions(round.writes)
            self._leases[id] = lease
            self._apply(round, lease, reply)
        lease.expires_at = reply.now + round.lease.seconds
        reply.claimed = deepcopy(lease.claimed)
        if round.last:
            self._close_lease(id, strike=False)
        reply.depths = self.depths(round.watch)
        return reply

    def _apply(self, round, lease, reply):
        for id, progress in round.jobs.items():
            if progress:
                self.known_jobs.get(id).progress = progress
        if round.recover:
            self._recover(lease)
        for output in round.outputs:
            self._add(output)
        for settlement in round.settled.values():
            self._settle(settlement, lease)
        self._complete_groups()
        for claim in round.claims:
            self._claim(claim, round.lease, reply)
        lease.round, lease.claimed = round.number, reply.claimed
        if round.note is not None:
            lease.note = round.note
        for pipe, tally in round.tallies.items():
            total = self._tallies[pipe]
            total.processed += tally.processed
            total.dropped += tally.dropped
            total.failed += tally.failed
        for entry in round.entries:
            self._append(entry)
        self.write(round.writes)

    def _recover(self, own):
        for id, other in list(self._leases.items()):
            may_recover = other is not own and (own.is_runner or not other.is_runner)
            if may_recover and other.expires_at < self._clock():
                self._close_lease(id, strike=other.is_runner)

    def _close_lease(self, id, *, strike):
        del self._leases[id]
        for message in self.messages:
            if message.lease == id:
                message.lease = None
                message.strikes += strike

    def _settle(self, settlement, lease):
        claimed = {m.envelope.id: m for m in self.messages if m.lease}
        for delivery in settlement.done:
            self.messages.remove(claimed[delivery.receipt])
            if not lease.is_runner:
                self._discard_groups_of(claimed[delivery.receipt])
        for back in settlement.put_back:
            message, marks = claimed[back.delivery.receipt], back.delivery
            message.lease, message.due = None, self._due_after(back.delay)
            message.attempts, message.strikes = marks.attempts, marks.strikes
            message.alone = marks.alone
        for death in settlement.dead:
            message = claimed[death.delivery.receipt]
            message.lease, message.attempts = None, death.delivery.attempts
            message.death = death.error, death.traceback, self._clock()

    def _claim(self, claim, lease, reply):
        pipe, now, allowance = claim.pipe, reply.now, self._allowances[claim.pipe]
        self._tallies.setdefault(pipe, Tally())
        self._wake(pipe)
        wanted, taken = min(claim.limit, self._room_in_slots(claim, lease)), []
        while len(taken) < wanted:
            if claim.rate is not None and allowance.spent_until > now:
                reply.ready_in[pipe] = allowance.spent_until - now
                break
            m = self._next_in_turn(claim) if pipe in self._lanes else [*self._ready(pipe), None][0]
            if m is None or not _may_join(taken, m, is_runner=lease.is_runner):
                if times := self._times_to_look_again(pipe):
                    reply.ready_in[pipe] = min(times) - now
                break
            taken.append(m)
            m.lease, m.was_claimed = lease.id, True
            allowance.spend(m, claim.rate, now)
            if pipe in self._lanes:
                self._use_turn(m, claim)
            delivery = Delivery(m.envelope.id, m.envelope, m.attempts, m.strikes, m.alone, m.parts)
            reply.claimed.setdefault(pipe, []).append(delivery)

    def _wake(self, pipe):
        """A retry arrives anew, though it keeps its key."""
        for m in sorted(self._find(pipe, "ready"), key=lambda m: (m.due, m.number)):
            if m.due and m.was_claimed:
                m.number, m.leads_key = next(self._numbers), pipe in self._ordered
            m.due = 0.0

    def _times_to_look_again(self, pipe):
        times = [m.due for m in self._find(pipe, "delayed")]
        for m in self._ready(pipe) if pipe in self._lanes else ():
            if self._is_within(m, self._lane(m).limit):
                times.append(self._lane(m).spent_until)
        return [time for time in times if time > self._clock()]

    def _lane(self, message):
        return self._lanes[message.pipe][message.envelope.key]

    def lanes_needed(self, pipe):
        """How many keys a store may keep state for, after a claim."""
        if pipe not in self._lanes:
            return 0
        rested = self._clock() - RATE_BURST_SECONDS
        in_debt = {key for key, lane in self._lanes[pipe].items() if lane.spent_until > rested}
        return len(in_debt | {m.envelope.key for m in self.messages if m.pipe == pipe})

    def _is_within(self, message, limit):
        key = message.envelope.key
        running = (m for m in self.messages if m.lease and m.pipe == message.pipe)
        return key is None or limit is None or sum(m.envelope.key == key for m in running) < limit

    def _next_in_turn(self, claim):
        free = [
            m
            for m in self._ready(claim.pipe)
            if self._lane(m).spent_until <= self._clock()
            and self._is_within(m, self._lane(m).limit)
            and self._is_within(m, claim.limit_per_key)
        ]
        free.sort(key=lambda m: (-m.envelope.priority, max(m.number, self._lane(m).turn)))
        return free[0] if free else None

    def _use_turn(self, message, claim):
        lane = self._lane(message)
        lane.turn, lane.limit = next(self._numbers), claim.limit_per_key
        if message.envelope.key is not None:
            lane.spend(message, claim.rate_per_key, self._clock())

    def _room_in_slots(self, claim, lease):
        if claim.calls is None:
            return math.inf
        held = Counter(m.lease for m in self._find(claim.pipe, "in_flight"))
        own = held.pop(lease.id, 0)
        others = sum(math.ceil(count / claim.call_size) for count in held.values())
        return max(0, (claim.calls - others) * claim.call_size - own)

    def runners(self):
        return {
            id: lease.note
            for id, lease in self._leases.items()
            if lease.note is not None and lease.expires_at >= self._clock()
        }

    # Reading and removing.

    def _depth(self, pipe):
        return Depth(**{state: len(self._find(pipe, state)) for state in Depth.__struct_fields__})

    def depths(self, pipes):
        return {pipe: self._depth(pipe) for pipe in pipes}

    def peek(self, pipe):
        return iter([m.envelope for m in self._ready(pipe) + self._find(pipe, "held")])

    def unready(self, pipe):
        found = self._find(pipe, "in_flight", "delayed")
        return iter([(m.envelope, self.state(m)) for m in found])

    def dead_letters(self, pipe):
        dead = self._find(pipe, "dead")
        return iter([DeadLetter(m.envelope, m.attempts, *m.death) for m in dead])

    def purge(self, pipe, ids):
        removed = self._remove(self._find(pipe, "ready", "delayed", "held", ids=ids))
        if ids is None:
            for group in self.open_groups(pipe, None).oldest:
                self._discard_group(group.id)
            self._complete_groups()
        return removed

    def delete_dead(self, pipe, ids):
        return self._remove(self._find(pipe, "dead", ids=ids))

    def _remove(self, messages):
        for message in messages:
            self.messages.remove(message)
            self._discard_groups_of(message)
            if self._first_id(message) == message.envelope.id:
                self._first_ids.delete((message.pipe, message.envelope.dedupe))
        self._complete_groups()
        return len(messages)

    def retry_dead(self, pipe, ids):
        dead = self._find(pipe, "dead", ids=ids, shared=True)
        for message in dead:
            for behind in self._line_of(message):
                if behind is message or self.state(behind) == "held":
                    behind.envelope.ttl = None
            message.death, message.attempts, message.strikes, message.alone = None, 0, 0, False
        return len(dead)

    def retry_dead_as(self, pipe, corrected):
        for message in self._find(pipe, "dead", ids=[corrected.id]):
            message.envelope = copy(corrected)
        return self.retry_dead(pipe, [corrected.id]) > 0

    # What is kept beside the messages.

    def values(self, prefixes):
        return {name: v for name, v in self._values.items() if name.startswith(tuple(prefixes))}

    def write(self, writes):
        self._check_versions(writes)
        for write in writes:
            old = self._values.get(write.name, Value())
            data = old.data if write.data is None else write.data
            new = Value(data, old.count + write.add, old.version + 1)
            self._values.set(write.name, new, write.keep)
            if write.delete:
                self._values.delete(write.name)

    def _check_versions(self, writes):
        stale = {
            write.name
            for write in writes
            if write.expect not in (None, self._values.get(write.name, Value()).version)
        }
        if stale:
            raise Conflict(sorted(stale))

    def tallies(self):
        return dict(self._tallies)

    def _append(self, entry):
        journal = self._journals[entry.journal]
        journal.append((self._clock(), entry.data))
        while (
            journal[0][0] < self._clock() - entry.keep_seconds
            or sum(len(data) for _, data in journal[1:]) >= entry.keep_bytes
        ):
            del journal[0]

    def journal(self, name):
        return iter([data for _, data in reversed(self._journals[name])])

    def format(self):
        return FORMAT

    def upgrade(self, progress):
        return True

    def close(self):
        """There is no connection."""


def _may_join(taken, message, *, is_runner):
    """Whether one claim may have this message as well."""
    envelopes = [envelope for m in taken for envelope in [m.envelope, *(m.parts or ())]]
    if sum(len(envelope.body) for envelope in envelopes) > CLAIM_BYTES:
        return False
    if not (is_runner and taken):
        return True
    strikes = taken[0].strikes
    return message.strikes == strikes and not (strikes and len(taken) == most_suspects(strikes))
