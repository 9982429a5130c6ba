"""A pipeline's status and its explanation, read together."""

import math
import time
from collections.abc import Iterable, Mapping
from functools import partial

from msgspec import Struct

from duto.brokers import broker_class
from duto.brokers.interface import Store
from duto.constraint.observation import Observed
from duto.control.catalog import Catalog
from duto.control.explanation import Explanation, diagnose_all, explain_all, read_explanation
from duto.control.locator import Locator
from duto.control.runs import latest_runs
from duto.control.status import PipeStatus, Status, read_status
from duto.errors import UsageError
from duto.model.batches import PIPE_SUFFIX
from duto.model.plan import MAX_WORKERS

CLEARING_SECONDS = 60
"""Desired workers would clear a backlog in this time."""


class Overview(Struct, kw_only=True):
    read_at: float
    broker: str
    pipelines: list[str]
    status: Status
    explanation: Explanation | None
    """`None` on a broker that keeps no measurements."""
    scaled: dict[str, int]
    """What `duto scale` has set, by filter."""
    desired: dict[str, int]
    """Workers in all runners, by filter, whatever the budget and the cores allow."""


def read_overview(locator: Locator, more_pipes: Iterable[str] = ()) -> Overview:
    status = read_status(locator, more_pipes=more_pipes)
    catalog, broker = locator.call(Catalog), broker_class(locator.url)
    names = catalog.names()
    overview = Overview(
        read_at=time.time(),
        broker=broker.title,
        pipelines=sorted({recorded.pipeline for recorded in catalog.filters.values()}),
        status=status,
        explanation=None,
        scaled={names[pipe]: n for pipe, n in catalog.scaled.items() if pipe in names},
        desired={},
    )
    if not issubclass(broker, Store):
        return overview
    runs = locator.call(partial(latest_runs, catalog))
    diagnoses = diagnose_all(runs, catalog)
    overview.explanation = explain_all(runs, diagnoses, catalog, {})
    measured = {p: f for one in diagnoses.values() if one for p, f in one.model.filters.items()}
    for name, entry in status.filters.items():
        if entry.paused:
            overview.desired[name] = 0
        elif entry.pipe in status.pipes:
            pace = entry.recent.rate if entry.recent else 0.0
            depth = status.pipes[entry.pipe]
            observed = measured.get(
                entry.pipe if depth.batches is None else entry.pipe + PIPE_SUFFIX
            )
            overview.desired[name] = _desired(observed, pace, depth)
    return overview


def predict(locator: Locator, workers: Mapping[str, int]) -> Explanation:
    """What would come of these workers, by filter."""
    if not issubclass(broker := broker_class(locator.url), Store):
        raise UsageError(f"{broker.title} keeps no measurements, so nothing can be predicted.")
    return read_explanation(locator, workers)


def _desired(observed: Observed | None, pace: float, depth: PipeStatus) -> int:
    claimable = depth.ready - depth.held if depth.batches is None else depth.batches
    least = int(claimable + depth.in_flight + depth.delayed > 0)
    if observed is None or observed.profile is None:
        return least
    spec, profile = observed.spec, observed.profile
    if observed.totals.is_failing:  # More workers would only fail faster.
        return max(least, observed.workers)
    wanted = min(pace + claimable / CLEARING_SECONDS, (spec.rate or math.inf) / profile.cost)
    workers = math.ceil(wanted * (profile.service + profile.restart) / spec.concurrency)
    workers = min(workers, spec.useful_workers)
    return max(least, min(workers, observed.ceiling.workers if observed.ceiling else MAX_WORKERS))
