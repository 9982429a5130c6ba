"""Running a case: each chunk of calls is an event, and the real meter and allocator look on.

Cores are shared equally among the calls that want one. A worker's chunks are longer than a real
runner's, to save events. Messages are counted, and have no identity.
"""

import math
import random
from collections import deque
from heapq import heappop, heappush
from itertools import count

from duto.constraint.allocator import Allocator
from duto.constraint.samples import BACKLOG_LIMIT, Activity, Commits, Sample
from duto.control.explanation import explain
from duto.control.runs import Run
from duto.model.records import Depth
from duto.model.topology import Topology
from duto.runner.meter import Meter, Slots
from duto.system.resources import Usage

CHUNK_SECONDS = 0.3
REFUSAL_SECONDS = 0.003
RETRY_SECONDS = 2.0
BATCH_WAIT = 0.1
BODY_BYTES = 100_000
"""Of a message that crosses a slow link."""

LENGTHS = {
    # Each has a mean of 1.
    "steady": lambda chance: chance.uniform(0.95, 1.05),
    "varied": lambda chance: chance.lognormvariate(-0.125, 0.5),
    "exponential": lambda chance: chance.expovariate(1),
    "heavy": lambda chance: chance.lognormvariate(-0.72, 1.2),
    "spiky": lambda chance: chance.uniform(0.9, 1.1) * (20 if chance.random() < 0.02 else 1) / 1.38,
}


def chunk_size(stage):
    return stage.batch or max(1, int(CHUNK_SECONDS / (stage.wait + stage.cpu)))


class Host:
    """`progress` is the CPU time that a call would have had, had it always wanted a core."""

    def __init__(self, world, name, cores):
        self.world, self.name, self.cores = world, name, cores
        self.progress = self.idle = self._at = 0.0
        self._running = []
        self._turn = 0

    def advance(self):
        seconds, self._at = self.world.now - self._at, self.world.now
        wanting = len(self._running)
        self.progress += seconds * (1 if wanting <= self.cores else self.cores / wanting)
        self.idle += seconds * max(0, self.cores - wanting)

    def run(self, chunk):
        self.advance()
        heappush(self._running, (self.progress + chunk.cpu, next(self.world.order), chunk))
        self._plan()

    def _plan(self):
        self._turn += 1
        if self._running:
            stretch = max(1, len(self._running) / self.cores)
            self.world.after((self._running[0][0] - self.progress) * stretch, self._end, self._turn)

    def _end(self, turn):
        if turn == self._turn:
            self.advance()
            chunk = heappop(self._running)[2]
            self._plan()
            chunk.filter.leave_cpu(chunk)


class Bucket:
    """An allowance for each second, of which a second's worth can be saved up."""

    def __init__(self, rate):
        self.rate, self._tokens, self._at = rate, max(rate, 1), 0.0

    def level(self, now):
        self._tokens = min(max(self.rate, 1), self._tokens + (now - self._at) * self.rate)
        self._at = now
        return self._tokens + 1e-9

    def spend(self, tokens):
        self._tokens -= tokens


class Pipe:
    """With all that its filter's runners have in common."""

    def __init__(self, stage):
        self.stage = stage
        self.ready = self.delayed = self.in_flight = self.calls = self.finished = self.parts = 0
        self.oldest_at = 0.0
        self.rate = stage.rate and Bucket(stage.rate / stage.cost)
        self.allowance = stage.allowance and Bucket(stage.allowance)
        self.free_slots, self.queue = stage.dependency, deque()
        self.filters, self.guarded, self.feeders = [], [], []
        self.has_timer = False

    @property
    def is_full(self):
        return self.ready + self.delayed + self.in_flight >= self.stage.capacity

    def dispatch(self, _=None):
        if len(self.filters) > 1:
            self.filters.append(self.filters.pop(0))
        for filter in self.filters:
            filter.dispatch()


class Chunk:
    __slots__ = ("began", "called", "cpu", "filter", "lengths", "pause", "refused", "size", "wait")


