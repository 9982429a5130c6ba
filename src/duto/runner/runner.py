"""A run from start to end: one loop that ties brokers, stations and workers together."""

import logging
import math
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from duto.brokers.interface import Store
from duto.constraint.samples import BACKLOG_LIMIT, Sample
from duto.control.catalog import RunnerNote
from duto.loading import import_path
from duto.model.plan import FilterSpec, Plan, RunOptions
from duto.model.records import Depth
from duto.model.text import counted
from duto.model.topology import Topology
from duto.runner.backpressure import BackPressure
from duto.runner.drain import Drain
from duto.runner.enrolment import Neighbourhood, enrol, look_around
from duto.runner.janitor import Janitor
from duto.runner.ledger import Ledger
from duto.runner.link import Link
from duto.runner.mailbox import Mailbox
from duto.runner.meter import Meter
from duto.runner.preflight import check_brokers, check_options
from duto.runner.scaling import Scaling
from duto.runner.station import Station
from duto.system import clock
from duto.worker.protocol import Assignment

log = logging.getLogger("duto")

SUPERVISE_SECONDS = 0.025
IDLE_SECONDS = 0.25
SURVEY_SECONDS = 0.5
DRAIN_SURVEY_SECONDS = 0.05
HAND_BACK_SECONDS = 3.0
"""How long the last commit waits for a broker that does not answer, once the grace is over."""


class Result(NamedTuple):
    is_drained: bool
    dead_pipes: list[str]
    """Those of its pipes that hold dead letters."""
    samples: list[Sample]


