"""Bringing a store to this version's format. Only a starting runner and `duto migrate` do so."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from duto.brokers.interface import FORMAT, Queue, Store
from duto.control.catalog import RunnerNote, live_runners
from duto.model.text import one_line
from duto.system import clock

log = logging.getLogger("duto")

PROGRESS_SECONDS = 2.0


class Obstacle(NamedTuple):
    """Runners of an older Duto, which an upgrade would lock out."""

    format: int
    runners: list[RunnerNote]
    """Empty while the only leases are of runners that have left no note, or have just died."""

    def describe(self, store_name: str) -> str:
        runners = "; ".join(
            f"pipeline {runner.pipeline!r}, process {runner.pid} on {one_line(runner.host)}"
            for runner in self.runners
        )
        return (
            f"{store_name} is in format {self.format}, and this Duto's runners need format "
            f"{FORMAT}. Upgrading it now would lock out older runners "
            f"({runners or 'one whose lease has yet to end'})."
        )


def upgrade(
    broker: Queue, name: str, progress: Callable[[int, int], None] | None = None
) -> Obstacle | None:
    """Upgrade the broker if it needs that, or say what is in the way. Progress is logged."""
    if not isinstance(broker, Store):
        return None
    # Read before the format, so that a runner that has just upgraded is not taken for an old one.
    runners = live_runners(broker)
    if (found := broker.format()) >= FORMAT:
        return None
    # Only asking the store to try takes its locks, which would slow the runners that are at work.
    if runners or not broker.upgrade(progress or _ProgressLog(name)):
        return Obstacle(found, runners)
    log.info("Upgraded %s from format %d to format %d.", name, found, FORMAT)
    return None


class _ProgressLog:
    def __init__(self, name: str) -> None:
        self._name = name
        self._said_at = -math.inf

    def __call__(self, done: int, total: int) -> None:
        if clock.now() - self._said_at >= PROGRESS_SECONDS:
            self._said_at = clock.now()
            log.info(
                "Upgrading %s: %s of about %s messages.", self._name, f"{done:,}", f"{total:,}"
            )
