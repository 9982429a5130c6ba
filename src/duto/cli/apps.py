"""Loading the pipeline that a command's APP names."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Argument

from duto import loading
from duto.api.pipeline import Pipeline
from duto.brokers import SQLITE_PREFIX, broker_class, resolve_url
from duto.errors import UsageError
from duto.model.plan import Plan
from duto.model.text import did_you_mean, listed
from duto.system.descriptors import fill_standard_descriptors
from duto.system.imports import name_clash, standard_modules
from duto.telemetry.logs import shield, show, tag_records

log = logging.getLogger("duto")


App = Annotated[str, Argument(metavar="APP", help="file.py or module[:name]")]


def load(
    target: str, url: str | None, log_format: str, *, calls_here: bool = False
) -> tuple[Pipeline, Plan]:
    """With `calls_here`, this process stays as the file leaves it, as a worker does."""
    broker_class(SQLITE_PREFIX)  # It takes its clock at import, and the file may freeze that.
    url = None if url is None else resolve_url(url)
    with nullcontext(Path.cwd()) if calls_here else _start_kept() as folder:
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
    return app, plan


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
    tag_records()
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


def split_target(target: str) -> tuple[str, str]:
    """The file or module, and the pipeline's name if it is given."""
    source, _, name = target.rpartition(":")
    return (source, name) if source and name.isidentifier() else (target, "")


def file_of(source: str) -> Path | None:
    """`None` for a module."""
    if not source.endswith(".py") and all(map(str.isidentifier, source.split("."))):
        return None
    if not Path(source).is_file():
        raise UsageError(f"There is no file {source}. Give APP as file.py or module[:name].")
    return Path(source)


def _find_pipeline(target: str) -> tuple[ModuleType, Pipeline]:
    source, name = split_target(target)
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
    file = file_of(source)
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    sys.argv[:] = [source]  # The file may parse them, and Duto's own are not meant for it.
    try:
        return loading.import_file(file) if file else loading.import_module(source)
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
