"""`duto run --reload`: a parent that imports no code of the user's, and a runner for each edit."""

import logging
from collections.abc import Iterable
from contextlib import closing, suppress
from importlib.util import cache_from_source
from pathlib import Path

from duto.cli.reloading.edits import edits, project_folders
from duto.cli.run import Request
from duto.model.text import counted
from duto.system import kill_tree
from duto.system.channel import start_child
from duto.system.signals import stopping_by
from duto.telemetry import logs

log = logging.getLogger("duto")


class _Runner:
    def __init__(self, request: Request) -> None:
        self._child = start_child(__name__, request.target, None)
        self._child.channel.send(request)
        self.stops = 0

    @property
    def exit_code(self) -> int | None:
        return self._child.process.poll()

    def stop(self, times: int) -> None:
        """As that many signals would, in all."""
        while self.stops < times:
            self.stops += 1
            self._child.channel.send(None)

    def close(self) -> None:
        kill_tree(self._child.process)
        self._child.process.wait()
        self._child.release()


def run_reloading(request: Request) -> None:
    logs.show(log, request.options.log_format)
    folders = project_folders(request.target)
    signals: list[None] = []
    edited: set[Path] = set()
    runner, is_due = None, True
    try:
        with stopping_by(lambda: signals.append(None)), closing(edits(folders)) as batches:
            log.info("Watching the Python files in %s.", " and ".join(map(str, folders)))
            for files in batches:
                if files and not (edited or signals):
                    log.info("%s changed. Restarting.", _names(files))
                edited |= files
                is_due |= bool(files)
                if len(signals) > 2:  # The runner is too stuck to hear of them.
                    return
                if runner is not None:
                    runner.stop(max(len(signals), int(is_due)))
                    if (code := runner.exit_code) is None:
                        continue
                    if not runner.stops:
                        log.warning(
                            "The runner ended with exit code %d. Waiting for an edit.", code
                        )
                    runner.close()
                    runner = None
                if signals:
                    return
                if is_due:
                    _forget_compiled(edited)
                    runner, is_due, edited = _Runner(request), False, set()
    finally:
        if runner is not None:
            runner.close()


def _names(files: set[Path]) -> str:
    first, others = min(files).name, len(files) - 1
    return f"{first} and {counted(others, 'other file')}" if others else first


def _forget_compiled(files: Iterable[Path]) -> None:
    """Python would miss an edit that leaves a file's size, and its time in seconds, the same."""
    for file in files:
        with suppress(OSError):
            Path(cache_from_source(str(file))).unlink()
