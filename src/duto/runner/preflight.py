"""Refusing a run that cannot work, before anything is claimed."""

from duto.brokers import redact
from duto.brokers.interface import Feature
from duto.errors import UsageError
from duto.model.checks import check_number, check_whole
from duto.model.plan import MAX_WORKERS, FilterSpec, Plan, RunOptions
from duto.model.text import did_you_mean, listed
from duto.model.topology import Topology

LEAST_LEASE_SECONDS = 0.5


def check_options(plan: Plan, options: RunOptions) -> None:
    names = [spec.name for spec in plan.filters if not spec.seals]
    for name in options.only:
        if name not in names:
            raise UsageError(
                f"There is no filter {name!r} to run (known: {listed(names)})."
                + did_you_mean(name, names)
            )
    if options.workers is not None:
        check_whole("workers", options.workers, 1, MAX_WORKERS)
    check_number("grace", options.grace, zero=True)
    check_number("lease", options.lease, zero=False)
    if options.lease < LEAST_LEASE_SECONDS:
        raise UsageError(
            f"A lease of {options.lease:g} s would run out between renewals. "
            f"Use {LEAST_LEASE_SECONDS} or more."
        )


def check_brokers(plan: Plan) -> None:
    topology = Topology(plan.filters)
    for spec in plan.filters:
        _check_one_broker(plan, spec.to, f"The outputs of {spec.name!r} are committed together")
        if (spec.source or spec.pause_on) and not (home := plan.traits[plan.url]).is_store:
            raise UsageError(
                f"{spec.name} {'is a source' if spec.source else 'has pause_on'}, which needs a "
                f"store, but the pipeline is on {home.title}. Put it on SQLite, PostgreSQL or "
                f"Redis, with only its edge pipes on {home.title}."
            )
        if spec.seals and not plan.reads_store(spec):
            plan.traits[plan.url_of(spec.pipe)].require("collect", spec.pipe)
        for feature in _needs(spec):
            plan.traits[plan.url_of(spec.pipe)].require(feature, spec.pipe)
    for join in topology.joins:
        pipes = (str(join.of), *sorted(topology.region(join)))
        _check_one_broker(plan, pipes, f"The parts of join {join.name!r} are counted in one store")
    for pipe, options in plan.pipes.items():
        if options.capacity is not None:
            plan.traits[plan.url_of(pipe)].require(Feature.CAPACITY, pipe)


def _needs(spec: FilterSpec) -> set[Feature]:
    asked = {
        Feature.JOIN: spec.of,
        Feature.ORDERED: spec.ordered,
        Feature.RATE: spec.rate,
        Feature.LIMIT: spec.limit,
        Feature.FAIR: spec.fair,
    }
    return {feature for feature, is_asked in asked.items() if is_asked}


def _check_one_broker(plan: Plan, pipes: tuple[str, ...], reason: str) -> None:
    for pipe in pipes[1:]:
        if plan.url_of(pipe) != plan.url_of(pipes[0]):
            raise UsageError(
                f"{reason}, but {pipes[0]!r} is on {redact(plan.url_of(pipes[0]))} and {pipe!r} on "
                f"{redact(plan.url_of(pipe))}. Put them on one broker, and add a filter that "
                "passes messages on to the other."
            )
