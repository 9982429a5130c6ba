"""`duto run`."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Argument, Exit, Option

from duto import loading
from duto.api.pipeline import Pipeline
from duto.brokers import SQLITE_PREFIX, broker_class, resolve_url
from duto.cli.explain import render
from duto.cli.options import HAS_DEAD_LETTERS, Url, connect
from duto.cli.terminal import is_watched, progress, say
from duto.cli.wait import finish, follow
from duto.control.explanation import explain
from duto.control.runs import Run
from duto.errors import DutoError, UsageError
from duto.model.plan import DEFAULT_GRACE_SECONDS, DEFAULT_LEASE_SECONDS, Plan, RunOptions
from duto.model.text import did_you_mean, listed
from duto.model.topology import Topology
from duto.system.descriptors import fill_standard_descriptors
from duto.system.imports import name_clash, standard_modules
from duto.telemetry.logs import shield, show

log = logging.getLogger("duto")


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def run(
    target: Annotated[str, Argument(metavar="APP", help="file.py or module[:name]")],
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

    plan = _load(target, url, log_format)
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


def _load(target: str, url: str | None, log_format: str) -> Plan:
    broker_class(SQLITE_PREFIX)  # It takes its clock at import, and the file may freeze that.
    url = None if url is None else resolve_url(url)
    with _start_kept() as folder:
        path = sys.path.copy()
        module, app = _find_pipeline(target)
        sys.path += [entry for entry in path if entry not in sys.path]
        _undo_hazards(log_format)
        locator = app._locator
        if url is None and Path.cwd() != folder:
            url = _store_despite_chdir(locator.declared_url, locator.url, folder)
        if url is not None:
            loading.url_overrides[locator.name, locator.declared_url] = url
        with standard_modules():  # For the brokers' clients.
            plan = app._plan()
        plan.entry = loading.locate_module(module)
    return plan


@contextmanager
def _start_kept() -> Iterator[Path]:
    """Let workers start as this process did. Each imports the file, and repeats its changes."""
    folder = Path.cwd()
    variables = {name: os.environ.get(name) for name in ("PYTHONHOME", "PYTHONPATH")}
    yield folder
    os.chdir(folder)
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _undo_hazards(log_format: str) -> None:
    """Of what importing the user's file may have done to this process."""
    from duto.runner.foreground import LEAST_RECURSION_LIMIT

    sys.setrecursionlimit(max(sys.getrecursionlimit(), LEAST_RECURSION_LIMIT))
    fill_standard_descriptors()
    shield(log)
    show(log, log_format)


def _store_despite_chdir(declared: str | None, moved: str, folder: Path) -> str:
    """A relative SQLite path now has two meanings, and other commands use the first."""
    with chdir(folder):
        first = resolve_url(declared)
    if first == moved or not (first.startswith(SQLITE_PREFIX) and moved.startswith(SQLITE_PREFIX)):
        return moved
    exists = {url: Path(url.removeprefix(SQLITE_PREFIX)).exists() for url in (first, moved)}
    chosen, other = (first, moved) if exists[first] and not exists[moved] else (moved, first)
    log.warning(
        "The pipeline's file changes the working folder, so its relative URL could also mean %s. "
        "Using %s. Give every command an absolute URL.",
        other,
        chosen,
    )
    return chosen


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


def _find_pipeline(target: str) -> tuple[ModuleType, Pipeline]:
    source, _, name = target.rpartition(":")
    if not (source and name.isidentifier()):
        source, name = target, ""
    module = _import(source)
    found = {k: v for k, v in vars(module).items() if isinstance(v, Pipeline)}
    if name and name not in found:
        raise UsageError(
            f"{source} has no pipeline named {name!r} (it has: {listed(found)})."
            + did_you_mean(name, found)
        )
    if not found:
        raise UsageError(
            f"{source} has no pipeline. Add `app = duto.Pipeline()` at its top level."
            + name_clash(repr(source) if source.isidentifier() else "")
        )
    if not name and len(set(found.values())) > 1 and "app" not in found:
        raise UsageError(f"{source} has the pipelines {listed(found)}. Choose one: {source}:NAME.")
    return module, found.get(name or "app") or next(iter(found.values()))


def _import(source: str) -> ModuleType:
    is_file = source.endswith(".py") or not all(map(str.isidentifier, source.split(".")))
    if is_file and not Path(source).is_file():
        raise UsageError(f"There is no file {source}. Give APP as file.py or module[:name].")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    sys.argv[:] = [source]  # The file may parse them, and Duto's own are not meant for it.
    try:
        return loading.import_file(Path(source)) if is_file else loading.import_module(source)
    except UsageError as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f for f in reversed(frames) if f.name == "<module>"), frames[-1])
        raise UsageError(f"{Path(line.filename).name}, line {line.lineno}: {error}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        missing = getattr(error, "name", None) if type(error) is ModuleNotFoundError else None
        if missing and f"{source}.".startswith(f"{missing}."):
            raise UsageError(
                f"There is no module {source!r} here. Give APP as file.py or module[:name]."
                + name_clash(repr(source))
            ) from None
        raise loading.CodeError(
            f"{source} failed to load.\n{loading.load_failure(error)}"
        ) from None
