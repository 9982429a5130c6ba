"""How much is in each pipe, and how each filter is doing."""

import math
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from duto.brokers.interface import Queue, Store
from duto.codecs import decode
from duto.constraint.diagnosis import Diagnosis
from duto.constraint.model import Limit
from duto.control.catalog import Catalog, live_runners
from duto.control.explanation import declared_names, diagnose_all
from duto.control.locator import Locator
from duto.control.measurements import Measurements, measure
from duto.control.runs import latest_runs, specs_by_pipeline
from duto.control.sources import read_cursors, read_standings
from duto.model.holds import Hold
from duto.model.plan import FilterSpec, PipeOptions
from duto.model.records import Depth, Tally
from duto.model.topology import Topology
from duto.system import clock

GROUPS_SHOWN = 10
DEAD_LETTERS_SEARCHED = 1000


class PipeStatus(Struct):
    ready: int
    delayed: int
    in_flight: int
    dead: int
    held: int
    """How many of those ready wait behind another message of their key."""
    capacity: int | None
    batches: int | None = None
    """If it is collected: how many of its messages are sealed batches, which each count once."""


class SourceStatus(Struct, kw_only=True):
    schedule: str
    cursor: Any = None
    """As plain values. That of a watched folder is not shown."""
    last_tick: datetime | None = None
    next_tick: datetime | None = None
    """In the past if it is due, and `None` if there is none or that is not known."""


class HoldStatus(Struct, kw_only=True):
    cause: Literal["outage", "pause"]
    error: str
    since: datetime
    until: datetime
    """The end of a pause. In an outage, the time of the next probe."""


class DeadPart(Struct):
    pipe: str
    id: str
    error: str


class OpenGroup(Struct):
    trace: str
    opened_at: float
    arrived: int
    pending: int
    dead: list[DeadPart]
    """The dead letters that hold it open."""


class FilterStatus(Struct, kw_only=True):
    pipe: str
    to: tuple[str, ...]
    workers: int | None
    """`None` on a plain queue, as are the totals."""
    processed: int | None
    """Messages consumed, dropped ones included."""
    dropped: int | None
    failed: int | None
    """Attempts that failed."""
    paused: bool
    recent: Measurements | None = None
    open_groups: int = 0
    oldest_groups: list[OpenGroup] = []
    start_error: str | None = None
    """Why a runner cannot start a new worker for it. The runner keeps trying."""
    source: SourceStatus | None = None
    hold: HoldStatus | None = None


class PipelineStatus(Struct, kw_only=True):
    """While it runs."""

    constraint: str | None = None
    limit: Limit = Limit.UNKNOWN
    throughput: float | None = None
    seconds_left: float | None = None


class Status(Struct, kw_only=True):
    """What waits in each pipe, and what each filter has done."""

    pipes: dict[str, PipeStatus]
    filters: dict[str, FilterStatus]
    runners: int | None
    """`None` on a broker that keeps no word of runners, totals or measurements."""
    elsewhere: dict[str, str]
    """Pipes that were not counted, with the broker that has them."""
    loading: int = 0
    """How many of the runners are still loading their filters."""
    constraint: str | None = None
    """That of the pipeline most in need."""
    seconds_left: float | None = None
    """Until every pipeline that runs has finished."""
    pipelines: dict[str, PipelineStatus] = {}
    """Those that have work for a live runner, by name."""
    shortages: list[str] = []
    """For each broker that is full, or nearly: the cause and the remedy."""
    edited_files: list[str] = []
    """Those of which a live runner's workers have imported more than one version."""

    @property
    def has_unknown_total(self) -> bool:
        """A source is at work, and only it knows how much more it will give."""
        pipes = [self.pipes[f.pipe] for f in self.filters.values() if f.source]
        return any(pipe.ready + pipe.delayed + pipe.in_flight for pipe in pipes)


