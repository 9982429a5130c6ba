"""Estimating what a message costs one filter in one runner, and whether its calls succeed."""

import math
from collections import deque

from duto.constraint.calls import (
    Calls,
    calls_in,
    change_in_attempts,
    change_in_length,
    change_in_outputs,
)
from duto.constraint.samples import Activity, FilterSample, Profile
from duto.constraint.trials import Trials
from duto.model.plan import FilterSpec

SPANS = (20, 60, 300)
"""An estimate covers the first of these numbers of samples that makes it precise."""
PRECISE = 0.015
ENOUGH_CALLS = 500
"""Fewer may all be alike only because the rare long one is not among them."""
SHIFT_SPANS = (1, 3, 9, 18)
SHIFT = 1.12
SHIFT_ERRORS = 4
LEAST_CALLS = 3
JUDGED_CALLS = 20
FAILING_SHARE = 0.8
FAILURES_IN_A_ROW = 10


class Profiler:
    def __init__(self, spec: FilterSpec) -> None:
        self.profile: Profile | None = None
        self.trials = Trials(spec)
        self._spec = spec
        self._sums = deque([Calls()], maxlen=SPANS[-1] + 1)
        """Running totals, since its costs last shifted."""
        self._outcomes: deque[tuple[float, float]] = deque(maxlen=JUDGED_CALLS)
        """Calls that failed and that finished, for the latest samples that had either."""
        self._workers = self._looks = 0
        self._changed_at = -math.inf

    def follow(self, sample: FilterSample, seconds: float, now: float) -> None:
        """Take a sample in, and write the current estimates on it."""
        calls = calls_in(sample, seconds)
        if sample.is_starting or self._workers not in (0, sample.workers):
            self._changed_at = now
        self._workers = sample.workers
        has_shifted = False
        if calls.attempts or sample.longest_call or calls.restarting:
            self._sums.append(self._sums[-1].plus(calls))
            has_shifted = self._forget_old_costs()
            self._estimate(sample)
        if not self._spans_change(now - seconds) and not (
            sample.commits and sample.commits.outages
        ):
            self.trials.follow(sample, calls, has_shifted, now)
        if sample.failed or sample.finished:
            each = max(1.0, calls.sizes / calls.timed) if calls.timed else 1.0  # In a batch.
            self._outcomes.append((sample.failed / each, sample.finished / each))
        sample.profile, sample.is_failing = self.profile, self._is_failing()
        sample.ceiling, sample.scales = self.trials.ceiling, self.trials.scales

    def _spans_change(self, began_at: float) -> bool:
        """Calls that began before a change of workers had settled describe neither side of it."""
        call = self.profile.service * (self._spec.batch or 1) if self.profile else 0.0
        return began_at < self._changed_at + (min(1.5 * call, 60) if call > 0.1 else 0) - 1e-9

    def _latest(self, samples: int) -> Calls:
        return self._sums[-1].minus(self._sums[max(0, len(self._sums) - 1 - samples)])

    def _forget_old_costs(self) -> bool:
        """Average over many samples while costs are steady, and over few once they shift."""
        sums = self._sums
        self._looks += 1
        for span in SHIFT_SPANS:
            if len(sums) <= span + 1 or self._looks % span:
                break
            older, newer = sums[-1 - span].minus(sums[0]), self._latest(span)
            if newer.timed >= LEAST_CALLS and _has_shifted(older, newer):
                while len(sums) > span + 1:
                    sums.popleft()
                return True
        return False

    def _estimate(self, sample: FilterSample) -> None:
        for span in SPANS:
            calls = self._latest(span)
            if span >= len(self._sums) - 1 or (calls.consumed and self._is_precise(calls)):
                break
        if calls.consumed:
            self.profile = calls.profile(self._spec)
        elif not calls.attempts and sample.longest_call:
            self.profile = self._lower_bound(sample)

    @staticmethod
    def _is_precise(calls: Calls) -> bool:
        rarest = min((n for n in calls.outputs.values() if 0 < n < calls.consumed), default=None)
        is_precise = calls.error < PRECISE and calls.timed >= ENOUGH_CALLS
        return is_precise and (rarest is None or rarest > PRECISE**-2)

    def _lower_bound(self, sample: FilterSample) -> Profile:
        """No call has ended, but a message costs at least what the oldest has taken so far."""
        busy = max(sample.time.get(Activity.BUSY, 0.0), 1e-9)
        on_cpu = sample.cpu / max(busy - sample.cpu_wait, sample.cpu, 1e-9)
        service = sample.longest_call / (self._spec.batch or 1)
        return Profile(service, service * on_cpu, self.profile.outputs if self.profile else {}, 1.0)

    def _is_failing(self) -> bool:
        failed = finished = 0.0
        for more_failed, more_finished in reversed(self._outcomes):
            failed, finished = failed + more_failed, finished + more_finished
            if failed + finished >= (JUDGED_CALLS if finished else FAILURES_IN_A_ROW):
                return failed >= FAILING_SHARE * (failed + finished)
        return failed >= LEAST_CALLS and finished <= failed / 10


def _has_shifted(older: Calls, newer: Calls) -> bool:
    tests = change_in_length, change_in_attempts, change_in_outputs
    return any(test(older, newer).is_beyond(SHIFT, SHIFT_ERRORS) for test in tests)
