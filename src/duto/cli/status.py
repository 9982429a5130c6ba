"""`duto status`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import msgspec
import typer

from duto.cli.explain import marked
from duto.cli.options import AsJson, Url, connect
from duto.cli.terminal import emit, table
from duto.control.status import FilterStatus, SourceStatus, Status, read_status
from duto.model.checks import check_pipe_name
from duto.model.text import amount, counted, duration, one_line, printable

WATCH_SECONDS = 1.0
DEAD_PARTS_SHOWN = 3
_STATES = {"failing": ", and is failing", "unserved": ", and no runner serves it"}


def status(
    pipes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PIPE]...", help="More pipes, which the broker cannot list."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it live, until Ctrl-C.")] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show what is in each pipe, and how each filter is doing."""
    locator, more = connect(url), [check_pipe_name(pipe) for pipe in pipes or ()]

    def look() -> str:
        found = read_status(locator, more_pipes=more)
        return msgspec.json.encode(found).decode() if as_json else "\n".join(_lines(found))

    if not watch:
        emit(look())
        return
    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json:
            _watch_in_place(look)
        while True:
            emit(look() + ("" if as_json else "\n"))
            time.sleep(WATCH_SECONDS)


def _watch_in_place(look: Callable[[], str]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as screen:
        while True:
            view = Text(look(), no_wrap=True)
            view.highlight_regex(r"(?m)^.*\* .*$", "bold yellow")
            screen.update(view, refresh=True)
            time.sleep(WATCH_SECONDS)


def _lines(found: Status) -> Iterator[str]:
    if not (found.pipes or found.filters):
        yield from ["No pipes yet.", *map(printable, found.shortages), *_loading(found)]
        return
    rows = [
        [name, *(f"{n:,}" for n in (pipe.ready, pipe.delayed, pipe.in_flight, pipe.dead))]
        for name, pipe in found.pipes.items()
    ]
    yield from table([["pipe", "ready", "delayed", "in flight", "dead"], *rows])
    if found.filters and found.runners is not None:
        headings = [
            "filter",
            "reads",
            "workers",
            "processed",
            "dropped",
            "failed",
            "rate/s",
            "busy",
        ]
        constraints = {pipeline.constraint for pipeline in found.pipelines.values()}
        rows = [[marked(n, constraints), *_cells(f)] for n, f in found.filters.items()]
        yield from ["", *table([headings, *rows], left=2)]
    if sources := {name: f.source for name, f in found.filters.items() if f.source}:
        rows = [[name, *_source_cells(source)] for name, source in sources.items()]
        headings = ["source", "schedule", "last tick", "next tick", "cursor"]
        yield from ["", *table([headings, *rows], left=5)]
    if remarks := [printable(remark) for remark in _remarks(found)]:
        yield from ["", *remarks]


def _cells(entry: FilterStatus) -> list[str]:
    counts = entry.workers, entry.processed, entry.dropped, entry.failed
    recent = [amount(entry.recent.rate), f"{entry.recent.busy:.0%}"] if entry.recent else ["-", "-"]
    return [entry.pipe, *(f"{count:,}" for count in counts), *recent]


def _source_cells(source: SourceStatus) -> list[str]:
    cursor = "-" if source.cursor is None else one_line(repr(source.cursor), 60)
    return [source.schedule, _time(source.last_tick), _time(source.next_tick), cursor]


def _time(moment: datetime | None) -> str:
    return "-" if moment is None else f"{moment.astimezone():%F %T}"


def _remarks(found: Status) -> Iterator[str]:
    yield from found.shortages
    for file in found.edited_files:
        yield f"A runner serves more than one version of {file}, which was edited. Restart it."
    for name, pipeline in found.pipelines.items():
        of = f" of {name}" if len(found.pipelines) > 1 else ""
        if pipeline.constraint:
            state = _STATES.get(pipeline.limit, "")
            yield f"* {pipeline.constraint} is the constraint{of}{state}; `duto explain` says why."
        if pipeline.seconds_left:
            yield f"Time left{of}: about {duration(pipeline.seconds_left)}."
    yield from _loading(found)
    if found.runners == 0:
        yield "No runner is running."
    elif found.runners is None:
        yield "This broker keeps no workers or totals; those need SQLite, PostgreSQL or Redis."
    for name, url in found.elsewhere.items():
        yield f"{name!r} is on {url}, and is not counted here."
    for name, pipe in found.pipes.items():
        if pipe.held:
            yield f"{name!r} has {counted(pipe.held, 'message')} behind another of the same key."
        if pipe.batches:
            yield f"{name!r} counts each sealed batch as one message, and has {pipe.batches:,}."
        if pipe.capacity and pipe.ready + pipe.delayed + pipe.in_flight >= pipe.capacity:
            yield f"{name!r} is full (capacity {pipe.capacity:,})."
    for name, entry in found.filters.items():
        if entry.paused:
            yield f"{name} is paused."
        if (hold := entry.hold) and hold.cause == "outage":
            yield f"{name} has held since {_time(hold.since)}: {one_line(hold.error)}"
            yield f"  It probes next at {_time(hold.until)}, or at once after `duto resume {name}`."
        elif hold:
            yield f"{name} holds until {_time(hold.until)}: {one_line(hold.error)}"
        if entry.start_error:
            yield f"{name} cannot start a worker, and keeps trying: {entry.start_error}"
        if entry.open_groups:
            yield from _groups(name, entry)


def _loading(found: Status) -> Iterator[str]:
    if found.loading:
        yield f"Workers are loading, in {counted(found.loading, 'runner')}."


def _groups(name: str, join: FilterStatus) -> Iterator[str]:
    yield f"{name} waits for {counted(join.open_groups, 'open group')}. The oldest:"
    held = [group for group in join.oldest_groups if group.dead]
    for group in held or join.oldest_groups[:1]:
        yield f"  trace {group.trace}: parts in {group.arrived:,}, to come {group.pending:,}"
        for part in group.dead[:DEAD_PARTS_SHOWN]:
            yield f"    held by a dead letter in {part.pipe!r}: {one_line(part.error, 100)}"
            yield f"    `duto dead retry {part.pipe} {part.id}`"
