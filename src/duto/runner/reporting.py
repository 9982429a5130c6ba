"""Counting what a run does, for its report."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from duto.model import reports
from duto.model.bundle import Bundle
from duto.model.records import Claimed, Write
from duto.model.reports import FilterCounts, RunReport
from duto.system import clock

Counts = Counter[tuple[str, str]]
"""By a filter's name, and "entered" or a field of `FilterCounts`."""

REFRESH_SECONDS = 10.0
"""How often an idle run records its length."""


def count_entering(messages: Claimed) -> int:
    """Those that no filter made. A bundle has only such messages, or none."""
    total = 0
    for item in messages:
        first = item.first_envelope() if isinstance(item, Bundle) else item.envelope
        if first.id == first.trace:
            total += len(item) if isinstance(item, Bundle) else 1
    return total


class RunRecord:
    """A round stores the report together with the hops that it counts."""

    def __init__(self, id: str, pipeline: str, filters: Iterable[str]) -> None:
        self._name = reports.PREFIX + id
        self._pipeline = pipeline
        self._filters = list(filters)
        self._started_at = datetime.fromtimestamp(clock.wall(), UTC)
        self._began = clock.now()
        self._written_at: float | None = None
        self._committed: Counts = Counter()

    def add(self, committed: Counts) -> None:
        self._committed.update(committed)

    def writes(self, uncommitted: Counts, *, is_last: bool) -> list[Write]:
        is_due = self._written_at is None or clock.now() - self._written_at > REFRESH_SECONDS
        if not (uncommitted or is_last or is_due):
            return []
        self._written_at = clock.now()
        report = self._report(self._committed + uncommitted, is_finished=is_last)
        # The hook is for a subclass that users' code has put in place of `datetime`.
        data = msgspec.json.encode(report, enc_hook=lambda moment: moment.isoformat())
        return [Write(self._name, data, keep=reports.KEEP_SECONDS)]

    def final_report(self) -> RunReport:
        return self._report(self._committed, is_finished=True)

    def _report(self, counts: Counts, *, is_finished: bool) -> RunReport:
        return RunReport(
            started_at=self._started_at,
            seconds=round(clock.now() - self._began, 3),
            entered=sum(counts[name, "entered"] for name in self._filters),
            dead=sum(counts[name, "dead"] for name in self._filters),
            filters={
                name: FilterCounts(*(counts[name, kind] for kind in FilterCounts.__struct_fields__))
                for name in self._filters
            },
            pipeline=self._pipeline,
            state="finished" if is_finished else "running",
        )
