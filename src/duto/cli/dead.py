"""`duto dead`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated

import typer

from duto.blobs import MissingBlob, with_body
from duto.cli.bodies import json_line, shown
from duto.cli.options import AsJson, Ids, PipeName, Url, connect
from duto.cli.terminal import emit, say
from duto.control import actions
from duto.control.corrections import parse_body, retry_corrected
from duto.control.dead import Choice, Found, chosen_ids, each_letter, is_part
from duto.control.locator import Location, Locator
from duto.errors import UsageError
from duto.model.checks import check_pipe_name
from duto.model.envelope import BYTES
from duto.model.records import DeadLetter
from duto.model.text import counted, one_line, printable

dead = typer.Typer(help="List, retry or delete dead letters.", rich_markup_mode=None)

All = Annotated[bool, typer.Option("--all", help="Every dead letter of the pipe.")]
Match = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Only those with this in their body or error, in any case."),
]


@dead.command("list")
def list_dead(
    pipe: PipeName,
    ids: Ids = None,
    everything: All = False,
    match: Match = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show dead letters. Those named by ID come with their tracebacks."""
    locator, choice = connect(url), _choice(match)
    named = listed = 0
    for found in _named(locator, _pipe_named(locator, pipe), None if everything else ids or None):
        named += 1
        if choice.has(found):
            listed += 1
            _show(found.letter, found.location, as_json=as_json, with_traceback=bool(ids))
    _check_all_found(pipe, ids, named)
    if not listed and not as_json:
        say(f"{pipe!r} has no dead letters{' that match' if named else ''}.")


@dead.command()
def retry(
    pipe: PipeName,
    ids: Ids = None,
    everything: All = False,
    match: Match = None,
    body: Annotated[
        str | None, typer.Option("--body", metavar="BODY", help="A corrected body, for one letter.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="BODY is JSON, not text.")] = False,
    url: Url = None,
) -> None:
    """Put dead letters back where they failed, with fresh attempts."""
    if body is not None:
        locator, name, chosen = _choose(pipe, ids, everything, match, url)
        if len(found := list(islice(chosen or (), 2))) != 1:
            raise UsageError(
                "--body takes one id, or a --match that finds exactly one letter. "
                f"`duto dead list {pipe}` shows the ids."
            )
        retry_corrected(locator, name, found[0], parse_body(body, as_json=as_json))
        say("Retrying 1 dead letter, with the corrected body.")
    elif as_json:
        raise UsageError("--json says how to read --body. Give that too, or leave it out.")
    else:
        locator, name, chosen = _choose(pipe, ids, everything, match, url)
        _report("Retrying", actions.retry_dead(locator, name, chosen), pipe, ids)


@dead.command()
def delete(
    pipe: PipeName,
    ids: Ids = None,
    everything: All = False,
    match: Match = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask about parts of joins.")] = False,
    url: Url = None,
) -> None:
    """Remove dead letters for good."""
    locator, name, chosen = _choose(pipe, ids, everything, match, url)
    if locator.catalog().topology.joins:
        _warn_of_parts(sum(is_part(f.letter.envelope) for f in _named(locator, name, chosen)), yes)
    _report("Deleted", actions.delete_dead(locator, name, chosen), pipe, ids)


def _choice(match: str | None) -> Choice:
    if match == "":
        raise UsageError("--match needs some text. For every dead letter, give --all instead.")
    return Choice(match or "")


def _named(locator: Locator, pipe: str, ids: actions.Ids) -> Iterator[Found]:
    wanted = set(ids or ())
    letters = each_letter(locator, pipe)
    return (found for found in letters if ids is None or found.letter.envelope.id in wanted)


def _choose(
    pipe: str, ids: Sequence[str] | None, everything: bool, match: str | None, url: str | None
) -> tuple[Locator, str, actions.Ids]:
    if bool(ids) == (everything or match is not None):
        raise UsageError(
            f"Give either ids or --all, or --match TEXT. `duto dead list {pipe}` shows the ids."
        )
    locator = connect(url)
    name = _pipe_named(locator, pipe)
    return (
        locator,
        name,
        ids or None if match is None else chosen_ids(locator, name, _choice(match)),
    )


def _warn_of_parts(count: int, yes: bool) -> None:
    if not count:
        return
    say(
        f"Warning: this deletes {counted(count, 'part')} of a join. The other parts of the same "
        "split are then discarded, and the join is never called for it."
    )
    if not yes and sys.stdin.isatty() and sys.stderr.isatty():
        typer.confirm("Delete anyway?", abort=True, err=True)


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


def _report(verb: str, count: int, pipe: str, ids: Sequence[str] | None) -> None:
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
