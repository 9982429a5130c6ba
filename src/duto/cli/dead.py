"""`duto dead`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated

import typer

from duto.blobs import MissingBlob, with_body
from duto.cli.bodies import json_line, shown
from duto.cli.options import AsJson, Ids, PipeName, Url, connect
from duto.cli.terminal import emit, say
from duto.control import actions
from duto.control.locator import Location, Locator
from duto.errors import UsageError
from duto.model.checks import check_pipe_name
from duto.model.envelope import BYTES
from duto.model.records import DeadLetter
from duto.model.text import counted, one_line, printable

dead = typer.Typer(help="List, retry or delete dead letters.", rich_markup_mode=None)

All = Annotated[bool, typer.Option("--all", help="Every dead letter of the pipe.")]


@dead.command("list")
def list_dead(
    pipe: PipeName,
    ids: Ids = None,
    everything: All = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show dead letters. Those named by ID come with their tracebacks."""
    locator = connect(url)
    count = 0
    for location in locator.with_batches(_pipe_named(locator, pipe)):
        with location.connections.borrow(location.url) as broker:
            for letter in broker.dead_letters(location.pipe):
                if everything or not ids or letter.envelope.id in ids:
                    count += 1
                    _show(letter, location, as_json=as_json, with_traceback=bool(ids))
    _check_all_found(pipe, ids, count)
    if not count and not as_json:
        say(f"{pipe!r} has no dead letters.")


@dead.command()
def retry(pipe: PipeName, ids: Ids = None, everything: All = False, url: Url = None) -> None:
    """Put dead letters back where they failed, with fresh attempts."""
    _act("Retrying", actions.retry_dead, pipe, ids, everything, url)


@dead.command()
def delete(pipe: PipeName, ids: Ids = None, everything: All = False, url: Url = None) -> None:
    """Remove dead letters for good."""
    _act("Deleted", actions.delete_dead, pipe, ids, everything, url)


def _pipe_named(locator: Locator, name: str) -> str:
    """A source's own name will do for its pipe."""
    catalog = locator.catalog()
    sources = {r.spec.name: pipe for pipe, r in catalog.filters.items() if r.spec.source}
    return check_pipe_name(name if name in catalog.pipes else sources.get(name, name))


def _show(letter: DeadLetter, location: Location, *, as_json: bool, with_traceback: bool) -> None:
    with suppress(MissingBlob):
        letter.envelope = with_body(letter.envelope, location.blob_store)
    if as_json:
        emit(_as_json(letter, location.options.format))
    else:
        emit(_as_text(letter, location.options.format, with_traceback=with_traceback))


def _act(
    verb: str,
    action: Callable[[Locator, str, actions.Ids], int],
    pipe: str,
    ids: Sequence[str] | None,
    everything: bool,
    url: str | None,
) -> None:
    if bool(ids) == everything:
        raise UsageError(f"Give either ids or --all. `duto dead list {pipe}` shows the ids.")
    locator = connect(url)
    count = action(locator, _pipe_named(locator, pipe), ids or None)
    if count or not ids:
        say(f"{verb} {counted(count, 'dead letter')}.")
    _check_all_found(pipe, ids, count)


def _check_all_found(pipe: str, ids: Sequence[str] | None, found: int) -> None:
    if ids and found < len(set(ids)):
        which = repr(ids[0]) if len(ids) == 1 else f"{len(set(ids)) - found} of those ids"
        raise UsageError(f"{pipe!r} has no dead letter for {which}. See `duto dead list {pipe}`.")


def _as_json(letter: DeadLetter, format: str | None) -> bytes:
    return json_line(
        letter.envelope,
        format,
        attempts=letter.attempts,
        error=letter.error,
        traceback=letter.traceback,
        died_at=datetime.fromtimestamp(letter.died_at, UTC),
    )


def _as_text(letter: DeadLetter, format: str | None, *, with_traceback: bool) -> str:
    body = shown(letter.envelope, format)
    lines = [
        f"{one_line(letter.envelope.id)}  {datetime.fromtimestamp(letter.died_at):%F %T}  "
        + counted(letter.attempts, "attempt"),
        f"  error: {one_line(letter.error)}",
        "  body:  "
        + (counted(len(body.data), "byte") if body.kind == BYTES else one_line(body.data.decode())),
    ]
    if with_traceback and letter.traceback:
        lines.append(printable(letter.traceback))
    return "\n".join(lines)
