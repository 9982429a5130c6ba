"""`duto dashboard`."""

from typing import Annotated

import typer

from duto.cli.options import Url, connect


def dashboard(
    address: Annotated[str, typer.Argument(metavar="[HOST:]PORT")], url: Url = None
) -> None:
    """Serve the web page, /metrics and /healthz."""
    from duto.dashboard import serve

    serve(connect(url), address)
