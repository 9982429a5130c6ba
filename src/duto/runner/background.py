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
from duto.model.reports import RunReport
from duto.runner.preflight import check_brokers, check_options
from duto.system.channel import start_child
from duto.worker.protocol import own_arguments


class Launch(Struct):
    plan: Plan
    options: RunOptions
    import_path: list[str]
    arguments: list[bytes]


class Notice(Struct):
    """Sent once the run has started, and again at its end."""

    error: str | None = None
    report: RunReport | None = None


class BackgroundRun:
    """The run ends with the `with` block, at `stop`, or with the process that started it."""

    def __init__(self, plan: Plan, options: RunOptions) -> None:
        check_options(plan, options)
        check_brokers(plan)
        self._owner = os.getpid()
        self._ending: Notice | None = None
        self._has_died = False
        with explaining_shortage():
            self._child = start_child("duto.runner", plan.name, Notice)
        atexit.register(self.stop)
        self._child.channel.send(Launch(plan, options, import_path(), own_arguments()))
        try:
            first = self._next_notice()
        except KeyboardInterrupt:
            self._abort()
            raise
        if first != Notice():
            self._end(first)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Let running calls finish within the grace, and return once the runner has gone."""
        if os.getpid() == self._owner:
            with suppress(OSError):
                self._child.channel.socket.shutdown(socket.SHUT_WR)
            if self._ending is None:
                self.wait()

    def wait(self) -> RunReport:
        """Block until the run ends, as one with `drain=True` does. Raises what ended it."""
        while self._ending is None:
            if (notice := self._next_notice()) != Notice():
                self._end(notice)
        if self._ending.report is None:
            raise DutoError(self._ending.error)
        return self._ending.report

    def _abort(self) -> None:
        """As `stop`, but running calls are ended, and their messages handed back."""
        if os.getpid() == self._owner and self._ending is None:
            self._child.channel.send(None)
            self.stop()

    def _has_gone(self) -> bool:
        return self._ending is not None or self._child.process.poll() is not None

    def _next_notice(self) -> Notice:
        # On Windows, Ctrl-C cannot interrupt a wait on a socket.
        while os.name == "nt" and not select.select([self._child.channel.socket], [], [], 0.2)[0]:
            pass
        try:
            notice: Notice = self._child.channel.next()
        except EOFError:
            code, self._has_died = self._child.process.wait(), True
            return Notice(f"The runner died (exit code {code}). Nothing is lost: start it again.")
        return notice

    def _end(self, notice: Notice) -> None:
        self._ending = notice
        atexit.unregister(self.stop)
        self._child.process.wait()
        self._child.release()
        if notice.error is not None:
            raise DutoError(notice.error)
