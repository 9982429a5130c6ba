"""One filter's scheduler and recorder, with no process, broker or clock."""

import math
from copy import copy
from itertools import count

import msgspec

from duto.brokers import traits_of
from duto.model import history
from duto.model.envelope import TEXT, Envelope, Outgoing
from duto.model.plan import FilterSpec, PipeOptions, Plan
from duto.model.policy import Failure
from duto.model.records import Delivery, Depth, Lease, Reply, deliveries
from duto.runner.backpressure import BackPressure
from duto.runner.blob_sweeper import BlobSweeper
from duto.runner.failure_log import FailureLog
from duto.runner.headroom import Headroom
from duto.runner.history import HistoryWriter
from duto.runner.holds import HoldKeeper
from duto.runner.meter import Meter
from duto.runner.recorder import OutcomeRecorder
from duto.runner.rounds import RoundBuilder
from duto.runner.scheduler import FilterScheduler
from duto.worker.results import Outcome, Outcomes

HOME, EDGE = "sqlite:///unopened.db", "amqp://unopened.invalid"


def delivery(number, ttl=None, **marks):
    return Delivery(number, Envelope(f"m{number}", f"m{number}", b"", TEXT, ttl=ttl), **marks)


def numbers(settled):
    return [getattr(each, "delivery", each).receipt for each in settled]


def success(outputs=1, took=0.001):
    return Outcome([Outgoing("out", Envelope("o", "t", b"", TEXT)) for _ in range(outputs)], took)


def failure(verdict, **details):
    return Outcome([], 0.001, Failure(verdict, "broken", **details))


def steps(round):
    entries = [entry.data for entry in round.entries if entry.journal == history.JOURNAL]
    batches = [msgspec.msgpack.decode(data, type=list[history.StepBatch]) for data in entries]
    return [step for each in batches for batch in each for step in batch.all_steps()]


class ScriptedWorker:
    """It holds its chunks until the test says what became of them."""

    def __init__(self, concurrency):
        self.chunks, self.calls_left = [], math.inf
        self._concurrency, self._is_exclusive = concurrency, False

    @property
    def busy_slots(self):
        return len(self.chunks)

    @property
    def free_slots(self):
        return 0 if self._is_exclusive and self.chunks else self._concurrency - len(self.chunks)

    @property
    def messages(self):
        return [number for chunk in self.chunks for number in numbers(deliveries(chunk.messages))]

    def start(self, chunks, now, *, exclusively=False):
        self.chunks += chunks
        self._is_exclusive = exclusively


class Parts:
    def __init__(self, workers=1, capacity=None, source=HOME, **options):
        self.spec = spec = FilterSpec(name="work", pipe="in", to=("out",), **options)
        pipes = {"in": PipeOptions(url=source), "out": PipeOptions(capacity)}
        pipes["errors"] = PipeOptions()
        traits = {url: traits_of(url) for url in (HOME, source)}
        plan = Plan(name="test", url=HOME, filters=[spec], pipes=pipes, traits=traits)
        self.now, self.stored_hold, self.has_ready = 0.0, None, lambda: True
        self.rounds = {url: RoundBuilder(Lease(url, 15), Headroom()) for url in traits}
        home, meter, producers = self.rounds[HOME], Meter(spec), {}
        limits = BackPressure(plan, spec, home, lambda: False, producers)
        self.recorder = OutcomeRecorder(
            plan,
            spec,
            self.rounds,
            history=HistoryWriter(spec, home.add_history, lambda: 0.0, reads_store=source == HOME),
            failures=FailureLog(spec.name, lambda: self.now),
            meter=meter,
            back_pressure=limits,
            sweeper=BlobSweeper(plan, set(), print),
        )
        holds = self.holds = HoldKeeper(
            spec, lambda: self.now, self._share_hold, lambda: self.has_ready()
        )
        self.scheduler = producers["in"] = FilterScheduler(
            spec, self.recorder, limits, meter, holds
        )
        self.workers = [ScriptedWorker(spec.concurrency) for _ in range(workers)]
        self._numbers = count()
        self.scheduler.set_open(True)
        self.dispatch()

    def _share_hold(self, change, then):
        before, self.stored_hold = self.stored_hold, change(self.stored_hold)
        then(self.stored_hold, self.stored_hold != before)

    @property
    def wanted(self):
        claim = self.scheduler.claim()
        return claim.limit if claim else 0

    def dispatch(self, after=0.0):
        self.now += after
        self.scheduler.dispatch(self.workers, self.now)

    def claim(self, how_many, **marks):
        claimed = [delivery(next(self._numbers), **marks) for _ in range(how_many)]
        reply = Reply(now=1000.0, claimed={"in": claimed})
        self.scheduler.accept(self.scheduler.claim(), reply, 0.001, self.now)
        self.dispatch()

    def finish(self, worker, outcome=None):
        chunks, worker.chunks = worker.chunks, []
        for chunk in chunks:
            self.scheduler.record(
                chunk.number,
                Outcomes([copy(outcome or success()) for _ in deliveries(chunk.messages)], 0),
            )
        self.scheduler.close([chunk.number for chunk in chunks], self.now)
        self.dispatch()

    def crash(self, worker):
        chunks, worker.chunks = worker.chunks, []
        for chunk in chunks:
            self.scheduler.fail(chunk.number, "died", "", 0.001, is_shared=len(chunks) > 1)
        self.scheduler.close([chunk.number for chunk in chunks], self.now)
        self.dispatch()

    def commit(self, url=HOME, out=0):
        _, round = self.rounds[url].seal([], {}, recover=False, last=False)
        self.rounds[url].committed({"out": Depth(ready=out)})
        return round
