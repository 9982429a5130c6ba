"""Past runs: their reports and, in a store's samples, the one that a question is about."""

import socket
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from duto.brokers.interface import Queue, Store
from duto.constraint.diagnosis import Diagnosis, diagnose
from duto.constraint.model import Limit
from duto.constraint.samples import JOURNAL, Sample
from duto.control.catalog import Catalog, RunnerNote, live_runners
from duto.model.plan import FilterSpec
from duto.model.reports import PREFIX, RunReport
from duto.system import clock

LOOK_BACK_SECONDS = 60
TOGETHER_SECONDS = 10
"""Runners that stopped working within this of each other were one run."""
SILENT_SECONDS = 4
"""A runner at work writes a sample each second. Its lease outlives it by far longer."""

_decode = msgspec.msgpack.Decoder(Sample).decode


class Stop(NamedTuple):
    """Why a filter handles nothing, as the store knows without any sample."""

    limit: Limit
    error: str | None = None
    cannot_start: bool = False
    last_served: Sample | None = None
    """The last sample of the runner that went."""


class Run(NamedTuple):
    """Of one pipeline."""

    histories: list[list[Sample]]
    """Each runner's samples, oldest first."""
    is_live: bool
    stops: Mapping[str, Stop] = {}
    """By pipe, upstream first."""
    silent: Sequence[Sample] = ()
    """The last sample of each runner that still has its lease, but has stopped reporting."""
    now: float = 0.0

    def diagnose(self, specs: Sequence[FilterSpec]) -> Diagnosis | None:
        heard = {pipe for history in self.histories for s in history for pipe in s.filters}
        if not self.stops and any(sample.filters.keys() - heard for sample in self.silent):
            return None
        stops = {pipe: stop.limit for pipe, stop in self.stops.items()}
        return diagnose(self.histories, specs, is_live=self.is_live, stops=stops, now=self.now)


def run_reports(store: Store) -> list[RunReport]:
    """Newest first."""
    # Before and after, so that a runner that starts or ends meanwhile is not taken for killed.
    live = {PREFIX + runner.id for runner in live_runners(store)}
    values = store.values([PREFIX])
    live |= {PREFIX + runner.id for runner in live_runners(store)}
    reports = []
    for name, value in values.items():
        reports.append(report := msgspec.json.decode(value.data, type=RunReport))
        if report.state == "running" and name not in live:
            report.state = "interrupted"
    return sorted(reports, key=lambda report: report.started_at, reverse=True)


def specs_by_pipeline(catalog: Catalog) -> dict[str, list[FilterSpec]]:
    """Upstream first."""
    found: dict[str, list[FilterSpec]] = {}
    for spec in catalog.topology.in_flow_order():
        found.setdefault(catalog.filters[spec.pipe].pipeline, []).append(spec)
    return dict(sorted(found.items()))


def latest_runs(catalog: Catalog, broker: Queue, *, however_old: bool = False) -> dict[str, Run]:
    """For each pipeline: that of its live runners, or else the last that did any work.

    Unless `however_old`, one that ended long before another pipeline's is not searched for.
    """
    if not isinstance(broker, Store):
        return {}
    pipelines, notes = specs_by_pipeline(catalog), live_runners(broker)
    histories = _recent_histories(broker, catalog, pipelines if however_old else ())
    now = _store_time([history[-1] for each in histories.values() for history in each.values()])
    runs = {}
    for name, specs in pipelines.items():
        runners = [note for note in notes if note.pipeline == name]
        live = {note.id for note in runners}
        run = _run(histories.get(name, {}), live, now)
        if stops := _stops(broker, catalog, specs, runners, run):
            serving = run.histories if run.is_live else _running(histories.get(name, {}), live)
            run = run._replace(histories=serving, stops=stops, is_live=bool(runners))
        runs[name] = run
    return runs


def _running(histories: Mapping[str, list[Sample]], live: Collection[str]) -> list[list[Sample]]:
    return [history for runner, history in histories.items() if runner in live]


