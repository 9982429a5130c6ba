"""Samples from some seconds and some runners, summed into one picture of the pipeline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from duto.constraint.samples import (
    BACKLOG_LIMIT,
    Activity,
    Ceiling,
    FilterSample,
    Profile,
    Sample,
    total,
)
from duto.model.plan import FilterSpec

_ASLEEP = FilterSample(is_shared=True)


@dataclass
class Observed:
    """One filter."""

    spec: FilterSpec
    totals: FilterSample
    workers: int = 0
    runners: int = 1
    rate: float = 0.0
    cores: float = 0.0
    """How many it kept busy."""
    busy_slots: float = 0.0
    profile: Profile | None = None
    ceiling: Ceiling | None = None
    committing: float = 0.0
    """The share of the time in which a commit was under way."""
    queued: float = 0.0
    """The share of samples at which messages waited for it."""
    shares: dict[Activity, float] = field(init=False)

    def __post_init__(self) -> None:
        seconds = sum(self.totals.time.values())
        self.shares = {activity: part / seconds for activity, part in self.totals.time.items()}

    def share(self, *activities: Activity) -> float:
        return sum([self.shares.get(activity, 0.0) for activity in activities])

    @property
    def has_work(self) -> bool:
        return has_work(self.totals)

    @property
    def deferred(self) -> float:
        """The share of its calls."""
        return self.totals.deferred / max(self.totals.deferred + self.totals.consumed, 1)

    @property
    def waits_for_turn(self) -> bool:
        """It shares workers, and its messages mostly waited while it had none."""
        return (
            self.totals.is_shared
            and self.queued > 0.5
            and self.busy_slots < 0.75
            and (
                self.share(Activity.BUSY, Activity.RESTARTING, Activity.BROKER) > 0.5
                or not self.shares
            )
        )


@dataclass
class Observation:
    filters: dict[str, Observed]
    """By pipe."""
    runners: int
    budget: int
    cores: float
    usable_cores: float
    runner_cores: float

    @property
    def places(self) -> int:
        """The budget, as a sum of filters' workers. One that takes turns needs none to itself."""
        return self.budget + sum(f.runners for f in self.filters.values() if f.totals.is_shared)

    @property
    def cores_in_use(self) -> float:
        return self.runner_cores + sum(observed.cores for observed in self.filters.values())


def has_work(sample: FilterSample) -> bool:
    """Whatever held the filter back, it was not a lack of input."""
    if not sample.time:
        return sample.backlog > 0
    if sample.share(Activity.PAUSED, Activity.BLOCKED) > 0.5 and not sample.backlog:
        return False
    return sample.share(Activity.STARVED) < 0.25


def on_hand(sample: FilterSample) -> int | None:
    """The messages in its pipe, or `None` if there were too many to count."""
    counted = sample.backlog + sample.in_flight + sample.delayed
    return None if sample.backlog >= BACKLOG_LIMIT else counted


def observe(
    windows: Sequence[Sequence[Sample]],
    specs: Iterable[FilterSpec],
    known: Mapping[str, Profile | None],
) -> Observation:
    """Each window is one runner's samples, oldest first. `known` is for filters that sleep."""
    filters = {}
    present = [{pipe for sample in window for pipe in sample.filters} for window in windows]
    for spec in specs:
        if serving := [w for w, pipes in zip(windows, present, strict=True) if spec.pipe in pipes]:
            filters[spec.pipe] = _observe_filter(spec, serving)
        elif spec.pipe in known:
            filters[spec.pipe] = Observed(spec, _ASLEEP, profile=known[spec.pipe])
    hosts = {window[-1].host: window for window in windows}.values()
    cores = sum(window[-1].cores for window in hosts)
    observation = Observation(
        filters,
        runners=len(windows),
        budget=sum(window[-1].budget for window in windows),
        cores=cores,
        usable_cores=cores,
        runner_cores=sum(sum(s.runner_cpu for s in w) / _seconds(w) for w in windows),
    )
    idle = sum(sum(s.idle_cpu for s in window) / _seconds(window) for window in hosts)
    # Other programs keep what they use, but a busy machine still yields a fair share.
    observation.usable_cores = min(cores, max(observation.cores_in_use + idle, cores / 2))
    return observation


def _seconds(window: Sequence[Sample]) -> float:
    return sum([sample.seconds for sample in window])


def _observe_filter(spec: FilterSpec, windows: Sequence[Sequence[Sample]]) -> Observed:
    series = [[sample.filters.get(spec.pipe, _ASLEEP) for sample in window] for window in windows]
    parts = [(total(each), _seconds(w)) for each, w in zip(series, windows, strict=True)]
    ceilings = [part.ceiling for part, _ in parts if part.ceiling]
    profiles = [
        (profile, each[-1].workers)
        for each in series
        if (profile := next((s.profile for s in reversed(each) if s.profile), None))
    ]
    totals = total([part for part, _ in parts]) if len(parts) > 1 else parts[0][0]
    totals.backlog = max(part.backlog for part, _ in parts)
    verdicts = [part.is_failing for part, _ in parts if part.is_failing or part.profile]
    totals.is_failing = any(verdicts) and sum(verdicts) > len(verdicts) / 2
    totals.scales = any(part.scales for part, _ in parts)
    # What one runner has found a dependency to do, it does to the others.
    everywhere = len(parts) / max(len(ceilings), 1)
    return Observed(
        spec,
        totals,
        workers=sum(part.workers for part, _ in parts),
        runners=len(parts),
        rate=sum(part.consumed / seconds for part, seconds in parts),
        cores=sum(part.cpu / seconds for part, seconds in parts),
        busy_slots=sum(part.time.get(Activity.BUSY, 0.0) / seconds for part, seconds in parts),
        profile=_blend(profiles),
        ceiling=Ceiling(
            round(sum(c.workers for c in ceilings) * everywhere),
            sum(c.rate for c in ceilings) * everywhere,
        )
        if ceilings
        else None,
        committing=max(part.commits.seconds / s if part.commits else 0.0 for part, s in parts),
        queued=max(sum([s.backlog > 0 for s in each]) / len(each) for each in series),
    )


def _blend(profiles: list[tuple[Profile, int]]) -> Profile | None:
    """Machines differ, so each runner's profile counts by the messages that it can pass."""
    if len(profiles) <= 1:
        return profiles[0][0] if profiles else None
    paces = [max(workers, 1) / profile.service for profile, workers in profiles]
    weighted = [(p, pace / sum(paces)) for (p, _), pace in zip(profiles, paces, strict=True)]
    pipes = {pipe for profile, _ in profiles for pipe in profile.outputs}
    means = {
        name: sum(getattr(p, name) * weight for p, weight in weighted)
        for name in ("service", "cpu", "restart", "cost", "failed", "deferred")
    }
    return Profile(
        outputs={
            pipe: sum(p.outputs.get(pipe, 0) * weight for p, weight in weighted) for pipe in pipes
        },
        error=sum((p.error * weight) ** 2 for p, weight in weighted) ** 0.5,
        **means,
    )
