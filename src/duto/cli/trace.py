"""`duto trace`."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import msgspec
import typer

from duto.cli.options import AsJson, Url, connect
from duto.cli.terminal import emit, table
from duto.control.trace import Hop, Trace, read_trace
from duto.model.text import duration, one_line

MAX_INDENT = 20


def trace(
    id: Annotated[str, typer.Argument(metavar="ID", help="A message's id, or its dedupe key.")],
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show every hop that came of a message, and where it is now."""
    found = connect(url).call(lambda broker: read_trace(broker, id))
    emit(msgspec.json.encode(found) if as_json else "\n".join(_lines(found)))


def _lines(found: Trace) -> Iterator[str]:
    yield f"Trace {one_line(found.trace)}"
    if found.hops:
        placed = list(_as_tree(found.hops))
        rows = [_cells(depth, hop) for depth, hop in placed]
        heading, *lines = table(
            [["filter", "outcome", "attempt", "at", "waited", "took"], *rows], left=2
        )
        yield from ["", heading]
        for line, (_, hop) in zip(lines, placed, strict=True):
            remark = f"into batch {hop.batch}" if hop.batch else one_line(hop.error, 100)
            yield f"{line}  {remark}".rstrip()
    yield ""
    for descendant in found.now:
        yield f"{one_line(descendant.id)} {descendant.words} {descendant.pipe!r}."
    for edit in found.edits:
        at = f"{datetime.fromtimestamp(edit.at):%F %T}"
        yield f"{one_line(edit.id)} had this body when a correction was given at {at}:"
        yield f"  {one_line(edit.original)}"
    if found.is_partial:
        yield "Some of its hops are not on record, so what else came of it is unknown."
    elif not found.now:
        yield "Nothing of it is left in any pipe."


def _cells(depth: int, hop: Hop) -> list[str]:
    return [
        "  " * min(depth, MAX_INDENT) + hop.filter,
        hop.outcome,
        str(hop.attempt),
        f"{datetime.fromtimestamp(hop.started_at):%F %T}",
        duration(hop.waited),
        duration(hop.took),
    ]


def _as_tree(hops: list[Hop]) -> Iterator[tuple[int, Hop]]:
    """Each message's tries, then what came of it."""
    tries: dict[str, list[Hop]] = defaultdict(list)
    for hop in hops:
        tries[hop.id].append(hop)
    children: dict[str | None, list[str]] = defaultdict(list)
    for id, (first, *_) in tries.items():
        children[first.parent if first.parent in tries else None].append(id)
    stack = [(0, id) for id in reversed(children[None])]
    while stack:
        depth, id = stack.pop()
        yield from ((depth, hop) for hop in tries[id])
        stack += [(depth + 1, child) for child in reversed(children[id])]
