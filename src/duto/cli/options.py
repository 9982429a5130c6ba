"""What several commands take."""

from typing import Annotated

import typer

from duto.control.locator import Location, Locator
from duto.model.checks import check_pipe_name

HAS_DEAD_LETTERS = 3
"""The exit code of a drain or a wait that finished with dead letters in its pipes."""

Url = Annotated[
    str | None,
    typer.Option(
        "--url", metavar="URL", help="The broker. Default: $DUTO_URL, else sqlite:///duto.db."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PipeName = Annotated[str, typer.Argument(metavar="PIPE")]
FilterName = Annotated[str, typer.Argument(metavar="FILTER")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]


def connect(url: str | None, *, create: bool = False) -> Locator:
    return Locator("", url, {}, create=create)


def locate(url: str | None, pipe: str) -> Location:
    return connect(url).locate(check_pipe_name(pipe))