def _run(histories: Mapping[str, list[Sample]], live: Collection[str], now: float) -> Run:
    running = _running(histories, live)
    if any(not sample.is_idle for history in running for sample in history):
        silent = [history[-1] for history in running if _is_silent(history, now)]
        return Run([h for h in running if h[-1] not in silent], True, {}, silent, now)
    spans = {
        runner: (busy[0].at - busy[0].seconds, busy[-1].at)
        for runner, history in histories.items()
        if (busy := [sample for sample in history if not sample.is_idle])
    }
    start, end = max(spans.values(), key=lambda span: span[1], default=(0, 0))
    since = max(start, end - TOGETHER_SECONDS)
    together = [histories[runner] for runner, span in spans.items() if span[1] > since]
    return Run(together, False, now=now)


def _is_silent(history: Sequence[Sample], now: float) -> bool:
    longest = max(sample.seconds for sample in history[-5:])  # Slow commits delay samples.
    return not history[-1].is_idle and now - history[-1].at > SILENT_SECONDS * max(1, longest)


def _store_time(latest: Sequence[Sample]) -> float:
    """At least. Only a runner on this host has compared this clock with the store's."""
    host = socket.gethostname()
    here = [sample for sample in latest if sample.host == host and sample.skew is not None]
    skews = [sample.skew or 0.0 for sample in sorted(here, key=lambda sample: sample.at)[-1:]]
    return max([0.0, *(sample.at for sample in latest), *(clock.wall() + skew for skew in skews)])


def _stops(
    store: Store, catalog: Catalog, specs: list[FilterSpec], runners: list[RunnerNote], run: Run
) -> dict[str, Stop]:
    if not runners and run.histories:
        return {}
    stops = {}
    for pipe in (spec.pipe for spec in specs):
        serving = [note for note in runners if pipe in note.workers]
        hold = catalog.holds.get(pipe)
        latest = [s.filters[pipe] for h in run.histories for s in h[-3:] if pipe in s.filters]
        if not serving:
            stops[pipe] = Stop(Limit.UNSERVED)
        elif pipe in catalog.paused:
            stops[pipe] = Stop(Limit.PAUSED)
        elif hold and not hold.is_over(max(run.now, clock.wall())):
            stops[pipe] = Stop(Limit.FAILING, hold.error)
        elif all(pipe in note.start_errors for note in serving) and not any(
            part.consumed or part.longest_call for part in latest
        ):
            stops[pipe] = Stop(Limit.FAILING, serving[0].start_errors[pipe], cannot_start=True)
    # Without messages to hold up, only a failure is worth telling of.
    here = [pipe for pipe in stops if pipe not in catalog.pipes or not catalog.pipes[pipe].url]
    for pipe, depth in store.depths(here).items() if here else ():
        if not depth.work and stops[pipe].limit is not Limit.FAILING:
            del stops[pipe]
    for pipe in [pipe for pipe, stop in stops.items() if stop.limit is Limit.UNSERVED][:1]:
        stops[pipe] = Stop(Limit.UNSERVED, last_served=_last_sample_of(store, pipe))
    return stops


def _last_sample_of(store: Store, pipe: str) -> Sample | None:
    name = msgspec.msgpack.encode(pipe)
    samples = (_decode(entry) for entry in store.journal(JOURNAL) if name in entry)
    return next((sample for sample in samples if pipe in sample.filters), None)


def _recent_histories(
    store: Store, catalog: Catalog, sought: Collection[str]
) -> dict[str, dict[str, list[Sample]]]:
    """By pipeline and runner, oldest first."""
    histories: dict[str, dict[str, list[Sample]]] = {}
    pipelines: dict[str, str] = {}
    last_work: dict[str, float] = {}
    for sample in map(_decode, store.journal(JOURNAL)):
        is_old = sample.at < min(last_work.values(), default=0) - LOOK_BACK_SECONDS
        if is_old and all(name in last_work for name in sought):
            break
        for pipe in sample.filters.keys() & catalog.filters.keys():
            pipelines.setdefault(sample.runner, catalog.filters[pipe].pipeline)
        if (name := pipelines.get(sample.runner)) is None:
            continue
        if not sample.is_idle:
            last_work.setdefault(name, sample.at)
        if sample.at >= last_work.get(name, 0) - LOOK_BACK_SECONDS:
            histories.setdefault(name, {}).setdefault(sample.runner, []).append(sample)
    return {name: {id: h[::-1] for id, h in each.items()} for name, each in histories.items()}