def read_status(locator: Locator, more_pipes: Iterable[str] = ()) -> Status:
    catalog = locator.call(Catalog)
    topology = Topology([*locator.filters.values(), *catalog.topology.readers.values()])
    names = {pipe: spec.name for pipe, spec in topology.readers.items()} | catalog.names()
    own = locator.pipes
    known = [pipe for spec in topology.in_flow_order() for pipe in (spec.pipe, *spec.written_pipes)]
    known += sorted({*own, *more_pipes, *locator.call(_stored_pipes)})
    options = dict.fromkeys(known, PipeOptions())
    options |= {pipe: catalog.pipes[pipe] for pipe in known if pipe in catalog.pipes} | own
    # A recorded URL has no credentials, so only the code's own can be followed.
    elsewhere = {pipe: o.url for pipe, o in options.items() if o.url and pipe not in own}
    urls = {pipe: o.url or locator.url for pipe, o in options.items() if pipe not in elsewhere}
    specs = [spec for spec in topology.in_flow_order() if not spec.seals]
    # Before the depths, so that a tick that ends meanwhile shows as due, or by its outputs.
    sources = locator.call(partial(_sources, specs))
    depths: dict[str, Depth] = {}
    shortages = []
    for url in dict.fromkeys([locator.url, *urls.values()]):
        here = [pipe for pipe in urls if urls[pipe] == url]
        depths |= locator.connections.call(url, partial(_depths, here))
        if shortage := locator.connections.call(url, lambda broker: broker.space().shortage):
            shortages.append(shortage)

    runners, tallies = locator.call(live_runners), locator.call(_tallies)
    start_errors = {pipe: error for r in runners for pipe, error in r.start_errors.items()}
    runs = locator.call(partial(latest_runs, catalog))
    diagnoses = diagnose_all({name: run for name, run in runs.items() if run.is_live}, catalog)
    measured = {p: f for one in diagnoses.values() if one for p, f in one.model.filters.items()}
    status = Status(
        pipes={pipe: _pipe_status(depths[pipe], options[pipe]) for pipe in urls},
        filters={},
        runners=None if tallies is None else len(runners),
        elsewhere=elsewhere,
        loading=sum(runner.is_loading for runner in runners),
        shortages=shortages,
        edited_files=sorted({file for runner in runners for file in runner.edited_files}),
    )
    for spec in specs:
        tally = (tallies or {}).get(spec.declared_pipe, Tally())
        if spec.collects in status.pipes and spec.pipe in status.pipes:
            _add_batches(status.pipes[spec.declared_pipe], status.pipes.pop(spec.pipe))
        entry = status.filters[names[spec.pipe]] = FilterStatus(
            pipe=spec.declared_pipe,
            to=spec.to,
            workers=sum(runner.workers.get(spec.pipe, 0) for runner in runners),
            processed=tally.processed,
            dropped=tally.dropped,
            failed=tally.failed,
            paused=spec.pipe in catalog.paused,
            start_error=start_errors.get(spec.pipe),
            source=sources.get(spec.pipe),
            hold=_hold_status(catalog.holds.get(spec.pipe)),
        )
        if tallies is None:
            entry.workers = entry.processed = entry.dropped = entry.failed = None
        if spec.pipe in measured:
            entry.recent = measure(measured[spec.pipe])
        if spec.of is not None and spec.pipe in urls:
            region = [pipe for pipe in topology.region(spec) if depths.get(pipe, Depth()).dead]
            locator.connections.call(urls[spec.pipe], partial(_add_groups, entry, region))
    _add_pipelines(status, diagnoses, catalog, depths)
    return status


def _add_pipelines(
    status: Status,
    diagnoses: Mapping[str, Diagnosis | None],
    catalog: Catalog,
    depths: Mapping[str, Depth],
) -> None:
    pipelines, names = specs_by_pipeline(catalog), catalog.names()
    times = []
    for name, diagnosis in diagnoses.items():
        specs = pipelines[name]
        entry = status.pipelines[name] = PipelineStatus()
        if diagnosis is not None:
            entry.constraint = declared_names(specs, names).get(diagnosis.cause.pipe or "")
            entry.limit, entry.throughput = diagnosis.cause.limit, diagnosis.throughput
            entry.seconds_left = _seconds_left(diagnosis, specs, depths)
        status.constraint = status.constraint or entry.constraint
        if any(depths.get(spec.pipe, Depth()).load for spec in specs):
            times.append(entry.seconds_left)
    status.seconds_left = max(filter(None, times)) if times and all(times) else None


