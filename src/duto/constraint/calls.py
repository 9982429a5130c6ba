"""Sums over a filter's calls, and the estimates and tests that they support."""

import math
from collections.abc import Mapping
from operator import add, sub
from typing import NamedTuple

from duto.constraint.samples import Activity, FilterSample, Profile, length_of
from duto.model.plan import FilterSpec

LONG_CALL_SECONDS = 0.05
PRIOR_VARIANCE = 0.5
"""Of a call's length, relative to its mean. It counts as one call, so a few alike prove little."""


class Calls(NamedTuple):
    """Every field adds up, so the sums for any stretch of time are a difference of two."""

    seconds: float = 0.0
    slot_seconds: float = 0.0
    busy: float = 0.0
    restarting: float = 0.0
    service: float = 0.0
    cpu: float = 0.0
    cpu_wait: float = 0.0
    consumed: float = 0.0
    dead: float = 0.0
    failed: float = 0.0
    deferred: float = 0.0
    cost: float = 0.0
    timed: float = 0.0
    """How many calls the next four sum over."""
    lengths: float = 0.0
    squares: float = 0.0
    logs: float = 0.0
    log_squares: float = 0.0
    sizes: float = 0.0
    size_squares: float = 0.0
    size_lengths: float = 0.0
    outputs: Mapping[str, float] = {}

    def plus(self, other: "Calls") -> "Calls":
        outputs = {**self.outputs}
        for pipe, sent in other.outputs.items():
            outputs[pipe] = outputs.get(pipe, 0) + sent
        return Calls._make([*map(add, self[:-1], other[:-1]), outputs])

    def minus(self, other: "Calls") -> "Calls":
        outputs = {pipe: sent - other.outputs.get(pipe, 0) for pipe, sent in self.outputs.items()}
        return Calls._make([*map(sub, self[:-1], other[:-1]), outputs])

    @property
    def attempts(self) -> float:
        return max(self.consumed - self.dead + self.failed + self.deferred, self.consumed)

    @property
    def busy_slots(self) -> float:
        return self.busy / self.seconds

    @property
    def is_saturated(self) -> bool:
        return self.busy + self.restarting > 0.8 * self.slot_seconds

    @property
    def log_mean(self) -> float:
        """Unlike the mean, it is not thrown by one call in a hundred that takes very long."""
        return self.logs / self.timed

    @property
    def log_scatter(self) -> float:
        return max(0.0, self.log_squares - self.logs**2 / self.timed)

    @property
    def error(self) -> float:
        """The relative standard error of the time that a finished message takes."""
        timed, variance = max(self.timed, 1), 0.0
        if self.lengths > 0:
            variance = max(0.0, self.squares * timed / self.lengths**2 - 1)
            # A short sample misses a long tail, of which the spread of its logarithms still warns.
            variance = max(
                variance, min(math.expm1(min(self.log_scatter / timed, 9)), 3 * variance)
            )
        repeats = 1 - self.consumed / self.attempts
        return math.sqrt((variance + PRIOR_VARIANCE / timed) / timed + repeats / self.consumed)

    def profile(self, spec: FilterSpec) -> Profile:
        """Some message must have been consumed."""
        count = self.consumed
        contended = self.service / count
        # Long calls straddle the window's ends, so their CPU is taken as a share of busy time.
        ended = self.service / self.busy if self.busy > 0 and contended > LONG_CALL_SECONDS else 1.0
        cpu = self.cpu * ended / count
        service = max(contended - self.cpu_wait * ended / count, min(cpu, contended), 1e-7)
        saving = self._saving_when_full(spec.batch) if spec.batch and not spec.seals else 1.0
        return Profile(
            service * saving,
            cpu * saving,
            {pipe: sent / count for pipe, sent in self.outputs.items() if sent},
            self.error,
            restart=self.restarting / count * saving,
            cost=(self.cost if self.cost > 0 else self.attempts) / count,
            failed=self.failed / self.attempts,
            deferred=self.deferred / self.attempts,
        )

    def _saving_when_full(self, full: int) -> float:
        """A filter that keeps up gets short batches, in which each message costs it more."""
        if self.sizes <= 0 or self.service <= 0:
            return 1.0
        size, length = self.sizes / self.timed, self.service / self.timed
        each = length / size
        spread = max(0.0, self.size_squares - self.sizes * size)
        together = self.size_lengths - self.sizes * length
        # Least squares, drawn toward half of the time being fixed while sizes have hardly varied.
        noise = max(0.0, self.squares - self.lengths**2 / self.timed) / self.timed + length**2 / 400
        doubt = noise / (0.3 * each) ** 2
        slope = min(max((together + doubt * each / 2) / (spread + doubt), 0.0), each)
        return (length + slope * (full - size)) / full / each


