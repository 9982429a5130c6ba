"""Holding a filter through an outage or a `Pause`, and letting its load return gradually."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from duto.control.holds import Change
from duto.model.holds import Hold
from duto.model.plan import FilterSpec
from duto.model.policy import Failure, Verdict
from duto.model.records import Delivery
from duto.model.text import duration, one_line
from duto.runner.outages import OutageDetector
from duto.worker.results import Outcome

log = logging.getLogger("duto")

FIRST_GAP_SECONDS = 0.5
GAP_GROWTH = 1.5
MOST_GAP_SECONDS = 30.0
RETURN_SECONDS = 0.25
"""The delay of a message that met an outage, which sends it behind the others."""
DOUBLING_SECONDS = 0.5
"""After a hold, the calls that may run at once double this often."""
CAUTIOUS_DOUBLING_SECONDS = 3.0
"""The same, while pauses keep coming."""
RAMP_SECONDS = 8.0
QUIET_SECONDS = 10.0
"""A pause that comes this soon after another is not logged."""

Share = Callable[[Change, Callable[[Hold | None, bool], None]], None]
"""Applies a change to the fleet's hold, and later tells the result, and whether it was new."""


def gap_after(probes: int) -> float:
    return min(FIRST_GAP_SECONDS * GAP_GROWTH ** min(probes, 20), MOST_GAP_SECONDS)