def _add_batches(pipe: PipeStatus, batches: PipeStatus) -> None:
    pipe.batches = batches.ready + batches.delayed + batches.in_flight + batches.dead
    for state in ("ready", "delayed", "in_flight", "dead"):
        setattr(pipe, state, getattr(pipe, state) + getattr(batches, state))


def _sources(specs: list[FilterSpec], broker: Queue) -> dict[str, SourceStatus]:
    sources = {spec.pipe: spec.source for spec in specs if spec.source}
    standings = read_standings(broker, list(sources))
    cursors = read_cursors(broker, [pipe for pipe, source in sources.items() if not source.watch])
    found, now = {}, clock.wall()
    for pipe, source in sources.items():
        standing, watch = standings[pipe], source.watch
        schedule = str(standing.timetable.schedule if standing.timetable else source.schedule)
        found[pipe] = SourceStatus(
            schedule=f"watches {Path(watch.folder, watch.pattern)}" if watch else schedule,
            last_tick=_moment(standing.last.at),
            next_tick=_moment(standing.next_tick(now, now)),
        )
        if cursor := cursors.get(pipe):
            found[pipe].cursor = decode(cursor.body, cursor.content_type, None, cursor.hint)
    return found


def _hold_status(hold: Hold | None) -> HoldStatus | None:
    if hold is None or hold.is_over(clock.wall()):
        return None
    since, until = (
        datetime.fromtimestamp(max(at, hold.since), UTC) for at in (hold.since, hold.until)
    )
    return HoldStatus(cause=hold.cause, error=hold.error, since=since, until=until)


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds in (None, math.inf) else datetime.fromtimestamp(seconds or 0, UTC)


def _stored_pipes(broker: Queue) -> list[str]:
    return broker.pipes() if isinstance(broker, Store) else []


def _tallies(broker: Queue) -> dict[str, Tally] | None:
    return broker.tallies() if isinstance(broker, Store) else None


def _depths(pipes: list[str], broker: Queue) -> dict[str, Depth]:
    return broker.depths(pipes)


def _pipe_status(depth: Depth, options: PipeOptions) -> PipeStatus:
    return PipeStatus(
        depth.ready + depth.held,
        depth.delayed,
        depth.in_flight,
        depth.dead,
        depth.held,
        options.capacity,
    )


def _add_groups(join: FilterStatus, pipes_with_dead: list[str], broker: Queue) -> None:
    if not isinstance(broker, Store):
        return
    groups = broker.open_groups(join.pipe, GROUPS_SHOWN)
    shown = {g.id: OpenGroup(g.trace, g.opened_at, g.arrived, g.pending, []) for g in groups.oldest}
    for pipe in pipes_with_dead if shown else ():
        for letter in islice(broker.dead_letters(pipe), DEAD_LETTERS_SEARCHED):
            for member in letter.envelope.groups or ():
                if member.group in shown:
                    shown[member.group].dead.append(
                        DeadPart(pipe, letter.envelope.id, letter.error)
                    )
    join.open_groups, join.oldest_groups = groups.count, list(shown.values())


def _seconds_left(
    diagnosis: Diagnosis, specs: list[FilterSpec], depths: Mapping[str, Depth]
) -> float | None:
    own = {spec.pipe: depths[spec.pipe] for spec in specs if spec.pipe in depths}
    has_unknown_total = any(spec.source and own.get(spec.pipe, Depth()).work for spec in specs)
    # Nothing tells when delayed messages are due, or when dead ones let their keys go on.
    delayed, load = (sum(getattr(d, state) for d in own.values()) for state in ("delayed", "load"))
    is_waiting = delayed > load / 4 or any(d.held and not d.work for d in own.values())
    if has_unknown_total or is_waiting:
        return None
    return diagnosis.seconds_left({pipe: depth.load for pipe, depth in own.items()})
