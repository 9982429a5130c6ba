"""Entering one filter's outcomes in the coming commits."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial

from duto.brokers.records import Death, Delivery, Lease, Parcel, PutBack, Tally
from duto.envelope import Outgoing
from duto.plan import FilterSpec
from duto.policy import Failure, Verdict, after_failure
from duto.runner.link import Link
from duto.runner.meter import Meter
from duto.text import duration, one_line, printable
from duto.worker.protocol import Outcome

log = logging.getLogger("duto")

LOGGED_AT_ONCE = 10
LOG_SECONDS = 5.0


class Ledger:
    def __init__(
        self, spec: FilterSpec, source: Link, destination: Link, home: Link, meter: Meter
    ) -> None:
        self.source = source
        self.destination = destination
        self.forwarding = 0
        """Inputs whose outputs are on their way to another broker."""
        self.fan_out = dict.fromkeys(spec.to, 1.0)
        """Recent outputs per input."""
        self._spec = spec
        self._home = home
        self._meter = meter
        self._is_first = True
        self._has_shown_traceback = False
        self._log_allowance = float(LOGGED_AT_ONCE)
        self._logged_at = time.monotonic()
        self._unlogged = 0

    def record(self, deliveries: Iterable[Delivery], outcomes: Iterable[Outcome]) -> None:
        done, given = [], []
        for delivery, outcome in zip(deliveries, outcomes, strict=False):
            if outcome.failure is None:
                done.append(delivery)
                given.append(outcome.outputs)
            else:
                self._fail(delivery, outcome.failure)
        if not done:
            return
        outputs = [output for outputs in given for output in outputs]
        self._count(given, outputs)
        if self.destination is self.source or not outputs:
            self.source.next.outputs += outputs
            self._finish(done)
            return
        parcels = [
            Parcel(self._spec.pipe, delivery.envelope.id, outputs)
            for delivery, outputs in zip(done, given, strict=True)
        ]
        self.forwarding += len(done)
        self.destination.forward(parcels, partial(self._forwarded, done, self.source.lease))

    def put_back(self, deliveries: Iterable[Delivery]) -> None:
        """Uncharged, for any runner to take."""
        for delivery in deliveries:
            self.source.settlement(self._spec.pipe).put_back.append(PutBack(delivery))

    def bury(self, death: Death) -> None:
        self.source.settlement(self._spec.pipe).dead.append(death)
        self.source.change_load(self._spec.pipe, -1)
        self._meter.sample.consumed += 1
        self._log(logging.ERROR, death.delivery, "is a dead letter", death.error, death.traceback)

    def _finish(self, done: list[Delivery]) -> None:
        self.source.settlement(self._spec.pipe).done += done
        self.source.change_load(self._spec.pipe, -len(done))

    def _forwarded(self, done: list[Delivery], lease: Lease) -> None:
        self.forwarding -= len(done)
        if lease is self.source.lease:
            self._finish(done)

    def _count(self, given: list[list[Outgoing]], outputs: list[Outgoing]) -> None:
        tally = self._tally()
        tally.processed += len(given)
        if self._spec.to:
            tally.dropped += sum(not outputs or _only_opens_groups(outputs) for outputs in given)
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
        weight = 1.0 if self._is_first else min(1.0, len(given) / 20)
        self._is_first = False
        for pipe, ratio in self.fan_out.items():
            self.fan_out[pipe] += (sent[pipe] / len(given) - ratio) * weight
            self.destination.change_load(pipe, sent[pipe])

    def _fail(self, delivery: Delivery, failure: Failure) -> None:
        fate = after_failure(self._spec, delivery, failure)
        if failure.verdict in (Verdict.RETRY, Verdict.REJECT):
            self._tally().failed += 1
        if isinstance(fate, Death):
            self.bury(fate)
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
        now = time.monotonic()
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


def _only_opens_groups(outputs: list[Outgoing]) -> bool:
    return outputs[0].envelope.original is not None and all(o.envelope.original for o in outputs)