class Filter:
    """One stage in one runner."""

    def __init__(self, world, runner, pipe, spec):
        self.world, self.runner, self.pipe, self.stage = world, runner, pipe, pipe.stage
        self.meter = Meter(spec)
        self.target = self.serving = self.stage.least
        self.loading = self.restarting = self.busy = self.on_cpu = self.calls_made = 0
        self.cpu = self.cpu_wait = self._at = self._progress = self._cpu_at = 0.0
        self.reason, self.full_pipe = Activity.STARVED, None
        self.running, self._awaiting_gil = {}, deque()
        self._chunk_size = chunk_size(self.stage)

    def resize(self, target):
        self.pass_time()
        for _ in range(target - self.target):
            self.loading += 1
            self.world.after(self.stage.load, self._loaded, "loading")
        for group in ("loading", "restarting", "serving"):
            excess = self.serving + self.loading + self.restarting - target
            setattr(self, group, max(0, getattr(self, group) - max(0, excess)))
        self.target = target

    def _loaded(self, group):
        if getattr(self, group):
            self.pass_time()
            setattr(self, group, getattr(self, group) - 1)
            self.serving += 1
            self.dispatch()

    def pass_time(self):
        if seconds := self.world.now - self._at:
            self._at = self.world.now
            idle = max(0, self.serving * self.stage.concurrency - self.busy)
            slots = Slots(self.busy, idle, self.reason, self.full_pipe)
            self.meter.pass_time(seconds, slots, self.restarting)

    def dispatch(self):
        while self.busy < self.serving * self.stage.concurrency:
            size, reason = self._next_chunk()
            if size or reason is not self.reason:
                self.pass_time()
            if not size:
                self.reason = reason
                return
            self._start(size)

    def _next_chunk(self):
        """Its size, or else why there is none. Like a scheduler, it cannot tell the limits."""
        pipe, stage, now = self.pipe, self.stage, self.world.now
        if stage.holds and self.world.is_down(stage):
            return 0, Activity.FAILING
        for output in pipe.guarded:
            if output.is_full:
                self.full_pipe = output.stage.name
                return 0, Activity.BLOCKED
        size = min(pipe.ready, self._chunk_size)
        if not size or pipe.calls >= (stage.limit or stage.keys or math.inf):
            return 0, Activity.STARVED
        due = 0.0
        if stage.batch and size < stage.batch:
            due = pipe.oldest_at + BATCH_WAIT - now
        if pipe.rate:
            size = min(size, max(1, int(pipe.rate.rate * CHUNK_SECONDS)))
            due = max(due, (size - pipe.rate.level(now)) / pipe.rate.rate)
        if due > 1e-9:
            if not pipe.has_timer:
                pipe.has_timer = True
                self.world.after(due, self._wake)
            return 0, Activity.STARVED
        return size, None

    def _wake(self, _):
        self.pipe.has_timer = False
        self.pipe.dispatch()

    def _start(self, size):
        world, pipe, stage, chunk = self.world, self.pipe, self.stage, Chunk()
        chunk.filter, chunk.began, chunk.refused, chunk.pause = self, world.now, 0, 0.0
        if stage.max_calls:
            size = min(size, stage.max_calls)
        if pipe.allowance:
            granted = min(size, int(pipe.allowance.level(world.now)))
            pipe.allowance.spend(granted)
            if granted < size:
                chunk.refused = min(pipe.ready - granted, 20 if granted else 60)
            size = granted
        chunk.size = size + chunk.refused
        if pipe.rate:
            pipe.rate.spend(chunk.size)
        scale = stage.later[1] if stage.later and world.now > stage.later[0] else 1
        draw, chance = LENGTHS[stage.lengths], world.chance
        if stage.batch:
            scale *= stage.fixed_share + (1 - stage.fixed_share) * size / stage.batch
        chunk.lengths = [scale * draw(chance) for _ in range(1 if stage.batch else size)]
        units = sum(chunk.lengths)
        chunk.cpu, chunk.wait = stage.cpu * units, stage.wait * units
        pipe.ready, pipe.in_flight = pipe.ready - chunk.size, pipe.in_flight + chunk.size
        pipe.calls, pipe.oldest_at = pipe.calls + 1, world.now
        self.busy += 1
        self.running[chunk] = None
        self.meter.count_claimed(chunk.size, 0.0)
        chunk.called = self.runner.carry(chunk.size) + world.case.hand_over
        if world.case.link:
            world.after(chunk.called - world.now, self._enter_cpu, chunk)
        else:  # With no queue for it, the hand-over may as well come last, which saves an event.
            chunk.pause = world.case.hand_over
            self._enter_cpu(chunk)

    def _enter_cpu(self, chunk):
        if self.stage.concurrency > 1 and self.on_cpu >= max(self.serving, 1):
            self._awaiting_gil.append(chunk)
        else:
            self.count_cpu()
            self.on_cpu += 1
            self.runner.host.run(chunk)

    def count_cpu(self):
        host, now = self.runner.host, self.world.now
        host.advance()
        used = host.progress - self._progress
        self.cpu += self.on_cpu * used
        self.cpu_wait += self.on_cpu * (now - self._cpu_at - used)
        self._progress, self._cpu_at = host.progress, now

    def leave_cpu(self, chunk):
        self.count_cpu()
        self.on_cpu -= 1
        if self._awaiting_gil:
            self._enter_cpu(self._awaiting_gil.popleft())
        if self.stage.dependency and chunk.pause:
            pause, chunk.pause = chunk.pause, 0.0
            self.world.after(pause, self._wait, chunk)
        else:
            self._wait(chunk)

    def _wait(self, chunk):
        pipe = self.pipe
        if pipe.free_slots == 0:
            pipe.queue.append(chunk)
            return
        if pipe.free_slots:
            pipe.free_slots -= 1
        self.world.after(
            chunk.pause + chunk.wait + chunk.refused * REFUSAL_SECONDS, self._end, chunk
        )

    def _end(self, chunk):
        world, pipe, stage = self.world, self.pipe, self.stage
        if pipe.queue:
            following = pipe.queue.popleft()
            world.after(following.wait, following.filter._end, following)
        elif stage.dependency:
            pipe.free_slots += 1
        self.pass_time()
        self.busy -= 1
        del self.running[chunk]
        pipe.calls, pipe.in_flight = pipe.calls - 1, pipe.in_flight - chunk.size
        self._time(chunk)
        fed = self._settle(chunk)
        self.calls_made += chunk.size
        if stage.max_calls and self.calls_made >= stage.max_calls and self.serving:
            self.calls_made -= stage.max_calls
            self.serving, self.restarting = self.serving - 1, self.restarting + 1
            world.after(stage.load, self._loaded, "restarting")
        for each in (pipe, *fed, *pipe.feeders):
            each.dispatch()

    def _time(self, chunk):
        """Whatever the chunk waited for is spread over its calls."""
        stage, lengths = self.stage, chunk.lengths
        held = self.world.now - chunk.called - chunk.refused * REFUSAL_SECONDS
        extra = max(0.0, held - chunk.cpu - chunk.wait) / max(len(lengths), 1)
        took = [length * (stage.wait + stage.cpu) + extra for length in lengths]
        took = took * chunk.size if stage.batch else took + [REFUSAL_SECONDS] * chunk.refused
        self.meter.time_calls(took)
        self.meter.move_to_broker(chunk.called - chunk.began)

    def _settle(self, chunk):
        world, pipe, stage, meter = self.world, self.pipe, self.stage, self.meter
        made = chunk.size - chunk.refused
        is_down = world.is_down(stage)
        if stage.batch:
            failed = made * (is_down or world.chance.random() < stage.fails)
        else:
            failed = made if is_down else world.count(made, stage.fails)
        deferred = world.count(made - failed, stage.polls) + chunk.refused
        done = chunk.size - failed - deferred
        for _ in range(failed):
            meter.count_failed("ConnectionError")
        for _ in range(deferred):
            meter.count_deferred()
        if stage.rate:
            meter.count_cost(stage.cost * chunk.size)
        if failed or deferred:
            pipe.delayed += failed + deferred
            world.after(RETRY_SECONDS, world.return_delayed, (pipe, failed + deferred))
        pipe.finished += done
        sent, fed = world.emit(stage, done)
        meter.count_consumed(done, sum(sent.values()), sent)
        return fed

    def sample(self):
        pipe, stage, now = self.pipe, self.stage, self.world.now
        self.pass_time()
        self.count_cpu()
        ready = min(pipe.ready, BACKLOG_LIMIT)
        claimable = min(ready, stage.keys - pipe.calls) if stage.keys else ready
        # A claimed message of a filter with a limit is one of its calls.
        in_flight = pipe.calls if stage.limit and not stage.batch else pipe.in_flight
        filling = ready if stage.batch and ready < stage.batch else 0  # Its runner holds these.
        depth = Depth(claimable - filling, ready - claimable, pipe.delayed, in_flight + filling)
        sample = self.meter.take(
            depth, Usage(self.cpu, self.cpu_wait, self.world.case.worker_bytes)
        )
        self.cpu = self.cpu_wait = 0.0
        sample.backlog += filling
        sample.workers, sample.is_starting = self.target, self.loading > 0
        sample.load_seconds, sample.runners = stage.load, len(pipe.filters)
        sample.longest_call = max(0.0, now - min((c.called for c in self.running), default=now))
        if stage.holds and self.world.is_down(stage):
            sample.error = "ConnectionError"
        return sample