class HoldKeeper:
    """For one filter in one runner. `now` is the store's clock."""

    def __init__(
        self,
        spec: FilterSpec,
        now: Callable[[], float],
        share: Share,
        has_ready: Callable[[], bool],
    ) -> None:
        self.hold: Hold | None = None
        self.is_active = False
        """While false, it limits nothing."""
        self.error: str | None = None
        """Of the latest hold."""
        self.era = 0
        """Changes with each hold, so that a call from before one is not taken for a probe."""
        self._name = spec.name
        self._now = now
        self._share = share
        self._has_ready = has_ready
        self._detector = OutageDetector(spec.attempts)
        self._unconfirmed = 0
        self._may_probe = self._is_logged = False
        self._last_probed = ""
        self._ended_at = -math.inf
        self._first_calls, self._doubling_seconds = 1.0, DOUBLING_SECONDS

    @property
    def is_probing(self) -> bool:
        return self.hold is not None and self.hold.cause == "outage"

    @property
    def seconds_to_wake(self) -> float:
        seconds = self.hold.until - self._now() if self.hold else 0.0
        return seconds if seconds > 0 else math.inf

    def most_calls(self) -> float:
        """How many may run at once."""
        if self.hold is not None:
            return int(self._may_probe)
        return math.floor(self._ramp()) if self.is_active else math.inf

    def advance(self, is_calling: bool) -> None:
        hold, now = self.hold, self._now()
        if hold is None:
            self.is_active = now - self._ended_at < RAMP_SECONDS
        elif hold.is_over(now):
            self._adopt(None)
        elif now >= hold.until and not (self._may_probe or self._unconfirmed or is_calling):
            self._change(partial(_take_probe, now), is_for_probe=True)

    def follow(self, hold: Hold | None) -> None:
        """What the store has. It may be older than a change that is on its way."""
        if not self._unconfirmed:
            self._adopt(hold)

    def note_start(self) -> None:
        self._may_probe = False

    def note_success(self, era: int) -> None:
        self._detector.note_success(self._now())
        if self.is_probing and era == self.era:
            self._change(lambda hold: None if hold and hold.cause == "outage" else hold)

    def review(
        self, given: list[Delivery], outcomes: list[Outcome], era: int, *, is_one_call: bool
    ) -> None:
        """Take in what became of calls, and change the failures that a hold has a say in."""
        failures = [outcome.failure for outcome in outcomes]
        if not any(failures):
            self.note_success(era)
        elif is_one_call and failures[0] and failures.count(failures[0]) == len(failures):
            judged = self._judge(given, failures[0], era)
            for outcome in outcomes:
                outcome.failure = judged
        else:
            for delivery, outcome in zip(given, outcomes, strict=True):
                if outcome.failure is None:
                    self.note_success(era)
                else:
                    outcome.failure = self._judge([delivery], outcome.failure, era)

    def _judge(self, call: Sequence[Delivery], failure: Failure, era: int) -> Failure:
        now, verdict = self._now(), failure.verdict
        if verdict is Verdict.PAUSE:
            self._change(partial(_pause, Hold("pause", failure.error, now, now + failure.delay)))
            return replace(failure, delay=0.0)
        if self.is_probing and verdict in (Verdict.OUTAGE, Verdict.RETRY, Verdict.CULPRIT_UNKNOWN):
            self._detector.remember(call)
            return replace(failure, verdict=Verdict.DEFER, delay=self._delay_after_probe(call))
        if self.is_probing and era == self.era:
            self._may_probe = True  # That one told nothing of the outage.
        if verdict is not Verdict.OUTAGE:
            return failure
        if self._detector.is_own_fault(call, now):
            is_shared = len(call) > 1
            return replace(failure, verdict=Verdict.CULPRIT_UNKNOWN if is_shared else Verdict.RETRY)
        if self._detector.sees_outage:
            outage = Hold("outage", failure.error, now, now + gap_after(0))
            self._change(lambda hold: hold if hold and not hold.is_over(now) else outage)
        return replace(failure, verdict=Verdict.DEFER, delay=RETURN_SECONDS)

    def _delay_after_probe(self, call: Sequence[Delivery]) -> float:
        """One of a higher priority would be every probe, and it may be poison."""
        is_repeat, self._last_probed = self._last_probed == call[0].envelope.id, call[0].envelope.id
        if is_repeat and self.hold and self._has_ready():
            return 2 * gap_after(self.hold.probes + 1)
        return RETURN_SECONDS

    def _change(self, change: Change, *, is_for_probe: bool = False) -> None:
        def confirm(hold: Hold | None, is_new: bool) -> None:
            self._unconfirmed -= 1
            self.follow(hold)
            self._may_probe |= is_for_probe and is_new and self.is_probing

        if not is_for_probe:  # At once here, and in the other runners once it is stored.
            self._adopt(change(self.hold))
        self._unconfirmed += 1
        self._share(change, confirm)

    def _adopt(self, hold: Hold | None) -> None:
        before, now = self.hold, self._now()
        self.hold = hold = None if hold and hold.is_over(now) else hold
        if hold and not before:
            self._begin(hold, now)
        elif before and not hold:
            self._ended_at, self._may_probe = now, False
            if before.cause == "outage":
                self._detector.note_success(now)
            if self._is_logged:
                log.info("%s carries on, after %s.", self._name, duration(now - before.since))

    def _begin(self, hold: Hold, now: float) -> None:
        worked = now - self._ended_at
        if hold.cause == "pause" and worked < RAMP_SECONDS:
            # So few calls at once would have spread the same work over the pause as well.
            share = worked / (hold.until - self._ended_at)
            self._first_calls = max(1.0, share * math.floor(self._ramp()))
            self._doubling_seconds = CAUTIOUS_DOUBLING_SECONDS
        else:
            self._first_calls, self._doubling_seconds = 1.0, DOUBLING_SECONDS
        self.is_active, self.era, self.error = True, self.era + 1, hold.error
        self._is_logged = hold.cause == "outage" or now - self._ended_at > QUIET_SECONDS
        if hold.cause == "outage":
            log.warning(
                "%s holds, and probes until what it calls is back. No attempt is spent: %s",
                *(self._name, one_line(hold.error)),
            )
        elif self._is_logged:
            seconds = duration(max(0.0, hold.until - now))
            log.warning("%s holds for %s: %s", self._name, seconds, one_line(hold.error))

    def _ramp(self) -> float:
        seconds = min(max(self._now() - self._ended_at, 0.0), RAMP_SECONDS)
        return float(self._first_calls * 2 ** (seconds / self._doubling_seconds))


def _pause(new: Hold, hold: Hold | None) -> Hold:
    if hold is None or hold.cause == "outage" or hold.is_over(new.since):
        return new
    return replace(hold, until=new.until) if new.until > hold.until else hold


def _take_probe(now: float, hold: Hold | None) -> Hold | None:
    """Only the runner that stores this may probe."""
    if hold is None or hold.cause == "pause" or hold.until > now:
        return hold
    return replace(hold, until=now + gap_after(hold.probes + 1), probes=hold.probes + 1)
