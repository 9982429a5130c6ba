"""Turning one filter's outcomes into outputs, retries, dead letters, history and totals."""

import logging
from collections import Counter
from collections.abc import Mapping
from functools import partial

from duto.blobs import names_in
from duto.model.batches import size_of
from duto.model.bundle import Bundle, count_of, one_by_one
from duto.model.envelope import Outgoing, fingerprint, pack, qualified_id
from duto.model.history import Ending
from duto.model.plan import FilterSpec, Plan
from duto.model.policy import Failure, Verdict, after_failure
from duto.model.records import Claimed, Death, Delivery, ForwardedHop, Lease, PutBack, deliveries
from duto.model.text import duration
from duto.runner.backpressure import BackPressure
from duto.runner.blob_sweeper import BlobSweeper
from duto.runner.dead_copies import DeadLetterCopier
from duto.runner.failure_log import FailureLog
from duto.runner.history import HistoryWriter
from duto.runner.meter import Meter
from duto.runner.plain_calls import outputs_of, steps_of
from duto.runner.reporting import count_entering
from duto.runner.rounds import ROUND_BYTES, RoundBuilder
from duto.runner.unfit import UnfitBodies
from duto.worker.results import Outcome, PlainCalls


class OutcomeRecorder:
    def __init__(
        self,
        plan: Plan,
        spec: FilterSpec,
        rounds: Mapping[str, RoundBuilder],
        *,
        history: HistoryWriter | None,
        failures: FailureLog,
        meter: Meter,
        back_pressure: BackPressure,
        sweeper: BlobSweeper,
        unfit: UnfitBodies | None = None,
    ) -> None:
        self._spec = spec
        self._source = rounds[plan.url_of(spec.pipe)]
        self._destination = rounds[plan.output_url(spec)]
        self._home = rounds[plan.url]
        self._history = history
        self._failures = failures
        self._meter = meter
        self._back_pressure = back_pressure
        self._sweeper = sweeper
        self._unfit = unfit
        self._copier = DeadLetterCopier(plan, spec, rounds, sweeper) if spec.dead_to else None
        self._reads_store = plan.reads_store(spec)
        self._groups_opened = sum(other.of == spec.pipe for other in plan.filters)
        """By each hop. The messages that will call their joins are among its outputs."""
        self._joins_with_capacity = [
            other.pipe
            for other in plan.filters
            if other.of and other.pipe in spec.to and plan.pipes[other.pipe].capacity
        ]

    def record(self, given: list[Delivery], outcomes: list[Outcome], size: int) -> list[Delivery]:
        """Gives back those that failed together, unsettled. `size` bounds the packed outcomes."""
        done, successes = [], []
        suspects: list[Delivery] = []
        for delivery, outcome in zip(given, outcomes, strict=True):
            if (failure := outcome.failure) is None:
                done.append(delivery)
                successes.append(outcome)
            elif failure.verdict is Verdict.CULPRIT_UNKNOWN:
                self._note(delivery, outcome.took, Ending.FAILED, failure.error)
                self._meter.count_failed(failure.error)
                if not suspects:
                    what = "failed along with others, and they run again in halves"
                    if self._spec.batch:
                        what = f"is in a batch of {len(given):,} that failed, and runs again"
                        self._home.tally(self._spec.declared_pipe, failed=1)
                    self._warn(delivery, what, failure)
                delivery.strikes = 0
                suspects.append(delivery)
            elif failure.verdict is Verdict.UNFIT and self._unfit:
                decide = partial(self._leave_or_fail, delivery, outcome, self._source.lease)
                self._unfit.consider(delivery, decide)
            else:
                self._fail(delivery, failure, outcome.took)
        if done:
            self._succeed(done, successes, size)
        return suspects

    def record_plain(self, done: Claimed, calls: PlainCalls) -> None:
        add = partial(self._add_plain_hops, done, calls, self._source.lease)
        self._source.when_room(len(calls.packed), add)

    def put_back(self, messages: Claimed) -> None:
        """Uncharged, for any runner to take."""
        for item in messages:
            self._source.put_back(
                self._spec.pipe, item if isinstance(item, Bundle) else PutBack(item)
            )

    def discard(self, messages: Claimed) -> None:
        """Those of a cancelled job."""
        singles = [item for item in messages if isinstance(item, Delivery)]
        self._source.remove(self._spec.pipe, [b for b in messages if isinstance(b, Bundle)])
        self._remove(singles, self._source.lease)

    def note_progress(self, by_job: Mapping[str, str]) -> None:
        self._source.add_progress(by_job)

    def refuse(self, death: Death) -> None:
        """A message that is not to be run."""
        self._note(death.delivery, 0.0, Ending.DEAD, death.error)
        self._add_dead_letter(death)

    def _succeed(self, done: list[Delivery], successes: list[Outcome], size: int) -> None:
        if size > ROUND_BYTES and len(done) > 1:
            for delivery, outcome in zip(done, successes, strict=True):
                self._succeed([delivery], [outcome], len(pack(outcome)))
        else:
            add = partial(self._add_hops, done, successes, self._source.lease)
            self._destination.when_room(size, add)

    def _add_plain_hops(self, done: Claimed, calls: PlainCalls, lease: Lease) -> None:
        if lease is not self._source.lease:
            return
        [to] = self._spec.to or [None]
        if self._history:
            self._history.plain(steps_of(done, calls, to))
        outputs: list[Outgoing | Bundle] = [*outputs_of(done, calls, to)] if to else []
        self._count(done, outputs, dropped=calls.sizes.count(0))
        self._source.add_outputs(outputs)
        self._source.remove(self._spec.pipe, done)

    def _add_hops(self, done: list[Delivery], successes: list[Outcome], lease: Lease) -> None:
        if lease is not self._source.lease:
            return
        if self._history:
            self._history.done(done, successes)
        given = [outcome.outputs for outcome in successes]
        outputs = [output for outputs in given for output in outputs]
        self._count([*done], outputs, dropped=list(map(len, given)).count(self._groups_opened))
        for join in self._joins_with_capacity:
            # Until the broker has counted, each of these groups may have become a call of the join.
            opened = {m.group for d in done for m in d.envelope.groups or () if m.join == join}
            self._destination.change_load(join, len(opened))
        if self._destination is self._source or not outputs:
            self._source.add_outputs(outputs)
            self._remove(done, lease)
        else:
            hops = list(map(self._forwarded_hop, done, given))
            self._destination.forward(self._spec.pipe, hops, partial(self._remove, done, lease))

    def _forwarded_hop(self, delivery: Delivery, outputs: list[Outgoing | Bundle]) -> ForwardedHop:
        envelope = delivery.envelope
        id = envelope.id if self._reads_store else qualified_id(envelope.id, fingerprint(envelope))
        return ForwardedHop(self._spec.pipe, id, list(one_by_one(outputs)))

    def _remove(self, done: list[Delivery], lease: Lease) -> None:
        if lease is self._source.lease:
            pipe = self._spec.pipe
            self._source.remove(pipe, [*done])
            if self._sweeper.keeps(pipe):
                self._source.after_commit(partial(self._sweeper.delete, pipe, names_in(done)))

    def _count(self, done: Claimed, outputs: list[Outgoing | Bundle], *, dropped: int) -> None:
        spec, count = self._spec, self._measured(done, outputs)
        dropped = dropped if spec.to and not spec.collects else 0
        self._home.tally(spec.declared_pipe, processed=self._members(done), dropped=dropped)
        self._count_for_run("done", done)
        # A part that is parked at its join, or a job's reply, is neither load nor work there.
        sent: Counter[str] = Counter()
        for output in outputs:
            if isinstance(output, Bundle):
                if not output.groups or output.groups[0][0] != output.pipe:
                    sent[output.pipe] += len(output)
            elif not (groups := output.envelope.groups) or groups[0].join != output.pipe:
                sent[output.pipe] += 1
        self._meter.count_consumed(count, count_of(outputs) - self._groups_opened * count, sent)
        self._count_cost(done)
        self._back_pressure.observe(done, outputs, sent)
        for pipe in self._spec.to:
            self._destination.change_load(pipe, sent[pipe])

    def _count_cost(self, messages: Claimed) -> None:
        if self._spec.rate and not self._spec.source:
            costs = [len(m) if isinstance(m, Bundle) else m.envelope.cost or 1 for m in messages]
            self._meter.count_cost(sum(costs))

    def _measured(self, done: Claimed, outputs: list[Outgoing | Bundle]) -> int:
        return count_of(done)

    def _members(self, messages: Claimed) -> int:
        if self._spec.collects:
            return sum(size_of(delivery.envelope) for delivery in deliveries(messages))
        return count_of(messages)

    def _entering(self, messages: Claimed) -> int:
        return count_entering(messages)

    def _count_for_run(self, kind: str, messages: Claimed) -> None:
        count = self._members(messages) if kind == "done" else count_of(messages)
        self._home.count_for_run(self._spec.declared_name, kind, count)
        self._home.count_for_run(self._spec.declared_name, "entered", self._entering(messages))

    def _leave_or_fail(
        self, delivery: Delivery, outcome: Outcome, lease: Lease, delay: float | None
    ) -> None:
        failure = outcome.failure
        assert failure is not None
        if lease is self._source.lease:
            if delay is not None:
                what = "is left for a runner with another annotation"
                self._warn(delivery, what, failure)
                failure = Failure(Verdict.DEFER, failure.error, delay=delay)
            self._fail(delivery, failure, outcome.took)

    def _fail(self, delivery: Delivery, failure: Failure, took: float) -> None:
        attempt = delivery.attempts + 1
        fate = after_failure(self._spec, delivery, failure)
        is_charged = failure.verdict.is_failure
        if self._history:
            retried = Ending.FAILED if is_charged else Ending.DEFERRED
            ending = Ending.DEAD if isinstance(fate, Death) else retried
            self._history.unfinished(delivery, attempt, took, ending, failure.error)
        self._count_cost([delivery])
        if is_charged:
            self._home.tally(self._spec.declared_pipe, failed=1)
            self._meter.count_failed(failure.error)
        else:
            self._meter.count_deferred()
        if isinstance(fate, Death):
            self._add_dead_letter(fate)
            return
        self._source.put_back(self._spec.pipe, fate)
        if is_charged:
            self._home.count_for_run(self._spec.declared_name, "retried", attempt == 1)
            what = f"failed attempt {attempt} of {self._spec.attempts}"
            self._warn(delivery, f"{what}, and runs again in {duration(fate.delay)}", failure)

    def _add_dead_letter(self, death: Death) -> None:
        if self._copier is None:
            self._bury(death)
        else:
            self._copier.copy(death, partial(self._bury, death))

    def _bury(self, death: Death) -> None:
        self._source.add_dead_letter(self._spec.pipe, death)
        self._meter.count_dead()
        self._count_for_run("dead", [death.delivery])
        what = "is a dead letter"
        self._failures.add(logging.ERROR, death.delivery, what, death.error, death.traceback)

    def _note(self, delivery: Delivery, took: float, ending: Ending, error: str) -> None:
        if self._history:
            self._history.unfinished(delivery, delivery.attempts + 1, took, ending, error)

    def _warn(self, delivery: Delivery, what: str, failure: Failure) -> None:
        self._failures.add(logging.WARNING, delivery, what, failure.error, failure.traceback)
