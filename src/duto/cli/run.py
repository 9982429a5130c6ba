"""`duto run`."""

import errno
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from msgspec import Struct
from typer import Exit, Option

from duto.cli.apps import App, load
from duto.cli.explain import render
from duto.cli.options import HAS_DEAD_LETTERS, Url, connect
from duto.cli.terminal import say
from duto.cli.wait import finish, follow
from duto.control.explanation import explain
from duto.control.runs import Run
from duto.errors import DutoError, UsageError
from duto.model.plan import DEFAULT_GRACE_SECONDS, DEFAULT_LEASE_SECONDS, RunOptions
from duto.model.text import listed
from duto.model.topology import Topology
from duto.telemetry.progress import is_watched, progress

log = logging.getLogger("duto")


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class Request(Struct):
    target: str
    url: str | None
    dashboard: str | None
    options: RunOptions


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
    reload: Annotated[
        bool, Option("--reload", help="Restart when a Python file is edited.")
    ] = False,
    heartbeat: Annotated[
        str | None, Option(metavar="FILE", help="Touch it each second while the runner works.")
    ] = None,
    url: Url = None,
) -> None:
    """Run a pipeline's filters, until SIGTERM or Ctrl-C."""
    if reload and drain:
        raise UsageError("--drain ends the run, and --reload waits for edits. Give one of them.")
    options = RunOptions(drain, only or [], workers, lease, grace, log_format.value)
    options.heartbeat = None if heartbeat is None else _touchable(heartbeat)
    request = Request(target, url, dashboard, options)
    if reload:
        from duto.cli.reloading import run_reloading

        run_reloading(request)
    else:
        serve(request)


def _touchable(name: str) -> str:
    """It leaves no sign of life, since the code has yet to load."""
    path = Path(name).absolute()  # The pipeline's file may change the working folder.
    try:
        if path.is_dir():
            raise UsageError(f"--heartbeat {name!r} is a folder. Name a file in it.")
        if not path.exists():
            path.touch()
            path.unlink()
        elif not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise UsageError(
            f"--heartbeat cannot touch {name!r}: {error.strerror}. "
            "Name a file in a folder that exists and can be written to."
        ) from None
    return str(path)


def serve(
    request: Request, give_stop: Callable[[Callable[[], None]], object] = lambda _: None
) -> None:
    from duto.runner import foreground  # Slow to import, and other commands never need it.

    options = request.options
    _, plan = load(request.target, request.url, options.log_format)
    is_text = options.log_format == LogFormat.text
    with ExitStack() as company:
        if request.dashboard is not None:
            from duto.dashboard import alongside

            company.enter_context(alongside(plan.url, request.dashboard))
        if options.drain and is_text:
            company.enter_context(_showing_progress(plan.url))
        result = foreground.run(plan, options, give_stop)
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
