"""Reading and changing what a store keeps about sources. See `model/sources.py`."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from duto.brokers.interface import Queue
from duto.errors import Conflict
from duto.model.envelope import new_id, pack
from duto.model.plan import FilterSpec
from duto.model.records import Delivery, Reply, Value, Write, deliveries
from duto.model.schedules import Timetable
from duto.model.sources import Cursor, LastTick, SourceState, TickBody

T = TypeVar("T")


class Standing(NamedTuple):
    """Where a source is in its schedule."""

    timetable: Timetable | None
    """`None` until a runner has started with it."""
    last: LastTick

    def next_tick(self, now: float, up_since: float) -> float:
        if self.timetable is None:
            return math.inf
        since = max(up_since, self.last.ended_at)  # A tick that overran has missed others too.
        return self.timetable.next_tick(self.last.scheduled_at, now, since)


def _decoded(values: Mapping[str, Value], name: str, type: type[T]) -> T | None:
    return msgspec.msgpack.decode(values[name].data, type=type) if name in values else None


def _standing(values: Mapping[str, Value], pipe: str) -> Standing:
    last = _decoded(values, f"source/{pipe}/last", LastTick) or LastTick()
    return Standing(_decoded(values, f"source/{pipe}/timetable", Timetable), last)


def _cursor(values: Mapping[str, Value], pipe: str) -> Cursor:
    kept = _decoded(values, f"cursor/{pipe}/value", Cursor) or Cursor()
    reset = _decoded(values, f"cursor/{pipe}/reset", Cursor) or Cursor()
    return kept if kept.reset == reset.reset else reset


def read_standings(broker: Queue, pipes: Sequence[str]) -> dict[str, Standing]:
    values = broker.values([f"source/{pipe}/" for pipe in pipes]) if pipes else {}
    return {pipe: _standing(values, pipe) for pipe in pipes}


def read_cursors(broker: Queue, pipes: Sequence[str]) -> dict[str, Cursor]:
    values = broker.values([f"cursor/{pipe}/" for pipe in pipes]) if pipes else {}
    return {pipe: _cursor(values, pipe) for pipe in pipes}


def begin_schedules(broker: Queue, specs: Iterable[FilterSpec], now: float) -> None:
    """Have new and edited schedules take effect."""
    schedules = {spec.pipe: spec.source.schedule for spec in specs if spec.source}
    while schedules:
        values, writes = broker.values(["source/"]), []
        for pipe, schedule in schedules.items():
            known, last = _standing(values, pipe)
            if known and replace(known.schedule, missed=schedule.missed) == schedule:
                timetable = Timetable(schedule, known.first_at)
            else:
                timetable = Timetable.starting(schedule, now, last.scheduled_at)
            if timetable != known:
                name = f"source/{pipe}/timetable"
                writes.append(
                    Write(name, pack(timetable), expect=values.get(name, Value()).version)
                )
        if not writes:
            return
        with suppress(Conflict):  # Another runner is starting too.
            broker.write(writes)
            return


def send_due_ticks(
    broker: Queue, pipes: Sequence[str], now: float, up_since: float
) -> dict[str, float]:
    """Gives the time of each source's next tick, which is no later than `now` if one is due."""
    times = {}
    for pipe, standing in read_standings(broker, pipes).items():
        times[pipe] = at = standing.next_tick(now, up_since)
        if at <= now:
            tick = TickBody(datetime.fromtimestamp(at, UTC), "schedule").addressed_to(pipe)
            broker.send([tick], capacity=1)  # Not until the one before has ended.
    return times


def reset_cursor(broker: Queue, pipe: str, cursor: Cursor) -> None:
    """A tick that is running cannot undo this."""
    broker.write([Write(f"cursor/{pipe}/reset", pack(replace(cursor, reset=new_id())))])


def attach_states(broker: Queue, reply: Reply, source_pipes: Container[str]) -> None:
    """To the ticks that were claimed, after which no other tick can change them."""
    ticks = {pipe: deliveries(got) for pipe, got in reply.claimed.items() if pipe in source_pipes}
    if not ticks:
        return
    reply.claimed |= {pipe: [*claimed] for pipe, claimed in ticks.items()}
    values = broker.values([f"{kind}/{pipe}/" for pipe in ticks for kind in ("source", "cursor")])
    for pipe, claimed in ticks.items():
        for tick in claimed:
            tick.source = SourceState(_cursor(values, pipe), _standing(values, pipe).last)


def writes_at_end(pipe: str, tick: Delivery, cursor: Cursor | None, now: float) -> list[Write]:
    """For the commit in which a tick is done, or dies."""
    assert tick.source is not None
    body, scheduled_at = TickBody.of(tick.envelope), tick.source.last.scheduled_at
    if body.cause == "schedule":  # A dead one that is retried must not turn the schedule back.
        scheduled_at = max(body.seconds, scheduled_at or 0.0)
    writes = [Write(f"source/{pipe}/last", pack(LastTick(body.seconds, now, scheduled_at)))]
    return writes if cursor is None else [*writes, Write(f"cursor/{pipe}/value", pack(cursor))]
