"""A runner's dealings with a broker, apart from its rounds. These run on a broker's thread."""

import logging
from typing import NamedTuple

from duto.blobs.location import without_secrets
from duto.brokers.interface import EXPIRED_JOBS_A_CALL, FORMAT, Queue, Store
from duto.control.catalog import Catalog, Controls, RunnerNote, live_runners
from duto.control.sources import begin_schedules
from duto.errors import UsageError
from duto.model.plan import FilterSpec, Plan

log = logging.getLogger("duto")


class Fleet(NamedTuple):
    """What operators have asked for, and who else is running."""

    controls: Controls
    runners: list[RunnerNote]
    read_by: dict[str, str]
    """The pipeline of each pipe's filter."""

    @property
    def served(self) -> set[str]:
        return {pipe for runner in self.runners for pipe in runner.workers}


def read_fleet(before: Fleet | None, broker: Queue) -> Fleet:
    if before and (controls := Controls(broker)).edition == before.controls.edition:
        return Fleet(controls, live_runners(broker), before.read_by)
    catalog = Catalog(broker)
    read_by = {pipe: recorded.pipeline for pipe, recorded in catalog.filters.items()}
    return Fleet(catalog, live_runners(broker), read_by)


def is_current(broker: Queue) -> bool:
    """Whether a runner can take a lease with no upgrade."""
    return not isinstance(broker, Store) or broker.format() >= FORMAT


def remove_expired_jobs(broker: Queue) -> bool:
    """Some of them. True if there may be more."""
    return isinstance(broker, Store) and broker.forget_jobs([]) >= EXPIRED_JOBS_A_CALL


def register(plan: Plan, served: list[FilterSpec], url: str, now: float, broker: Queue) -> None:
    """After the runner's own note is up, so that of two rivals at least one sees the other."""
    here = [spec for spec in served if plan.url_of(spec.pipe) == url]
    fleet = read_fleet(None, broker)
    for runner in fleet.runners:
        for spec in here:
            if runner.pipeline != plan.name and spec.pipe in runner.workers:
                raise UsageError(
                    f"Pipe {spec.pipe!r} is being read by pipeline {runner.pipeline!r} (process "
                    f"{runner.pid} on {runner.host}), and a pipe has one filter. Stop that runner, "
                    "or use another pipe or broker."
                )
    if guarantee := broker.guarantee():
        log.info("%s", guarantee)
    for warning in broker.warnings():
        log.warning("%s", warning)
    if isinstance(broker, Store):
        for spec in here:
            if not spec.source:
                broker.set_ordered(spec.pipe, spec.ordered)
                broker.set_fair(spec.pipe, spec.fair)
        begin_schedules(broker, here, now)
    if url == plan.url:
        Catalog(broker).publish(plan, fleet.served, without_secrets)
