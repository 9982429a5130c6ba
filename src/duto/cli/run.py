"""`duto run`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from typing import Annotated

from typer import Exit, Option

from duto.cli.apps import App, load
from duto.cli.explain import render
from duto.cli.options import HAS_DEAD_LETTERS, Url, connect
from duto.cli.terminal import say
from duto.cli.wait import finish, follow
from duto.control.explanation import explain
from duto.control.runs import Run
from duto.errors import DutoError
from duto.model.plan import DEFAULT_GRACE_SECONDS, DEFAULT_LEASE_SECONDS, RunOptions
from duto.model.text import listed
from duto.model.topology import Topology
from duto.telemetry.progress import is_watched, progress

log = logging.getLogger("duto")


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def run(
    target: App,
    drain: Annotated[bool, Option("--drain", help="Stop when no work is left.")] = False,
    only: Annotated[
        list[str] | None, Option(metavar="FILTER", help="Run just this filter. Repeatable.")
    ] = None,
    workers: Annotated[
        int | None,
        Option(metavar="N", help="The budget of processes. Default: 4 a core, at least 16."),
    ] = None,
    lease: Annotated[
        float, Option(metavar="SECONDS", help="How long a silent runner keeps its messages.")
    ] = DEFAULT_LEASE_SECONDS,
    grace: Annotated[
        float, Option(metavar="SECONDS", help="How long calls may take to finish at a stop.")
    ] = DEFAULT_GRACE_SECONDS,
    dashboard: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="Serve the dashboard meanwhile.")
    ] = None,
    log_format: Annotated[LogFormat, Option(help="Of standard error.")] = LogFormat.text,
    url: Url = None,
) -> None:
    """Run a pipeline's filters, until SIGTERM or Ctrl-C."""
    from duto.runner import foreground  # Slow to import, and other commands never need it.

    _, plan = load(target, url, log_format)
    options = RunOptions(drain, only or [], workers, lease, grace, log_format)
    is_text = log_format is LogFormat.text
    with ExitStack() as company:
        if dashboard is not None:
            from duto.dashboard import alongside

            company.enter_context(alongside(plan.url, dashboard))
        if drain and is_text:
            company.enter_context(_showing_progress(plan.url))
        result = foreground.run(plan, options)
    if not result.is_drained:
        return
    names = {spec.pipe: spec.name for spec in plan.filters}
    found = explain(Run([result.samples], False), Topology(plan.filters).in_flow_order(), names)
    log.info("Drained.")
    if is_text:
        if found.filters:
            say(f"\n{render(found)}")
        finish(result.dead_pipes)
        return
    log.info("%s %s", found.summary, found.advice)
    if result.dead_pipes:
        log.warning("There are dead letters in %s.", listed(result.dead_pipes))
        raise Exit(HAS_DEAD_LETTERS)


@contextmanager
def _showing_progress(url: str) -> Iterator[None]:
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(1):
            with suppress(DutoError):  # The runner reports any trouble with the broker.
                for _ in follow(connect(url), advance):
                    if is_over.wait(0.4 if is_watched() else 5):
                        break

    with progress("Draining") as advance:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
