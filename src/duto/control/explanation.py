"""The constraint, its cause and its remedy, as a record and in plain words."""

from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from duto.brokers import traits_of
from duto.constraint.diagnosis import Diagnosis, diagnose, urgency
from duto.constraint.model import Limit
from duto.control.catalog import Catalog
from duto.control.locator import Locator
from duto.control.measurements import Measurements, measure
from duto.control.runs import Run, latest_runs, specs_by_pipeline
from duto.control.wording import Wording, silence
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
    margin: float | None = None
    """How far `predicted` may be out through chance in the measurements, as a share of it."""
    recommended: dict[str, int] = {}
    next: str | None = None
    """The filter that would be the constraint then."""
    error: str | None = None
    """With the limit `failing`: what the constraint's calls raise."""
    is_live: bool = False
    summary: str
    advice: str
    filters: dict[str, Measurements] = {}
    pipelines: dict[str, "Explanation"] = {}
    """By name. The rest is then of the one most in need, with all filters and their workers."""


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
    runs = locator.call(partial(latest_runs, catalog, however_old=True))
    return explain_all(runs, diagnose_all(runs, catalog), catalog, changes)


def diagnose_all(runs: Mapping[str, Run], catalog: Catalog) -> dict[str, Diagnosis | None]:
    """By pipeline, the one most in need first."""
    specs = specs_by_pipeline(catalog)
    found = {name: run.diagnose(specs[name]) for name, run in runs.items()}

    def need(name: str) -> tuple[bool, float, tuple[int, float]]:
        run = runs[name]
        ended_at = 0.0 if run.is_live else max((h[-1].at for h in run.histories), default=0.0)
        return not run.is_live, -ended_at, urgency(found[name])

    return {name: found[name] for name in sorted(found, key=need)}


def explain_all(
    runs: Mapping[str, Run],
    diagnoses: Mapping[str, Diagnosis | None],
    catalog: Catalog,
    what_if: Mapping[str, int],
) -> Explanation:
    specs, names = specs_by_pipeline(catalog), catalog.names()
    each, asked = {}, []
    for name, diagnosis in diagnoses.items():
        changes = {spec.pipe: what_if[spec.pipe] for spec in specs[name] if spec.pipe in what_if}
        each[name] = _explain(runs[name], diagnosis, specs[name], names, changes)
        asked += [name] if changes else []
    if not each:
        return explain(Run([], is_live=False), [], names)
    return replace(
        each[next(iter(asked or each))],
        recommended={name: n for one in each.values() for name, n in one.recommended.items()},
        filters={name: figures for one in each.values() for name, figures in one.filters.items()},
        pipelines=dict(sorted(each.items())),
    )


def explain(
    run: Run,
    specs: Sequence[FilterSpec],
    names: Mapping[str, str],
    what_if: Mapping[str, int] | None = None,
) -> Explanation:
    """Of one pipeline. `names` and `what_if` are by pipe."""
    return _explain(run, run.diagnose(specs), specs, names, what_if or {})


def declared_names(specs: Sequence[FilterSpec], names: Mapping[str, str]) -> dict[str, str]:
    """By pipe. To its user, the two halves of a `collect` are one filter."""
    return {
        spec.pipe: names.get(spec.to[0] if spec.seals else spec.pipe, spec.declared_name)
        for spec in specs
    }


def _explain(
    run: Run,
    diagnosis: Diagnosis | None,
    specs: Sequence[FilterSpec],
    names: Mapping[str, str],
    what_if: Mapping[str, int],
) -> Explanation:
    if diagnosis is None:
        return Explanation(
            is_live=run.is_live,
            summary=silence(run) or "There is too little data to name a constraint.",
            advice="It may have died, or be waiting for the broker. Ask again in a few seconds."
            if run.silent
            else "Let a runner work through some seconds' worth of messages, then ask again.",
        )
    names = declared_names(specs, names)
    loaded = None
    if run.is_live and diagnosis.cause.limit is Limit.INPUT and _has_run_dry(run, diagnosis):
        loaded = diagnose(run.histories, specs, is_live=False)
        if loaded and (loaded.cause.limit is Limit.INPUT or loaded.is_stopped):
            loaded = None
    explanation = _describe(diagnosis, names, run)
    if loaded is not None:
        explanation.advice += " " + Wording(loaded, names, run).while_loaded()
    if what_if:
        _predict(explanation, loaded or diagnosis, names, run, what_if)
    return explanation


def _has_run_dry(run: Run, diagnosis: Diagnosis) -> bool:
    lasts = [history[-1] for history in run.histories]
    is_over = not diagnosis.throughput or run.now > max(last.at for last in lasts) + 2
    return is_over and all(last.is_idle for last in lasts)


def _describe(diagnosis: Diagnosis, names: Mapping[str, str], run: Run) -> Explanation:
    wording = Wording(diagnosis, names, run)
    recommended = diagnosis.recommend()
    following = diagnosis.next_bound(recommended)
    shown = {pipe: seen for pipe, seen in diagnosis.model.filters.items() if not seen.spec.seals}
    return Explanation(
        constraint=names.get(diagnosis.cause.pipe or ""),
        limit=diagnosis.cause.limit,
        throughput=diagnosis.throughput,
        predicted=diagnosis.predict(recommended),
        margin=diagnosis.margin(recommended),
        recommended={names[pipe]: recommended[pipe] for pipe in shown},
        next=names.get(following.pipe or "") if following else None,
        error=wording.error if diagnosis.cause.limit is Limit.FAILING else None,
        is_live=run.is_live,
        summary=wording.summary(),
        advice=f"{wording.advice(recommended)} {silence(run)}".rstrip(),
        filters={names[pipe]: measure(seen) for pipe, seen in shown.items()},
    )


def _predict(
    explanation: Explanation,
    diagnosis: Diagnosis,
    names: Mapping[str, str],
    run: Run,
    what_if: Mapping[str, int],
) -> None:
    for pipe in what_if:
        if pipe not in diagnosis.model.filters:
            raise UsageError(
                f"{names[pipe]} did not run, so nothing is known of it. Run it, then ask again."
            )
    workers = diagnosis.model.workers | dict(what_if)
    bounds = diagnosis.bounds(workers)
    explanation.predicted = diagnosis.predict(workers)
    explanation.margin = diagnosis.margin(workers)
    explanation.next = names.get(bounds[0].pipe or "") if bounds else None
    explanation.advice = Wording(diagnosis, names, run).what_if(what_if)