class Runner:
    def __init__(self, plan: Plan, options: RunOptions) -> None:
        check_options(plan, options)
        check_brokers(plan)
        self._plan = plan
        self._options = options
        self._specs = [
            spec
            for spec in Topology(plan.filters).in_flow_order()
            if spec.name in options.only or not options.only
        ]
        self._janitor = Janitor(plan, {pipe for s in self._specs for pipe in (s.pipe, *s.to)})
        self._mailbox = Mailbox()
        self._links: dict[str, Link] = {}
        self._stations: dict[str, Station] = {}
        self._back_pressure = BackPressure(plan, self._stations)
        self._neighbourhood = Neighbourhood(set(), {}, [])
        self._stop_requests = 0
        self._is_drained = False
        self._has_leases = False
        self._is_looking_around = False
        self._is_surveying = False
        self._turned_at = self._supervised_at = self._surveyed_at = clock.now()

    def request_stop(self) -> None:
        """Safe in any thread or signal handler. The second request does not wait for calls."""
        self._stop_requests += 1
        self._mailbox.wake()

    def run(self, on_start: Callable[[], None] = lambda: None) -> Result:
        try:
            self._assemble()
            if self._start():
                on_start()
                self._serve()
        finally:
            try:
                self._wind_down()
            finally:
                self._close()
        dead = [pipe for pipe in self._stations if self._depth(pipe).dead]
        return Result(self._is_drained, dead, list(self._scaling.samples))

    def _link(self, url: str) -> Link:
        if url not in self._links:
            self._links[url] = Link(url, self._options.lease, self._mailbox)
        return self._links[url]

    def _assemble(self) -> None:
        self._home = self._link(self._plan.url)
        for pipe in self._plan.pipes:
            if self._is_concerned_with(pipe):
                self._link(self._plan.url_of(pipe))
        for spec in self._specs:
            self._stations[spec.pipe] = self._station(spec)
        self._scaling = Scaling(self._plan, self._stations, self._home, self._options.workers)

    def _is_concerned_with(self, pipe: str) -> bool:
        return self._options.drain or any(pipe in (spec.pipe, *spec.to) for spec in self._specs)

    def _station(self, spec: FilterSpec) -> Station:
        plan = self._plan
        meter = Meter(spec)
        ledger = Ledger(plan, spec, self._links, meter, self._janitor)
        ledger.destination.capacities |= self._back_pressure.guards[spec.pipe]
        ledger.destination.fed.update(spec.to)
        assignment = Assignment(plan, spec.name, import_path(), self._options.log_format)
        station = Station(spec, assignment, self._mailbox, ledger, meter, self._back_pressure)
        ledger.source.readers[spec.pipe] = station
        return station

    def _start(self) -> bool:
        """Claim nothing until every broker answers and every filter has loaded."""
        links, stations = self._links, self._stations.values()
        answered: list[object] = []
        self._home.line.call(look_around, answered.append)
        if not self._until(lambda: all(s.crew.has_started for s in stations) and bool(answered)):
            return False
        self._has_leases = True
        self._update_notes()
        if not self._until(lambda: all(link.now for link in links.values())):
            return False
        enrolled: list[None] = []
        for url, link in links.items():
            link.line.call(partial(enrol, self._plan, self._specs, url), enrolled.append)
        self._look_around()
        if not self._until(lambda: len(enrolled) == len(links) and not self._is_looking_around):
            return False
        for station in stations:
            station.is_open = True
        self._mailbox.wake()
        self._announce()
        self._scaling.begin()
        return True

    def _announce(self) -> None:
        names = ", ".join(spec.name for spec in self._specs)
        log.info("Running %s on %s.", names, self._home.line.name)
        least = sum(station.crew.target for station in self._stations.values())
        if self._options.workers is not None and least > self._options.workers:
            log.info("The filters need %s, which is over the budget.", counted(least, "worker"))

    def _serve(self) -> None:
        has_snapshots = len(self._links) == 1 and isinstance(self._home.line.broker, Store)
        drain = Drain(self._plan, set(self._stations), has_snapshots=has_snapshots)
        sampled_at = self._surveyed_at = clock.now()
        while not (self._stop_requests or self._is_drained):
            now = self._turn()
            is_idle = not any(s.held or s.ledger.forwarding for s in self._stations.values())
            may_be_over = self._options.drain and is_idle
            if not self._is_surveying:
                if now - self._surveyed_at > (
                    DRAIN_SURVEY_SECONDS if may_be_over else SURVEY_SECONDS
                ):
                    self._begin_survey(now)
            elif not any(link.survey for link in self._links.values()):
                self._is_surveying = False
                self._scaling.step(now)
                if self._options.drain:
                    depths = {pipe: self._depth(pipe) for pipe in self._plan.pipes}
                    around = self._neighbourhood
                    is_over = drain.is_over(depths, around.served, around.paused, now)
                    self._is_drained = is_over and is_idle
            if now - sampled_at > SURVEY_SECONDS:
                sampled_at = now
                self._update_notes()
                self._look_around()
                self._janitor.sweep_if_due(now)
        self._scaling.step(clock.now(), last=True)
        if self._is_drained:
            self._janitor.sweep()

    def _begin_survey(self, now: float) -> None:
        self._is_surveying, self._surveyed_at = True, now
        for pipe in self._plan.pipes if self._options.drain else self._stations:
            options = self._plan.pipes[pipe]
            limit = max(BACKLOG_LIMIT if pipe in self._stations else 1, options.capacity or 0)
            self._links[self._plan.url_of(pipe)].survey[pipe] = limit
        for link in self._links.values():
            link.advance(now)

    def _depth(self, pipe: str) -> Depth:
        return self._links[self._plan.url_of(pipe)].depths.get(pipe, Depth())

    def _update_notes(self) -> None:
        workers = {pipe: len(station.crew.staff) for pipe, station in self._stations.items()}
        note = RunnerNote(
            self._scaling.id, self._plan.name, socket.gethostname(), os.getpid(), workers
        )
        for link in self._links.values():
            link.note = msgspec.json.encode(note)

    def _look_around(self) -> None:
        def follow(neighbourhood: Neighbourhood) -> None:
            self._is_looking_around, self._neighbourhood = False, neighbourhood
            self._back_pressure.runners = Counter(
                p for r in neighbourhood.runners for p in r.workers
            )
            if not self._stop_requests and not self._is_drained and self._has_leases:
                self._scaling.obey(neighbourhood.scaled, neighbourhood.paused)

        if not self._is_looking_around:
            self._is_looking_around = True
            self._home.line.call(look_around, follow)

    def _turn(self) -> float:
        """Wait for something to happen, and deal with it."""
        stations = self._stations.values()
        is_settled = all(
            not s.held and len(s.crew.serving) == len(s.crew.workers) == s.crew.target
            for s in stations
        )
        now = clock.now()
        soonest = min(
            (s.wake_at for s in stations if s.wake_at > self._turned_at), default=math.inf
        )
        longest = IDLE_SECONDS if is_settled and not self._options.drain else SUPERVISE_SECONDS
        handlers = self._mailbox.wait(max(0.0, min(longest, soonest - now)))
        now = clock.now()
        for station in stations:
            station.pass_time(now - self._turned_at if station.is_open else 0.0)
        self._turned_at = now
        for handle in handlers:
            handle()
        if now - self._supervised_at >= SUPERVISE_SECONDS:
            self._supervised_at = now
            for station in stations:
                station.crew.supervise(now)
        now = clock.now()
        for station in stations:
            station.dispatch(now)
        if self._has_leases:
            for link in self._links.values():
                link.advance(now)
        return now

    def _until(self, is_done: Callable[[], bool], *, stops: int = 1, by: float = math.inf) -> bool:
        """Turn until it is so. False if enough stops were requested, or time ran out, first."""
        while not is_done():
            if self._stop_requests >= stops or self._turn() > by:
                return False
        return True

    def _wind_down(self) -> None:
        stations, links = self._stations.values(), self._links.values()
        for station in stations:
            station.is_open, station.crew.target = False, 0
        is_orderly = sys.exception() is None
        by = clock.now() + (self._options.grace if is_orderly else 0)
        if is_orderly and any(station.held for station in stations):
            log.info(
                "Stopping: running calls have %g s to finish. Signal again to hand them back now.",
                self._options.grace,
            )
        self._until(
            lambda: not any(w.errands for s in stations for w in s.crew.workers), stops=2, by=by
        )
        for station in stations:
            station.crew.dismiss(only_busy=is_orderly)
        if self._has_leases and not self._hand_back(by):
            names = ", ".join(link.line.name for link in links if not link.is_closed)
            log.warning("%s did not answer. Held messages return when the lease ends.", names)
        self._until(lambda: not any(station.crew.workers for station in stations), stops=2)

    def _hand_back(self, grace_ends: float) -> bool:
        links = self._links.values()
        began = clock.now()
        while not all(link.is_closed for link in links):
            now = self._turn()
            patience = max(began + HAND_BACK_SECONDS, grace_ends if self._stop_requests < 2 else 0)
            has_results = any(link.has_unsent or link.is_committing for link in links)
            if now > (patience if has_results else began + HAND_BACK_SECONDS):
                return False
            if not has_results:
                for link in links:
                    link.close()
        return True

    def _close(self) -> None:
        for station in self._stations.values():
            station.crew.dismiss()
        for link in self._links.values():
            link.line.close()
        self._mailbox.close()
        self._janitor.close()
