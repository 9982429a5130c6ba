"""Estimating what a message costs a filter, and where more workers stop helping."""

import math
from collections import deque
from typing import NamedTuple

from duto.constraint.samples import Activity, Ceiling, FilterSample, Profile, total, variation
from duto.model.plan import FilterSpec

RECENT_SAMPLES = 2
STEADY_SAMPLES = 10
ENOUGH_MESSAGES = 30
LONG_CALL_SECONDS = 0.05
CEILING_SECONDS = 300
"""A dependency may recover, so after this long more workers are tried again."""


class _Point(NamedTuple):
    """How a filter did with one number of workers."""

    workers: int
    busy_workers: float
    profile: Profile

    @property
    def pace(self) -> float:
        return self.busy_workers / self.profile.service


class Profiler:
    """Follows one filter in one runner."""

    def __init__(self, spec: FilterSpec) -> None:
        self._spec = spec
        self._history: deque[FilterSample] = deque(maxlen=120)
        self._workers = 0
        self._profile: Profile | None = None
        self._now: _Point | None = None
        self._before: _Point | None = None
        self._ceiling: Ceiling | None = None
        self._ceiling_at = 0.0
        self._ceiling_service: float | None = None

    def follow(self, sample: FilterSample, now: float) -> None:
        """Take a sample in, and write the current estimates on it."""
        if sample.workers != self._workers or sample.is_starting:
            # A sample that spans a change describes neither side of it.
            spans_change = self._workers > 0
            self._workers = sample.workers
            self._before, self._now = self._now or self._before, None
            self._history.clear()
            if not spans_change or self._profile is None:
                self._learn(sample, now)
        else:
            self._learn(sample, now)
        sample.profile, sample.ceiling = self._profile, self._ceiling

    def _learn(self, sample: FilterSample, now: float) -> None:
        if self._ceiling and now - self._ceiling_at > CEILING_SECONDS:
            self._ceiling = None
        if not (sample.consumed or sample.service or sample.longest_call):
            return
        self._history.append(sample)
        self._forget_old_costs()
        window = total(self._history)
        if not window.consumed:
            if self._profile is None or window.longest_call > 2 * self._profile.service:
                self._profile = self._lower_bound(window)
            return
        self._profile = self._estimate(window)
        if len(self._history) >= RECENT_SAMPLES or self._before is None:
            self._now = _Point(
                sample.workers, window.share(Activity.BUSY) * sample.workers, self._profile
            )
            self._judge_change(self._now, now)

    def _forget_old_costs(self) -> None:
        """Average over many samples while costs are steady, and over few once they shift."""
        history = self._history
        while len(history) > STEADY_SAMPLES and (
            sum(sample.consumed for sample in history) - history[0].consumed >= ENOUGH_MESSAGES
        ):
            history.popleft()
        samples = list(history)
        older, latest = total(samples[:-1]), samples[-1]
        if older.consumed and latest.consumed:
            then, now = self._estimate(older), self._estimate(latest)
            noise = max(now.error, then.error * math.sqrt(older.consumed / latest.consumed))
            if abs(math.log(now.service / then.service)) > 0.2 + 3 * noise:
                history.clear()
                history.append(latest)

    def _estimate(self, window: FilterSample) -> Profile:
        count = window.consumed
        contended = window.service / count
        # Long calls straddle the window's ends, so their CPU is taken as a share of busy time.
        busy = window.time.get(Activity.BUSY, 0.0)
        finished = window.service / busy if busy and contended > LONG_CALL_SECONDS else 1.0
        cpu = window.cpu * finished / count
        service = max(contended - window.cpu_wait * finished / count, min(cpu, contended), 1e-7)
        outputs = {pipe: sent / count for pipe, sent in window.outputs.items()}
        return Profile(service, cpu, outputs, variation(window.took) / math.sqrt(count))

    def _lower_bound(self, window: FilterSample) -> Profile:
        """No call has ended, but a message costs at least what the oldest has taken so far."""
        busy = max(window.time[Activity.BUSY], 1e-9)
        on_cpu = window.cpu / max(busy - window.cpu_wait, window.cpu, 1e-9)
        service = max(window.longest_call, window.service, 1e-7) / (self._spec.batch or 1)
        return Profile(service, service * on_cpu, self._profile.outputs if self._profile else {})

    def _judge_change(self, point: _Point, now: float) -> None:
        before, self._before = self._before, None
        slots = self._spec.concurrency
        if before is not None and point.busy_workers > 1.2 * before.busy_workers:
            slowdown = point.profile.service / before.profile.service
            if slowdown > 1.25 + 2 * (point.profile.error + before.profile.error):
                useful = max(before.workers, math.ceil(point.busy_workers / slowdown - 0.15))
                self._set_ceiling(Ceiling(useful, point.pace * slots), now)
        elif before is not None and self._ceiling and point.workers < before.workers:
            is_saturated = point.busy_workers > 0.8 * point.workers
            if is_saturated and point.pace < 0.9 * before.pace:
                # Undoing the step cost throughput, so those workers had helped after all.
                unchanged = point.profile.service > 0.9 * before.profile.service
                self._set_ceiling(
                    None if unchanged else Ceiling(before.workers, before.pace * slots), now
                )
        elif self._ceiling and point.workers == self._ceiling.workers:
            self._ceiling_service = self._ceiling_service or point.profile.service
            if (
                abs(math.log(point.profile.service / self._ceiling_service))
                > 0.3 + 3 * point.profile.error
            ):
                self._ceiling = None

    def _set_ceiling(self, ceiling: Ceiling | None, now: float) -> None:
        self._ceiling, self._ceiling_at, self._ceiling_service = ceiling, now, None
