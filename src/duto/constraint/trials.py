"""Learning from each change of a filter's workers whether more of them finish more messages."""

import math
from typing import NamedTuple

from duto.constraint.calls import Calls, Change, change_in_attempts, change_in_length
from duto.constraint.samples import Ceiling, FilterSample
from duto.model.plan import FilterSpec

SLOWER = 1.15
"""Calls that are this much slower, with more workers, are queueing for something."""
SURE = 3
"""Standard errors."""
MANY_DEFERRED = 0.2
ENOUGH_CALLS = 8
ENOUGH_MESSAGES = 15
LEVELS_KEPT = 3
EVIDENCE_SECONDS = 45
CEILING_SECONDS = 300
"""A dependency may recover, so after this long more workers are tried again."""


class _Level(NamedTuple):
    """How a filter did with one number of workers."""

    workers: int
    calls: Calls
    ended_at: float = math.inf


class _Finding(NamedTuple):
    """A ceiling, and the two levels that showed it."""

    ceiling: Ceiling
    baseline: _Level
    crowded: _Level
    found_at: float
    was_raised: bool = False


class Trials:
    def __init__(self, spec: FilterSpec) -> None:
        self.scales = False
        self._spec = spec
        self._runners = 1
        self._level = _Level(0, Calls())
        self._earlier: list[_Level] = []
        self._finding: _Finding | None = None

    @property
    def ceiling(self) -> Ceiling | None:
        return self._finding.ceiling if self._finding else None

    @property
    def most_workers(self) -> float:
        """Each call that a service turns away burdens it, so that is probed in doublings."""
        workers, calls, _ = self._level
        if self.ceiling:
            return self.ceiling.workers
        if not _defers_many(calls):
            return math.inf
        has_baseline = calls.consumed >= ENOUGH_MESSAGES
        is_on_trial = not self.scales and any(level.workers < workers for level in self._earlier)
        return 2 * workers if has_baseline and not is_on_trial else workers

    @property
    def lacks_baseline(self) -> bool:
        """A few more seconds would give enough calls to judge its first growth against."""
        calls = self._level.calls
        return not self._earlier and calls.timed < 2 * ENOUGH_CALLS and calls.seconds < 3.5

    def follow(self, sample: FilterSample, calls: Calls, has_shifted: bool, now: float) -> None:
        level, workers, self._runners = self._level, sample.workers, sample.runners
        if workers != level.workers:
            if level.workers and level.calls.consumed:
                self._earlier = [*self._earlier, level._replace(ended_at=now)][-LEVELS_KEPT:]
            level = _Level(workers, Calls())
            self.scales &= workers < self._level.workers
        elif has_shifted and self._differs(level.calls, calls):
            # With the same workers, so the cause lies elsewhere, and what was learned is void.
            level, self._earlier = _Level(workers, Calls()), []
            if self._runners == 1:  # Or else it may be that another changed its workers.
                self._finding = None
        if calls.busy or calls.attempts:
            level = level._replace(calls=level.calls.plus(calls))
        self._level = level
        patience = EVIDENCE_SECONDS if level.calls.timed > ENOUGH_MESSAGES else math.inf
        self._earlier = [each for each in self._earlier if now - each.ended_at < patience]
        if self._finding and now - self._finding.found_at > CEILING_SECONDS:
            self._finding = None
        # A filter that shares workers may have made its calls, and have none by the sample's end.
        has_calls = level.calls.consumed and level.calls.busy and level.calls.seconds > 1.5
        if not (workers and has_calls):
            return
        if self._finding is None:
            self._finding = self._look(now)
        elif (checked := self._check(self._finding)) is None:
            self._finding, self._earlier = None, []
        else:
            self._finding = checked

    def _differs(self, level: Calls, latest: Calls) -> bool:
        """A change of workers may also look like a shift, a few samples after it."""
        if level.seconds < 2.5:
            return False
        if self.ceiling and latest.deferred:
            return False  # Refusals come and go with a service's allowance.
        return level.seconds > 20 or change_in_length(level, latest).is_beyond(SLOWER, SURE)

    def _look(self, now: float) -> _Finding | None:
        for before in self._earlier:
            if before.workers < self._level.workers and (ceiling := self._compare(before, SURE)):
                return _Finding(ceiling, before, self._level, now)
        return None

    def _compare(self, before: _Level, errors: float) -> Ceiling | None:
        workers, calls, _ = self._level
        if _defers_many(calls):
            return self._compare_refusals(before, errors)
        if not (
            calls.is_saturated
            and calls.timed >= ENOUGH_CALLS
            and calls.busy_slots > SLOWER * before.calls.busy_slots
            and change_in_length(before.calls, calls).exceeds(SLOWER**0.5, errors)
        ):
            return None
        then, now = before.calls.profile(self._spec), calls.profile(self._spec)
        # A call's own CPU time also grows on a full machine, and that is another limit.
        if (now.service - now.cpu) - (then.service - then.cpu) < (SLOWER - 1) * then.service:
            return None
        rate = calls.busy_slots / now.service
        useful = self._workers_for(rate, then.service * (1 + then.error / 2))
        return Ceiling(min(max(before.workers, useful), workers), rate)

    def _compare_refusals(self, before: _Level, errors: float) -> Ceiling | None:
        workers, calls, _ = self._level
        more = change_in_attempts(before.calls, calls)
        if self.scales or not more.exceeds(SLOWER, errors):
            is_no_worse = more.size + more.error < 0.7 * math.log(workers / before.workers)
            self.scales |= is_no_worse and calls.is_saturated and calls.consumed >= ENOUGH_MESSAGES
            return None
        rate, useful = calls.consumed / calls.seconds, before.workers
        if not _defers_many(before.calls):
            # A worker that is only just needed would spend its time on being refused.
            useful = self._workers_for(0.94 * rate, before.calls.profile(self._spec).service)
        return Ceiling(min(max(before.workers, useful), workers), rate)

    def _check(self, finding: _Finding) -> _Finding | None:
        """Taking workers away is a second experiment, which can prove the first one wrong."""
        ceiling, baseline, crowded, *_ = finding
        workers, calls, _ = self._level
        if not calls.is_saturated:
            return finding
        if workers >= crowded.workers:
            if not (finding.was_raised or self._compare(baseline, SURE / 3)):
                return None
            pace = calls.busy_slots / calls.profile(self._spec).service
            return finding._replace(ceiling=Ceiling(ceiling.workers, pace), crowded=self._level)
        is_refused = _defers_many(crowded.calls)
        relief = (change_in_attempts if is_refused else change_in_length)(calls, crowded.calls)
        # Other runners' calls may still be in the queue.
        expected = -math.log(1 - (1 - workers / crowded.workers) / self._runners)
        if relief.size + 2 * relief.error < min(expected / 3, 0.15):
            return None
        is_retrial = workers <= baseline.workers and calls.timed > 2 * baseline.calls.timed + 30
        if is_retrial and not relief.exceeds(1, 2):
            return None
        if workers != ceiling.workers:
            return finding
        if _defers_many(calls):
            is_sure = calls.consumed >= 3 * ENOUGH_MESSAGES and not finding.was_raised
            lower = is_sure and workers > baseline.workers and self._compare(baseline, SURE)
            return finding._replace(ceiling=lower or ceiling)
        return self._adjust(finding, relief)

    def _adjust(self, finding: _Finding, relief: Change) -> _Finding | None:
        """It has the workers that its ceiling allows, which may prove too few or too many."""
        ceiling, baseline, crowded, *_ = finding
        workers, calls, _ = self._level
        now = calls.profile(self._spec)
        pace = calls.busy_slots / now.service
        slower = change_in_length(baseline.calls, calls)
        # Slower than at first, yet no quicker for the cut, they may just have become dearer.
        still_queues = workers > baseline.workers and slower.exceeds(1.05, 1)
        still_queues &= relief.exceeds(1, 2)
        shortfall = 0.08 if _defers_many(crowded.calls) else 0.03
        if still_queues:
            # What one runner then gained by more workers, the others would lose.
            noise = 2 * math.hypot(now.error, crowded.calls.error)
            shortfall += noise if self._runners == 1 else math.inf
        useful = self._workers_for(ceiling.rate, now.service)
        if workers < useful and pace < (1 - shortfall) * ceiling.rate:
            if useful >= crowded.workers and not relief.exceeds(1, 2):
                return None
            raised = Ceiling(min(useful, crowded.workers), ceiling.rate)
            return finding._replace(ceiling=raised, was_raised=True)
        if still_queues and calls.timed > ENOUGH_MESSAGES:
            may_lower = not finding.was_raised and (self._runners > 1 or pace > 0.9 * ceiling.rate)
            lower = self._compare(baseline, SURE) if may_lower else None
            ceiling = lower or Ceiling(workers, pace)
        elif now.error < crowded.calls.error and pace > ceiling.rate:
            ceiling = Ceiling(workers, pace)
        return finding._replace(ceiling=ceiling)

    def _workers_for(self, rate: float, service: float) -> int:
        return math.ceil(1.02 * rate * service / self._spec.concurrency)


def _defers_many(calls: Calls) -> bool:
    return calls.deferred > MANY_DEFERRED * calls.attempts