class Runner:
    def __init__(self, world, name, host):
        self.world, self.name, self.host = world, name, host
        self.allocator = Allocator(world.plan, world.case.budget)
        pipes = zip(world.pipes.values(), world.plan.filters, strict=True)
        self.filters = {spec.pipe: Filter(world, self, pipe, spec) for pipe, spec in pipes}
        self.samples = []
        self._idle = self._link_free_at = self._link_seconds = self._link_counted = 0.0
        for filter in self.filters.values():
            filter.pipe.filters.append(filter)

    def carry(self, messages):
        """When the broker will have delivered them."""
        if (link := self.world.case.link) is None:
            return self.world.now
        self._link_seconds += messages / link
        self._link_free_at = max(self._link_free_at, self.world.now) + messages / link
        return self._link_free_at

    def _commits(self):
        used = self._link_seconds - max(0.0, self._link_free_at - self.world.now)
        seconds, self._link_counted = used - self._link_counted, used
        link = self.world.case.link
        return link and Commits(4, seconds, int(seconds * link * BODY_BYTES))

    def step(self, _):
        world, case, commits = self.world, self.world.case, self._commits()
        filters = {pipe: filter.sample() for pipe, filter in self.filters.items()}
        for sample in filters.values():
            sample.commits = commits
        workers = {pipe: filter.target for pipe, filter in self.filters.items()}
        idle, self._idle = self.host.idle - self._idle, self.host.idle
        sample = Sample(
            runner=self.name,
            host=self.host.name,
            at=world.now,
            seconds=1.0,
            budget=case.budget,
            cores=case.cores,
            idle_cpu=idle,
            runner_cpu=0.0,
            spare_bytes=int(min(case.memory - case.worker_bytes * sum(workers.values()), 2**50)),
            filters=filters,
        )
        self.samples.append(sample)
        if decision := self.allocator.decide(sample, workers, {}):
            world.reasons.append(decision.reason)
            for pipe, target in decision.workers.items():
                world.changes.append((world.now, self.name, pipe, workers[pipe], target))
                self.filters[pipe].resize(target)
        for pipe in world.pipes.values():  # A hold may have begun or ended.
            pipe.dispatch()
        world.after(1.0, self.step)


