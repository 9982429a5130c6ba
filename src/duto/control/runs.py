"""Past runs: their reports and, in a store's samples, the one that a question is about."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from duto.brokers.interface import Queue, Store
from duto.constraint.diagnosis import Diagnosis, diagnose
from duto.constraint.samples import JOURNAL, Sample
from duto.control.catalog import live_runners
from duto.model.plan import FilterSpec
from duto.model.reports import PREFIX, RunReport

LOOK_BACK_SECONDS = 60
TOGETHER_SECONDS = 10
"""Runners that stopped working within this of each other were one run."""

_decode = msgspec.msgpack.Decoder(Sample).decode


class Run(NamedTuple):
    histories: list[list[Sample]]
    """Each runner's samples, oldest first."""
    is_live: bool

    def diagnose(self, specs: Sequence[FilterSpec]) -> Diagnosis | None:
        return diagnose(self.histories, specs, is_live=self.is_live)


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


def latest_run(broker: Queue) -> Run:
    """That of the live runners, or else the last that did any work."""
    if not isinstance(broker, Store):
        return Run([], is_live=False)
    live = {runner.id for runner in live_runners(broker)}
    histories = _recent_histories(map(_decode, broker.journal(JOURNAL)))
    running = [history for runner, history in histories.items() if runner in live]
    if any(not sample.is_idle for history in running for sample in history):
        return Run(running, is_live=True)
    spans = {
        runner: (busy[0].at - busy[0].seconds, busy[-1].at)
        for runner, history in histories.items()
        if (busy := [sample for sample in history if not sample.is_idle])
    }
    start, end = max(spans.values(), key=lambda span: span[1], default=(0, 0))
    since = max(start, end - TOGETHER_SECONDS)
    return Run([histories[runner] for runner, span in spans.items() if span[1] > since], False)


def _recent_histories(newest_first: Iterable[Sample]) -> dict[str, list[Sample]]:
    histories: dict[str, list[Sample]] = {}
    last_work = 0.0
    for sample in newest_first:
        if sample.at < last_work - LOOK_BACK_SECONDS:
            break
        if not sample.is_idle:
            last_work = max(last_work, sample.at)
        histories.setdefault(sample.runner, []).append(sample)
    return {runner: history[::-1] for runner, history in histories.items()}
