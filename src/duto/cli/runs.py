"""`duto runs`."""

import msgspec

from duto.brokers.interface import Queue, Store
from duto.cli.options import AsJson, Url, connect
from duto.cli.terminal import emit, say, table
from duto.control.runs import run_reports
from duto.errors import UsageError
from duto.model.reports import RunReport
from duto.model.text import duration


def runs(as_json: AsJson = False, url: Url = None) -> None:
    """List the runs of the last 30 days, newest first."""
    reports = connect(url).call(_read)
    if as_json:
        for report in reports:
            emit(msgspec.json.encode(report))
    elif reports:
        headings = ["started", "pipeline", "state", "took", "entered", "filter"]
        rows = [row for report in reports for row in _rows(report)]
        emit("\n".join(table([[*headings, "done", "retried", "dead"], *rows], left=6)))
    else:
        say("No run is recorded.")


def _read(broker: Queue) -> list[RunReport]:
    if not isinstance(broker, Store):
        raise UsageError(
            f"{broker.title} keeps no record of runs. That needs SQLite, PostgreSQL or Redis."
        )
    return run_reports(broker)


def _rows(report: RunReport) -> list[list[str]]:
    """One for each filter. Only the first has what is about the whole run."""
    rows = []
    about = [f"{report.started_at.astimezone():%F %T}", report.pipeline, report.state]
    about += [duration(report.seconds), f"{report.entered:,}"]
    for name, counts in report.filters.items():
        figures = [f"{count:,}" for count in msgspec.structs.astuple(counts)]
        rows.append([*about, name, *figures])
        about = [""] * len(about)
    return rows