def calls_in(sample: FilterSample, seconds: float) -> Calls:
    busy = sample.time.get(Activity.BUSY, 0.0)
    # A crowded machine lengthens every call, which says nothing of the filter.
    own = max(1 - sample.cpu_wait / busy, 0.05) if busy else 1.0
    timed = lengths = squares = logs = log_squares = 0.0
    for index, count in sample.took.items():
        log = math.log(own * (length := length_of(index)))
        timed += count
        lengths += count * length
        squares += count * length**2
        logs += count * log
        log_squares += count * log**2
    return Calls(
        *(seconds, sum(sample.time.values()), busy, sample.time.get(Activity.RESTARTING, 0.0)),
        *(sample.service, sample.cpu, sample.cpu_wait, sample.consumed, sample.dead),
        *(sample.failed, sample.deferred, sample.cost, timed, lengths, squares, logs, log_squares),
        *(sample.batches or (0.0, 0.0, 0.0)),
        outputs=sample.outputs,
    )


class Change(NamedTuple):
    """The logarithm of a ratio, and its standard error."""

    size: float
    error: float

    def exceeds(self, ratio: float, errors: float) -> bool:
        return self.size - errors * self.error > math.log(ratio)

    def is_beyond(self, ratio: float, errors: float) -> bool:
        return abs(self.size) - errors * self.error > math.log(ratio)


_UNKNOWN = Change(0.0, math.inf)


def change_in_length(before: Calls, after: Calls) -> Change:
    """Of a typical call."""
    if not (before.timed and after.timed):
        return _UNKNOWN
    scatter = before.log_scatter + after.log_scatter + PRIOR_VARIANCE / 2
    pooled = scatter / max(before.timed + after.timed - 2, 1)
    variance = sum(
        max(pooled, side.log_scatter / side.timed) / side.timed for side in (before, after)
    )
    return Change(after.log_mean - before.log_mean, math.sqrt(variance))


def change_in_attempts(before: Calls, after: Calls) -> Change:
    """How many a finished message takes. The messages of a batch share one fate."""
    if not (before.attempts and after.attempts):
        return _UNKNOWN
    calls = [min(side.attempts, max(side.timed, 1)) for side in (before, after)]
    shares = [side.consumed / side.attempts for side in (before, after)]
    size = math.log((shares[0] + 0.5 / before.attempts) / (shares[1] + 0.5 / after.attempts))
    # On this scale, a share's error does not depend on the share.
    distance = 2 * abs(math.asin(math.sqrt(shares[0])) - math.asin(math.sqrt(shares[1])))
    return _change(size, distance, *calls)


def change_in_outputs(before: Calls, after: Calls) -> Change:
    """For each input, to the pipe where that is clearest."""
    changes = [_UNKNOWN]
    for pipe, sent in after.outputs.items() if before.consumed and after.consumed else ():
        then, now = before.outputs.get(pipe, 0) / before.consumed, sent / after.consumed
        if then != now:
            distance = 2 * abs(math.sqrt(then) - math.sqrt(now)) / math.sqrt(max(then, now, 1))
            size = math.log((now + then / 20) / (then + now / 20))
            changes.append(_change(size, distance, before.consumed, after.consumed))
    return max(changes, key=lambda change: abs(change.size) / change.error)


def _change(size: float, distance: float, before: float, after: float) -> Change:
    """`distance` is in standard deviations of one observation, of which each side has a count."""
    error = math.sqrt(1 / before + 1 / after)
    return Change(size, error * abs(size) / distance if distance and size else error)
