"""Run a pipeline inside a test: in this process, on a throwaway store, with no waiting."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

from duto.api.dead import DeadLetter
from duto.api.pipeline import Pipeline
from duto.api.waiting import waiter_for
from duto.brokers import SQLITE_PREFIX
from duto.errors import UsageError
from duto.model.text import did_you_mean, listed
from duto.testing.box import Result, Sandbox

__all__ = ["DeadLetter", "Result", "Sandbox", "run", "sandbox"]

_NO_INPUTS: Mapping[str, Iterable[Any]] = MappingProxyType({})


def run(app: Pipeline, inputs: Mapping[str, Iterable[Any]] = _NO_INPUTS) -> Result:
    """Send bodies or `Message`s to the pipes named, and run the filters until no work is left.

    Sources that are due at once run too. Back-offs and delays pass at once. Rates,
    capacities, and the timeouts of filters that are not async do not apply.
    """
    with sandbox(app) as box:
        known = app._declared.pipes
        app._declared.check()
        for pipe in inputs:
            if pipe not in known:
                raise UsageError(
                    f"The pipeline has no pipe {pipe!r} (known: {listed(known)})."
                    + did_you_mean(pipe, known)
                )
        for pipe, messages in inputs.items():
            app.pipe(pipe).send_many(messages)
        return box.drain()


@contextmanager
def sandbox(app: Pipeline) -> Iterator[Sandbox]:
    """Put every pipe of `app` on a throwaway store. A send there follows its transaction."""
    if not isinstance(app, Pipeline):
        raise UsageError(f"Give the duto.Pipeline to test, not a {type(app).__name__}.")
    with ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="duto-"))
        url = f"{SQLITE_PREFIX}{Path(folder, 'duto.db')}"
        undo.callback(app._locator.connections.close)
        undo.callback(waiter_for(url).close)
        undo.enter_context(app._locator.in_sandbox(url))
        yield Sandbox(app, url, undo)
