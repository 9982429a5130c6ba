"""A run in a child process: the handle that `Pipeline.start` returns."""

import atexit
import os
import select
import socket
from contextlib import suppress
from typing import Self

from msgspec import Struct

from duto.errors import DutoError, explaining_shortage
from duto.loading import import_path
from duto.model.plan import Plan, RunOptions
from duto.runner.preflight import check_brokers, check_options
from duto.system.channel import start_child
from duto.worker.protocol import own_arguments


class Launch(Struct):
    plan: Plan
    options: RunOptions
    import_path: list[str]
    arguments: list[bytes]


class Report(Struct):
    """Sent once the run has started, and again at its end."""

    error: str | None = None


class BackgroundRun:
    """The run ends with the `with` block, at `stop`, or with the process that started it."""

    def __init__(self, plan: Plan, options: RunOptions) -> None:
        check_options(plan, options)
        check_brokers(plan)
        self._owner = os.getpid()
        self._has_ended = False
        with explaining_shortage():
            self._child = start_child("duto.runner", plan.name, Report)
        atexit.register(self.stop)
        self._child.channel.send(Launch(plan, options, import_path(), own_arguments()))
        if error := self._next_report().error:
            self._end(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Let running calls finish within the grace, and return once the runner has gone."""
        if os.getpid() == self._owner:
            with suppress(OSError):
                self._child.channel.socket.shutdown(socket.SHUT_WR)
            self.wait()

    def wait(self) -> None:
        """Block until the run ends, as one with `drain=True` does. Raises what ended it."""
        if not self._has_ended:
            self._end(self._next_report().error)

    def _next_report(self) -> Report:
        # On Windows, Ctrl-C cannot interrupt a wait on a socket.
        while os.name == "nt" and not select.select([self._child.channel.socket], [], [], 0.2)[0]:
            pass
        try:
            report: Report = self._child.channel.next()
        except EOFError:
            code = self._child.process.wait()
            return Report(f"The runner died (exit code {code}). Nothing is lost: start it again.")
        return report

    def _end(self, error: str | None) -> None:
        self._has_ended = True
        atexit.unregister(self.stop)
        self._child.process.wait()
        self._child.release()
        if error is not None:
            raise DutoError(error)
