"""`duto explain`."""

import textwrap
from collections.abc import Container
from typing import Annotated

import msgspec
import typer

from duto.cli.control import worker_count
from duto.cli.options import AsJson, Url, connect
from duto.cli.terminal import emit, table
from duto.control import explanation
from duto.control.measurements import Measurements
from duto.errors import UsageError
from duto.model.text import amount, duration, printable

_HEADINGS = "filter workers rate/s median p95 wait out/in busy cpu starved blocked"


def explain(
    what_if: Annotated[
        list[str] | None,
        typer.Option(metavar="FILTER=N", help="Predict N workers, in all runners. Repeatable."),
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Name the constraint of the current or last run, and what to do about it."""
    changes = {}
    for setting in what_if or ():
        name, separator, workers = setting.rpartition("=")
        if not separator:
            raise UsageError(f"--what-if takes FILTER=N, not {setting!r:.100}.")
        changes[name] = worker_count(workers)
    found = explanation.read_explanation(connect(url), changes)
    emit(msgspec.json.encode(found) if as_json else render(found))


def render(found: explanation.Explanation) -> str:
    if len(found.pipelines) > 1:
        each = found.pipelines.items()
        return "\n\n".join(f"Pipeline {printable(name)}\n{render(one)}" for name, one in each)
    lines = [textwrap.fill(printable(text), 100) for text in (found.summary, found.advice)]
    if found.filters:
        rows = [
            [marked(name, [found.constraint]), *_cells(measured)]
            for name, measured in found.filters.items()
        ]
        lines += ["", *table([_HEADINGS.split(), *rows])]
    return "\n".join(lines)


def marked(name: str, constraints: Container[str | None]) -> str:
    return f"{name} *" if name in constraints else name


def _cells(measured: Measurements) -> list[str]:
    times = measured.median, measured.p95, measured.wait
    shares = measured.busy, measured.cpu, measured.starved, measured.blocked
    return [
        str(measured.workers),
        amount(measured.rate),
        *("-" if seconds is None else duration(seconds) for seconds in times),
        "-" if measured.outputs_per_input is None else amount(measured.outputs_per_input),
        *(f"{share:.0%}" for share in shares),
    ]
