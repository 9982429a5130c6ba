"""Reading runners' samples over time: which of them to judge by, and what their trend says."""

import math
from collections.abc import Sequence

from duto.constraint.observation import Observed, has_work, on_hand
from duto.constraint.samples import Activity, Sample

WINDOW_SAMPLES = 6
LONG_WINDOW_SAMPLES = 60
SHORT_BACKLOG_SECONDS = 5
"""A queue that takes less than this to clear comes and goes by chance."""
HELD_UP = (Activity.BLOCKED, Activity.FAILING)


def until_dry(history: Sequence[Sample]) -> Sequence[Sample]:
    """A finished run is judged before it ran out of work."""
    loaded = [i for i, s in enumerate(history) if any(f.backlog for f in s.filters.values())]
    active = [i for i, sample in enumerate(history) if not sample.is_idle]
    if loaded and active[-1] - loaded[-1] < WINDOW_SAMPLES:
        return history[: loaded[-1] + 1]
    return history[: active[-1] + 1] if active else history


def since_outage(history: Sequence[Sample]) -> Sequence[Sample]:
    """What was measured across an outage of the broker describes only the outage."""
    for index in reversed(range(len(history))):
        if any(f.commits and f.commits.outages for f in history[index].filters.values()):
            return history[index + 1 :]
    return history


def latest_window(history: Sequence[Sample]) -> Sequence[Sample]:
    """The latest samples under one allocation."""
    window = list(history[-WINDOW_SAMPLES:])
    states = [_state(sample) for sample in window]
    start = max((i + 1 for i, state in enumerate(states) if state != states[-1]), default=0)
    # The first sample of a state may span the change to it.
    return window[start + 1 :] if start and len(window) - start > 1 else window[start:]


def _state(sample: Sample) -> object:
    return (
        [
            (f.workers, f.is_starting, f.share(Activity.PAUSED) > 0.5)
            for f in sample.filters.values()
            if not f.is_shared
        ],
        any(has_work(f) for f in sample.filters.values()),
    )


def keeps_up(observed: Observed, histories: Sequence[Sequence[Sample]]) -> bool:
    """A filter that is often idle also has busy spells, in which a short queue builds."""
    pace = observed.busy_slots / observed.profile.service if observed.profile else observed.rate
    if observed.totals.backlog > SHORT_BACKLOG_SECONDS * pace or not observed.shares:
        return False
    if observed.share(*HELD_UP) > 0.1:
        return False
    starved = seconds = 0.0
    for history in histories:
        parts = [s.filters.get(observed.spec.pipe) for s in history[-LONG_WINDOW_SAMPLES // 2 :]]
        for part in reversed(parts):
            if part is None or part.is_idle:
                break
            starved += part.time.get(Activity.STARVED, 0.0)
            seconds += sum(part.time.values())
    # Short batches keep a filter busy however few messages come.
    is_short_of_input = observed.spec.batch and observed.totals.backlog < observed.spec.batch
    return starved > 0.1 * seconds or bool(is_short_of_input)


def arrivals(
    pipes: list[str], histories: Sequence[Sequence[Sample]], now: float
) -> tuple[float, float]:
    """Messages a second and the relative error, over as long as that rate has been steady."""
    count = seconds = 0.0
    for span in (3, 10, 30, LONG_WINDOW_SAMPLES):
        samples = [s for history in histories for s in history if s.at > now - span + 0.5]
        more = sum(s.filters[pipe].consumed for s in samples for pipe in pipes if pipe in s.filters)
        # An idle runner stores no samples, so the gaps between them count too.
        has_older = any(history[0].at <= now - span + 0.5 for history in histories)
        longer = span if has_older else now - min(s.at - s.seconds for s in samples)
        expected = more / longer * seconds
        if abs(count - expected) > 3 * math.sqrt(expected) + expected / 2:
            break
        count, seconds = more, longer
    return count / seconds, 1 / math.sqrt(max(count, 1))


def is_growing(pipe: str, histories: Sequence[Sequence[Sample]]) -> bool:
    """Messages arrive at half of the pace at which they leave, or more."""
    consumed, fall = 0, 0.0
    for history in histories:
        parts = [s.filters[pipe] for s in history[-WINDOW_SAMPLES:] if pipe in s.filters]
        counts = [on_hand(part) for part in parts]
        if len(parts) < 3:
            continue
        if counts[-1] is None:
            return counts[1] is not None
        consumed += sum(part.consumed for part in parts[2:])
        fall = max(fall, math.inf if counts[1] is None else counts[1] - counts[-1])
    return consumed > 0 and fall < consumed / 2