class World:
    def __init__(self, case):
        self.case, self.plan = case, case.plan()
        self.chance = random.Random(case.seed)
        self.now, self.order, self._events = 0.0, count(), []
        self.changes, self.reasons = [], []
        self.pipes = {stage.name: Pipe(stage) for stage in case.stages}
        self._joins = {stage.joins: stage for stage in case.stages if stage.joins}
        self._connect()
        hosts = [Host(self, f"host {n}", case.cores) for n in range(case.runners)]
        self.runners = [
            Runner(self, f"runner {n}", hosts[0 if case.shares_host else n])
            for n in range(case.runners)
        ]
        for index, runner in enumerate(self.runners):
            self.after(1 - index / 100, runner.step)
        self.send(case.backlog)
        if case.arrivals:
            self._arrive(None)

    def _connect(self):
        topology = Topology(self.plan.filters)
        for name, pipe in self.pipes.items():
            for output in topology.guarded_outputs(name, self.plan.pipes):
                pipe.guarded.append(self.pipes[output])
                self.pipes[output].feeders.append(pipe)

    def after(self, seconds, action, argument=None):
        heappush(self._events, (self.now + seconds, next(self.order), action, argument))

    def run(self, seconds):
        end, events = self.now + seconds + 1e-6, self._events
        while events[0][0] <= end:
            self.now, _, action, argument = heappop(events)
            action(argument)
        self.now = end
        return self

    def send(self, messages):
        self._add(first := next(iter(self.pipes.values())), messages)
        first.dispatch()

    def _arrive(self, _):
        """In small bunches if there are many, to save events."""
        bunch = max(1, round(self.case.arrivals / 20))
        self.send(bunch)
        self.after(self.chance.expovariate(self.case.arrivals / bunch), self._arrive)

    def _add(self, pipe, messages):
        if not pipe.ready:
            pipe.oldest_at = self.now
        pipe.ready += messages

    def return_delayed(self, delayed):
        pipe, messages = delayed
        pipe.delayed -= messages
        self._add(pipe, messages)
        pipe.dispatch()

    def is_down(self, stage):
        return stage.outage is not None and stage.outage[0] <= self.now < stage.outage[1]

    def count(self, trials, each):
        """Of events that happen `each` times in a trial, on average."""
        whole, part = divmod(each, 1)
        extra = sum([self.chance.random() < part for _ in range(trials)]) if part else 0
        return int(whole) * trials + extra

    def emit(self, stage, done):
        """As a runner does, it counts a group as the output of its split."""
        sent, fed = {}, []
        for name, each in stage.to.items():
            pipe, messages = self.pipes[name], self.count(done, each)
            if pipe.stage.joins:
                [parts] = self.pipes[pipe.stage.joins].stage.to.values()
                messages, pipe.parts = divmod(pipe.parts + messages, parts)
            else:
                sent[name] = messages
            if messages:
                self._add(pipe, messages)
                fed.append(pipe)
        if join := self._joins.get(stage.name):
            sent[join.name] = done
        return sent, fed

    @property
    def workers(self):
        """In all runners."""
        return {name: sum(f.target for f in pipe.filters) for name, pipe in self.pipes.items()}

    def _latest_run(self):
        return Run([runner.samples[-60:] for runner in self.runners], is_live=True)

    def diagnose(self):
        return self._latest_run().diagnose(self.plan.filters)

    def explain(self, **what_if):
        names = {name: name for name in self.pipes}
        return explain(self._latest_run(), self.plan.filters, names, what_if)
