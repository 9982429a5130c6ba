"""Samples from some seconds and some runners, summed into one picture of the pipeline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from duto.constraint.samples import Activity, Ceiling, FilterSample, Profile, Sample, total
from duto.model.plan import FilterSpec


@dataclass
class Observed:
    """One filter."""

    spec: FilterSpec
    totals: FilterSample
    workers: int
    rate: float
    cores: float
    """How many it kept busy."""
    profile: Profile | None
    ceiling: Ceiling | None

    def share(self, *activities: Activity) -> float:
        return self.totals.share(*activities)

    @property
    def has_work(self) -> bool:
        return has_work(self.totals)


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
    def cores_in_use(self) -> float:
        return self.runner_cores + sum(observed.cores for observed in self.filters.values())


def has_work(sample: FilterSample) -> bool:
    """Whatever held the filter back, it was not a lack of input."""
    if sample.share(Activity.PAUSED, Activity.BLOCKED) > 0.5 and not sample.backlog:
        return False
    return any(sample.time.values()) and sample.share(Activity.STARVED) < 0.25


def observe(windows: Sequence[Sequence[Sample]], specs: Iterable[FilterSpec]) -> Observation:
    """Each window is one runner's samples, oldest first."""
    filters = {}
    for spec in specs:
        if serving := [window for window in windows if spec.pipe in window[-1].filters]:
            filters[spec.pipe] = _observe_filter(spec, serving)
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
    return sum(sample.seconds for sample in window)


def _observe_filter(spec: FilterSpec, windows: Sequence[Sequence[Sample]]) -> Observed:
    parts = [(total(s.filters[spec.pipe] for s in w), _seconds(w)) for w in windows]
    ceilings = [part.ceiling for part, _ in parts if part.ceiling]
    return Observed(
        spec,
        totals=total(part for part, _ in parts),
        workers=sum(part.workers for part, _ in parts),
        rate=sum(part.consumed / seconds for part, seconds in parts),
        cores=sum(part.cpu / seconds for part, seconds in parts),
        profile=_blend([(part.profile, part.workers) for part, _ in parts if part.profile]),
        ceiling=Ceiling(sum(c.workers for c in ceilings), sum(c.rate for c in ceilings))
        if len(ceilings) == len(parts)
        else None,
    )


def _blend(profiles: list[tuple[Profile, int]]) -> Profile | None:
    """Machines differ, so each runner's profile counts by the messages that it can pass."""
    if not profiles:
        return None
    paces = [max(workers, 1) / profile.service for profile, workers in profiles]
    weighted = [(p, pace / sum(paces)) for (p, _), pace in zip(profiles, paces, strict=True)]
    pipes = {pipe for profile, _ in profiles for pipe in profile.outputs}
    return Profile(
        sum(p.service * weight for p, weight in weighted),
        sum(p.cpu * weight for p, weight in weighted),
        {pipe: sum(p.outputs.get(pipe, 0) * weight for p, weight in weighted) for pipe in pipes},
        max(p.error for p, _ in weighted),
    )
