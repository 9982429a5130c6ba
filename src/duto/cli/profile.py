"""`duto profile`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Option

from duto.cli.options import AsJson, FilterName, Url, connect
from duto.cli.terminal import emit, say, table
from duto.control.profiles import Line, Profile, take_profile
from duto.errors import DutoError, UsageError
from duto.model.profiles import Frame
from duto.model.text import counted, one_line

LINES_SHOWN = 15
FUNCTIONS_SHOWN = 8


def profile(
    name: FilterName,
    seconds: Annotated[float, Option(metavar="N", help="For how long to sample.")] = 5.0,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also write whole stacks, for speedscope.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show where a filter's live workers spend their time, waiting included."""
    if out is not None and (out.is_dir() or not out.parent.is_dir()):
        raise UsageError(f"{out} cannot be written. Give --out a file in a folder that exists.")
    found = take_profile(connect(url), name, seconds)
    if found.silent:
        say(f"Warning: {counted(found.silent, 'runner')} did not answer, and may have stopped.")
    if out is not None:
        try:
            out.write_bytes(msgspec.json.encode(_speedscope(name, found)))
        except OSError as error:
            raise DutoError(f"Cannot write {out}: {error.strerror}.") from None
    if as_json:
        emit(msgspec.json.encode({"lines": found.lines(), "runners": found.runners}))
    elif found.stacks:
        emit("\n".join(_text(found)))
    if not found.stacks:
        say(f"No call of {name} was seen. Profile it while it has work, or for more --seconds.")


def _text(found: Profile) -> Iterator[str]:
    lines = found.lines()
    yield from table(
        [["share", "line", "function", "code"], *map(_cells, lines[:LINES_SHOWN])], left=4
    )
    innermost: dict[str, float] = defaultdict(float)
    total = sum(stack.seconds for stack in found.stacks)
    for stack in found.stacks:
        frame = stack.frames[-1]
        innermost[f"{frame.function} ({Path(frame.file).name})"] += stack.seconds / total
    largest = sorted(innermost, key=innermost.__getitem__, reverse=True)[:FUNCTIONS_SHOWN]
    rows = [[_percent(innermost[name]), name] for name in largest]
    yield from ["", *table([["share", "innermost function"], *rows], left=2)]


def _cells(line: Line) -> list[str]:
    place = f"{Path(line.file).name}:{line.line}"
    return [_percent(line.share), place, line.function, one_line(line.text, 70)]


def _percent(share: float) -> str:
    return f"{share:5.0%}"


def _speedscope(name: str, found: Profile) -> object:
    numbers: dict[Frame, int] = {}
    samples = [
        [numbers.setdefault(f, len(numbers)) for f in stack.frames] for stack in found.stacks
    ]
    weights = [stack.seconds for stack in found.stacks]
    frames = [{"name": f"{f.function}:{f.line}", "file": f.file, "line": f.line} for f in numbers]
    sampled = {"type": "sampled", "name": name, "unit": "seconds", "samples": samples}
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "shared": {"frames": frames},
        "profiles": [sampled | {"weights": weights, "startValue": 0, "endValue": sum(weights)}],
    }
