"""`duto job`."""

from dataclasses import asdict
from typing import Annotated

import msgspec
from typer import Argument, Exit, Option

from duto.api.job import Job
from duto.cli.bodies import Shown, shown
from duto.cli.options import HAS_DEAD_LETTERS, AsJson, Url, connect
from duto.cli.terminal import emit, say, table
from duto.control import jobs
from duto.control.inventory import find_jobs
from duto.control.locator import Locator
from duto.errors import UsageError
from duto.model.envelope import BYTES
from duto.model.jobs import JobRecord, depth_first
from duto.model.text import amount, counted, one_line

RESULTS_SHOWN = 20


def job(
    id: Annotated[str | None, Argument(metavar="[ID]")] = None,
    wait: Annotated[
        bool, Option("--wait", help="Wait for its end. Exits 3 if it gave no result.")
    ] = False,
    cancel: Annotated[bool, Option("--cancel", help="Cancel it.")] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show a job's status and its results. With no ID, list the jobs that can be found."""
    if wait and cancel:
        raise UsageError("Give --wait or --cancel, not both.")
    locator = connect(url)
    if id is None:
        if wait or cancel:
            raise UsageError("Give the job's ID. `duto job` alone lists them.")
        _list(locator, as_json=as_json)
        return
    store = jobs.find(locator, id)
    if cancel and not Job(id, store).cancel():
        say("It had already ended.")
    record = (wait and Job(id, store)._wait(None)) or store.require(id, with_replies=True)
    results = _results(locator, record)
    if as_json:
        bodies = [result.as_json for result in results] if record.state == "done" else None
        emit(msgspec.json.encode(asdict(jobs.status_of(record)) | {"results": bodies}))
    else:
        emit("\n".join(_lines(record, results)))
    if wait and record.state != "done":
        raise Exit(HAS_DEAD_LETTERS)


def _list(locator: Locator, *, as_json: bool) -> None:
    *_, found = find_jobs(locator)
    if as_json:
        for one in found.jobs:
            emit(msgspec.json.encode(one))
    elif found.jobs:
        rows = [[one.id, one.state, f"{one.pending:,}"] for one in found.jobs]
        emit("\n".join(table([["job", "state", "pending"], *rows], left=2)))
    say(
        f"Found {counted(len(found.jobs), 'job')} by recent hops and the first messages of each "
        "pipe. There may be others."
    )


def _results(locator: Locator, record: JobRecord) -> list[Shown]:
    if not (record.replies and (groups := record.replies[0].groups)):
        return []
    location = locator.locate(groups[0].join)
    return [
        shown(location.with_body(reply), location.options.format)
        for reply in depth_first(record.replies)
    ]


def _lines(record: JobRecord, results: list[Shown]) -> list[str]:
    status = jobs.status_of(record)
    lines = [f"state:    {status.state}"]
    if status.pending:
        lines.append(f"pending:  {counted(status.pending, 'message')}")
    if status.progress:
        done, total = status.progress
        lines.append(f"progress: {amount(done)}" + (f" of {amount(total)}" if total else ""))
    if status.state == "failed":
        lines.append(f"error:    {one_line(status.error or '')}")
    if record.death:
        lines.append(f"          See `duto dead list {record.death[0]}`.")
    for result in results[:RESULTS_SHOWN]:
        is_binary = result.kind == BYTES
        text = counted(len(result.data), "byte") if is_binary else one_line(result.data.decode())
        lines.append(f"result:   {text}")
    if len(results) > RESULTS_SHOWN:
        lines.append(f"--json gives all {len(results):,} results.")
    return lines
