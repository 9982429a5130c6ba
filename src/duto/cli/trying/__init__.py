"""`duto try`."""

import logging
from collections.abc import Container
from typing import Annotated

from typer import Argument, Exit, Option

from duto.cli.apps import App, load
from duto.cli.options import FilterName, Url
from duto.cli.trying.calling import call
from duto.cli.trying.inputs import inputs
from duto.errors import UsageError
from duto.model.plan import FilterSpec, Plan
from duto.model.text import did_you_mean, listed
from duto.telemetry import logs


def try_(
    target: App,
    filter: FilterName,
    body: Annotated[str | None, Argument(metavar="[BODY]")] = None,
    as_json: Annotated[bool, Option("--json", help="BODY is JSON, not text.")] = False,
    dead: Annotated[
        str | None, Option(metavar="ID", help="Use this dead letter, which stays as it is.")
    ] = None,
    post_mortem: Annotated[
        bool, Option("--pdb", help="Open the debugger where the call fails.")
    ] = False,
    url: Url = None,
) -> None:
    """Call one filter once, in this process, and print its outputs. Nothing is committed."""
    app, plan = load(target, url, "text", calls_here=True)
    spec = _find(plan, app._declared.code, filter)
    deliveries = inputs(plan, spec, body, as_json, dead)
    logs.tag_records(spec.name)
    if logs.show(logging.getLogger(), "text"):
        logging.getLogger("duto").propagate = False  # It has a handler already.
    is_text = body is not None and not as_json
    if not call(app, plan, spec, deliveries, post_mortem=post_mortem, is_text=is_text):
        raise Exit(1)


def _find(plan: Plan, declared: Container[str], name: str) -> FilterSpec:
    specs = {spec.name: spec for spec in plan.filters if spec.name in declared and not spec.seals}
    if name not in specs:
        raise UsageError(
            f"There is no filter {name!r} to try (known: {listed(specs)})."
            + did_you_mean(name, specs)
        )
    return specs[name]
