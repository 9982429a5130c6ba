"""Entering one filter's outcomes in the coming commits."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

from duto.blobs import names_in
from duto.model.envelope import Outgoing, pack
from duto.model.history import Ending
from duto.model.plan import FilterSpec, Plan
from duto.model.policy import Failure, Verdict, after_failure
from duto.model.records import Death, Delivery, ForwardedHop, Lease, PutBack, Tally
from duto.model.text import duration, one_line, printable
from duto.runner.blob_sweeper import BlobSweeper
from duto.runner.committer import ROUND_BYTES, Committer
from duto.runner.headroom import Growth
from duto.runner.history import HistoryWriter
from duto.runner.meter import Meter
from duto.system import clock
from duto.worker.protocol import Outcome

log = logging.getLogger("duto")

LOGGED_AT_ONCE = 10
LOG_SECONDS = 5.0


class OutcomeRecorder:
    def __init__(
        self,
        plan: Plan,
        spec: FilterSpec,
        committers: Mapping[str, Committer],
        meter: Meter,
        sweeper: BlobSweeper,
    ) -> None:
        self.source = committers[plan.url_of(spec.pipe)]
        self.destination = committers[plan.url_of(spec.to[0])] if spec.to else self.source
        self.forwarding = 0
        """Inputs whose outputs are on their way to another broker."""
        self.fan_out = dict.fromkeys(spec.to, 1.0)
        """Recent outputs per input."""
        self.growth = Growth(spec.to, removes_input=self.destination is self.source)
        self._spec = spec
        self._home = committers[plan.url]
        self._meter = meter
        self._sweeper = sweeper
        self._groups_opened = sum(other.of == spec.pipe for other in plan.filters)
        """By each hop. The messages that will call their joins are among its outputs."""
        self._joins_with_capacity = [
            other.pipe
            for other in plan.filters
            if other.of and other.pipe in spec.to and plan.pipes[other.pipe].capacity
        ]
        self._history = HistoryWriter(spec, self._home)
        self._is_first = True
        self._has_shown_traceback = False
        self._log_allowance = float(LOGGED_AT_ONCE)
        self._logged_at = clock.now()
        self._unlogged = 0

    def record(
        self, deliveries: Iterable[Delivery], outcomes: Iterable[Outcome], size: int
    ) -> None:
        """`size` is the most that the outcomes take when packed."""
        done, successes = [], []
        for delivery, outcome in zip(deliveries, outcomes, strict=False):
            if outcome.failure is None:
                done.append(delivery)
                successes.append(outcome)
            else:
                self._fail(delivery, outcome.failure, outcome.took)
        if done:
            self._succeed(done, successes, size)

    def _succeed(self, done: list[Delivery], successes: list[Outcome], size: int) -> None:
        if size > ROUND_BYTES and len(done) > 1:
            for delivery, outcome in zip(done, successes, strict=True):
                self._succeed([delivery], [outcome], len(pack(outcome)))
        else:
            enter = partial(self._enter, done, successes, self.source.lease)
            self.destination.headroom.gathered += size
            self.destination.when_room(size, enter)

    def _enter(self, done: list[Delivery], successes: list[Outcome], lease: Lease) -> None:
        if lease is not self.source.lease:
            return
        self._history.done(done, successes)
        given = [outcome.outputs for outcome in successes]
        outputs = [output for outputs in given for output in outputs]
        self._count(given, outputs)
        if self._spec.to and self.destination.headroom.free < math.inf:
            self.growth.observe(done, outputs)
        for join in self._joins_with_capacity:
            # Until the broker has counted, each of these groups may have become a call of the join.
            groups = {m.group for d in done for m in d.envelope.groups or () if m.join == join}
            self.destination.change_load(join, len(groups))
        if self.destination is self.source or not outputs:
            self.source.next.outputs += outputs
            self._finish(done)
            return
        forwarded = [
            ForwardedHop(self._spec.pipe, delivery.envelope.id, outputs)
            for delivery, outputs in zip(done, given, strict=True)
        ]
        self.forwarding += len(done)
        self.destination.forward(forwarded, partial(self._forwarded, done, self.source.lease))

    def put_back(self, deliveries: Iterable[Delivery]) -> None:
        """Uncharged, for any runner to take."""
        for delivery in deliveries:
            self.source.settlement(self._spec.pipe).put_back.append(PutBack(delivery))

    def refuse(self, death: Death) -> None:
        """A message that is not to be run."""
        attempt = death.delivery.attempts + 1
        self._history.unfinished(death.delivery, attempt, 0.0, Ending.DEAD, death.error)
        self._bury(death)

    def _bury(self, death: Death) -> None:
        self.source.settlement(self._spec.pipe).dead.append(death)
        self.source.change_load(self._spec.pipe, -1)
        self._meter.sample.consumed += 1
        self._log(logging.ERROR, death.delivery, "is a dead letter", death.error, death.traceback)

    def _finish(self, done: list[Delivery]) -> None:
        self.source.settlement(self._spec.pipe).done += done
        self.source.change_load(self._spec.pipe, -len(done))
        if self._sweeper.keeps(self._spec.pipe):
            self.source.after_commit.append(
                partial(self._sweeper.delete, self._spec.pipe, names_in(done))
            )

    def _forwarded(self, done: list[Delivery], lease: Lease) -> None:
        self.forwarding -= len(done)
        if lease is self.source.lease:
            self._finish(done)

    def _count(self, given: list[list[Outgoing]], outputs: list[Outgoing]) -> None:
        tally = self._tally()
        tally.processed += len(given)
        if self._spec.to:
            tally.dropped += list(map(len, given)).count(self._groups_opened)
        self._meter.sample.consumed += len(given)
        # A part that is parked at its join is neither load nor work for the join.
        sent = Counter(
            [
                o.pipe
                for o in outputs
                if not (groups := o.envelope.groups) or groups[0].join != o.pipe
            ]
        )
        self._meter.outputs.update(sent)
        self._meter.sample.gave += len(outputs) - self._groups_opened * len(given)
        weight = 1.0 if self._is_first else min(1.0, len(given) / 20)
        self._is_first = False
        for pipe, ratio in self.fan_out.items():
            self.fan_out[pipe] += (sent[pipe] / len(given) - ratio) * weight
            self.destination.change_load(pipe, sent[pipe])

    def _fail(self, delivery: Delivery, failure: Failure, took: float) -> None:
        attempt = delivery.attempts + 1
        fate = after_failure(self._spec, delivery, failure)
        retried = Ending.DEFERRED if failure.verdict is Verdict.DEFER else Ending.FAILED
        ending = Ending.DEAD if isinstance(fate, Death) else retried
        self._history.unfinished(delivery, attempt, took, ending, failure.error)
        if failure.verdict in (Verdict.RETRY, Verdict.REJECT):
            self._tally().failed += 1
        if isinstance(fate, Death):
            self._bury(fate)
            return
        self.source.settlement(self._spec.pipe).put_back.append(fate)
        if failure.verdict is Verdict.RETRY:
            what = (
                f"failed attempt {delivery.attempts} of {self._spec.attempts}, "
                f"and runs again in {duration(fate.delay)}"
            )
            self._log(logging.WARNING, delivery, what, failure.error, failure.traceback)
        elif failure.verdict is Verdict.RUN_ALONE:
            what = "failed in company, and runs again alone"
            self._log(logging.WARNING, delivery, what, failure.error, failure.traceback)

    def _tally(self) -> Tally:
        return self._home.next.tallies.setdefault(self._spec.pipe, Tally())

    def _log(self, level: int, delivery: Delivery, what: str, error: str, traceback: str) -> None:
        """The first failures at once, then one now and then, so that a flood stays readable."""
        now = clock.now()
        earned = (now - self._logged_at) / LOG_SECONDS
        self._log_allowance = min(self._log_allowance + earned, LOGGED_AT_ONCE)
        self._logged_at = now
        if self._log_allowance < 1:
            self._unlogged += 1
            return
        self._log_allowance -= 1
        text = f"{self._spec.name}: {one_line(delivery.envelope.id)} {what}: {one_line(error)}"
        if self._unlogged:
            text += f" ({self._unlogged:,} more since the last line)"
        if traceback and not self._has_shown_traceback:
            self._has_shown_traceback = True
            text += "\n" + printable(traceback)
        self._unlogged = 0
        log.log(level, "%s", text)
