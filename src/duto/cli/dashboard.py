"""`duto dashboard`."""

from typing import Annotated

import typer

from duto.cli.options import Url, connect
from duto.model.checks import check_pipe_name


def dashboard(
    address: Annotated[
        str,
        typer.Argument(
            metavar="[HOST:]PORT",
            help="On 127.0.0.1 unless told otherwise, which needs DUTO_DASHBOARD_TOKEN.",
        ),
    ],
    pipe: Annotated[
        list[str] | None,
        typer.Option("--pipe", metavar="PIPE", help="One that the broker cannot list. Repeatable."),
    ] = None,
    url: Url = None,
) -> None:
    """Serve the web page, /metrics and /healthz."""
    from duto.dashboard import serve

    serve(connect(url), address, [check_pipe_name(name) for name in pipe or ()])
