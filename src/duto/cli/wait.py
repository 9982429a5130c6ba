"""`duto wait`, and the progress that a drain shows."""

import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

import typer

from duto.cli.options import HAS_DEAD_LETTERS, Url, connect
from duto.cli.terminal import say
from duto.control.locator import Locator
from duto.control.status import Status, read_status
from duto.errors import DutoError
from duto.model.checks import check_number
from duto.model.text import counted, duration
from duto.telemetry.progress import Advance, progress

LOOK_SECONDS = 0.1
NO_RUNNER_SECONDS = 5.0


def wait(
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Then exit 1.")] = None,
    url: Url = None,
) -> None:
    """Block until no filter has work left. Exits 3 if there are dead letters."""
    if timeout is not None:
        check_number("--timeout", timeout, zero=True)
    began, quiet_looks, has_warned = time.monotonic(), 0, False
    due_by = datetime.now(UTC)
    with progress("Waiting") as advance:
        for found in follow(connect(url), advance):
            left = work_left(found) or _ticks_due(found, due_by)
            quiet_looks = 0 if left else quiet_looks + 1
            # A plain queue's counts are not one snapshot, so a message can slip between them.
            if quiet_looks >= (3 if found.runners is None else 1):
                break
            waited = time.monotonic() - began
            if not quiet_looks and waited > (math.inf if timeout is None else timeout):
                raise DutoError(
                    f"After {timeout:g} s, {counted(left, 'message')} still wait. "
                    "`duto status` shows where."
                )
            if found.runners == 0 and waited > NO_RUNNER_SECONDS and not has_warned:
                has_warned = True
                say("No runner is running. Start one with `duto run APP`.")
    for pipe, broker in found.elsewhere.items():
        say(f"Warning: {pipe!r} is on {broker}, and was not waited for.")
    finish([name for name, pipe in found.pipes.items() if pipe.dead])


def finish(pipes_with_dead_letters: list[str]) -> None:
    for pipe in pipes_with_dead_letters:
        say(f"{pipe!r} holds dead letters: see `duto dead list {pipe}`.")
    if pipes_with_dead_letters:
        raise typer.Exit(HAS_DEAD_LETTERS)


def _ticks_due(found: Status, due_by: datetime) -> int:
    """Later ticks are not waited for."""
    sources = [f.source for f in found.filters.values() if f.source and not f.paused]
    return sum(source.next_tick is not None and source.next_tick <= due_by for source in sources)


def work_left(found: Status) -> int:
    """Until a runner has recorded its filters, any pipe may be one's input."""
    read = {entry.pipe for entry in found.filters.values()} or found.pipes
    pipes = [pipe for name, pipe in found.pipes.items() if name in read]
    moving = [p for p in pipes if p.ready - p.held + p.delayed + p.in_flight]
    return sum(pipe.ready + pipe.delayed + pipe.in_flight for pipe in moving)


def follow(locator: Locator, advance: Advance) -> Iterator[Status]:
    """Look again and again, showing the hops done and the messages left."""
    processed_before = None
    while True:
        began = time.monotonic()
        found = read_status(locator)
        took = time.monotonic() - began
        processed = sum(entry.processed or 0 for entry in found.filters.values())
        processed_before = processed if processed_before is None else processed_before
        done = processed - processed_before
        remark = (
            f"hops; about {duration(found.seconds_left)} left" if found.seconds_left else "hops"
        )
        advance(done, None if found.has_unknown_total else done + work_left(found), remark)
        yield found
        time.sleep(min(max(LOOK_SECONDS, 20 * took), 2.0))
