"""The constraint, its cause and its remedy, as a record and in plain words."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from duto.brokers import traits_of
from duto.constraint.diagnosis import Diagnosis, diagnose
from duto.constraint.model import Limit
from duto.control.catalog import Catalog
from duto.control.locator import Locator
from duto.control.measurements import Measurements, measure
from duto.control.runs import Run, latest_run
from duto.control.wording import Wording
from duto.errors import UsageError
from duto.model.checks import check_whole
from duto.model.plan import MAX_WORKERS, FilterSpec


class Explanation(Struct, kw_only=True):
    """Rates are steady-state through the whole chain, in entering messages a second."""

    constraint: str | None = None
    limit: Limit = Limit.UNKNOWN
    throughput: float | None = None
    predicted: float | None = None
    """With the what-if's workers, or else with those recommended."""
    recommended: dict[str, int] = {}
    next: str | None = None
    """The filter that would be the constraint then."""
    error: str | None = None
    """With the limit `failing`: what the constraint's calls raise."""
    is_live: bool = False
    summary: str
    advice: str
    filters: dict[str, Measurements] = {}


def read_explanation(locator: Locator, what_if: Mapping[str, int]) -> Explanation:
    """Of the current or last run. `what_if` is by a filter's name."""
    if not (traits := traits_of(locator.url)).is_store:
        raise UsageError(
            f"{traits.title} keeps no measurements, so explain needs a store: SQLite, PostgreSQL "
            "or Redis. The runner's log, and the end of a --drain, name the constraint."
        )
    catalog = locator.call(Catalog)
    for workers in what_if.values():
        check_whole("Workers", workers, 1, MAX_WORKERS)
    changes = {catalog.pipe_of(name): workers for name, workers in what_if.items()}
    specs = catalog.topology.in_flow_order()
    return explain(locator.call(latest_run), specs, catalog.names(), changes)


def explain(
    run: Run,
    specs: Sequence[FilterSpec],
    names: Mapping[str, str],
    what_if: Mapping[str, int] | None = None,
) -> Explanation:
    """`names` and `what_if` are by pipe."""
    diagnosis = run.diagnose(specs)
    loaded = None
    if run.is_live and (diagnosis is None or diagnosis.cause.limit is Limit.INPUT):
        loaded = diagnose(run.histories, specs, is_live=False)
        if loaded and loaded.cause.limit is Limit.INPUT:
            loaded = None
    if diagnosis is None:
        return Explanation(
            is_live=run.is_live,
            summary="There is too little data to name a constraint.",
            advice="Let a runner work through some seconds' worth of messages, then ask again.",
        )
    explanation = _describe(diagnosis, names, run.is_live)
    if loaded is not None:
        explanation.advice += " " + Wording(loaded, names, is_live=False).while_loaded()
    if what_if:
        _predict(explanation, loaded or diagnosis, names, what_if)
    return explanation


def _describe(diagnosis: Diagnosis, names: Mapping[str, str], is_live: bool) -> Explanation:
    wording = Wording(diagnosis, names, is_live=is_live)
    recommended = diagnosis.recommend()
    following = diagnosis.next_bound(recommended)
    cause = diagnosis.cause
    is_failing = cause.limit is Limit.FAILING
    return Explanation(
        constraint=names.get(diagnosis.cause.pipe or ""),
        limit=diagnosis.cause.limit,
        throughput=diagnosis.throughput,
        predicted=diagnosis.predict(recommended),
        recommended={names[pipe]: workers for pipe, workers in recommended.items()},
        next=names.get(following.pipe or "") if following else None,
        error=diagnosis.model.filters[str(cause.pipe)].totals.error if is_failing else None,
        is_live=is_live,
        summary=wording.summary(),
        advice=wording.advice(recommended),
        filters={names[pipe]: measure(seen) for pipe, seen in diagnosis.model.filters.items()},
    )


def _predict(
    explanation: Explanation,
    diagnosis: Diagnosis,
    names: Mapping[str, str],
    what_if: Mapping[str, int],
) -> None:
    for pipe in what_if:
        if pipe not in diagnosis.model.filters:
            raise UsageError(
                f"{names[pipe]} did not run, so nothing is known of it. Run it, then ask again."
            )
    workers = diagnosis.model.workers | dict(what_if)
    bounds = diagnosis.model.bounds(workers)
    explanation.predicted = diagnosis.predict(workers)
    explanation.next = names.get(bounds[0].pipe or "") if bounds else None
    explanation.advice = Wording(diagnosis, names, is_live=explanation.is_live).what_if(what_if)
