"""When ticks are due, with no real waiting."""

import math
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

import duto
from duto.model.schedules import Schedule, Timetable

LISBON = ZoneInfo("Europe/Lisbon")
SPRING, AUTUMN = "2027-03-27", "2027-10-30"
"""The days before Lisbon's clocks go from 01:00 to 02:00, and from 02:00 back to 01:00."""


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def shown(times):
    return [f"{datetime.fromtimestamp(time, LISBON):%d %H:%M%z}" for time in times]


def run(schedule, began, spans):
    """The ticks of a runner that is up for these spans, and looks every ten seconds."""
    timetable, ticks = Timetable.starting(schedule, began, None), []
    for start, end in spans:
        for now in range(int(start), int(end), 10):
            while (due := timetable.next_tick(ticks[-1] if ticks else None, now, start)) <= now:
                ticks.append(due)
    return ticks


@pytest.mark.parametrize("missed", ["last", "all", "skip"])
@pytest.mark.parametrize(
    ("day", "expected"),
    [
        (SPRING, ["27 01:30+0000", "28 02:00+0100"]),
        (AUTUMN, ["30 01:30+0100", "31 01:30+0100"]),
    ],
)
def test_a_time_that_is_skipped_or_repeated_runs_once(day, expected, missed):
    began = at(day)
    nights = [(began + n * 86400, began + n * 86400 + 3 * 3600) for n in range(2)]
    schedule = Schedule(cron="30 1 * * *", tz="Europe/Lisbon", missed=missed)
    assert shown(run(schedule, began, nights)) == expected


@pytest.mark.parametrize(
    ("day", "missed", "expected"),
    [
        (SPRING, "all", ["27 01:30+0000", "28 02:00+0100", "29 01:30+0100"]),
        (AUTUMN, "all", ["30 01:30+0100", "31 01:30+0100", "01 01:30+0000"]),
        (SPRING, "last", ["29 01:30+0100"]),
        (AUTUMN, "last", ["01 01:30+0000"]),
        (SPRING, "skip", []),
        (AUTUMN, "skip", []),
    ],
)
def test_downtime_across_a_change_of_the_clocks(day, missed, expected):
    back = at(day) + 2.5 * 86400
    schedule = Schedule(cron="30 1 * * *", tz="Europe/Lisbon", missed=missed)
    assert shown(run(schedule, at(day), [(back, back + 60)])) == expected


def test_a_runner_that_starts_in_the_repeated_hour_does_not_repeat_its_tick():
    schedule = Schedule(cron="30 1 * * *", tz="Europe/Lisbon")
    spans = [(at("2027-10-31 00:00"), at("2027-10-31 00:40"))]
    spans += [(at("2027-10-31 01:10"), at("2027-10-31 02:00"))]
    assert shown(run(schedule, spans[0][0], spans)) == ["31 01:30+0100"]
    assert run(schedule, spans[1][0], spans[1:]) == []


def test_an_hourly_line_keeps_to_real_hours():
    began = at("2027-10-30 22:59")
    ticks = run(Schedule(cron="0 * * * *", tz="Europe/Lisbon"), began, [(began, began + 4 * 3600)])
    assert ticks == [began + 60 + 3600 * n for n in range(4)]


@pytest.mark.parametrize(
    ("missed", "expected"),
    [
        ("all", [0, 100, 200, 300, 400, 500]),
        ("last", [0, 100, 400, 500]),
        ("skip", [0, 100, 500]),
    ],
)
def test_every_stays_on_its_grid_through_downtime(missed, expected):
    assert run(Schedule(100, missed=missed), 0, [(0, 150), (420, 550)]) == expected


def test_a_year_of_missed_seconds_costs_no_loop_and_no_drift():
    timetable = Timetable.starting(Schedule(0.1), 1.8e9, None)
    due = timetable.next_tick(1.8e9, 1.8e9 + 365 * 86400 + 0.05, 0)
    assert due == pytest.approx(1.8e9 + 365 * 86400, abs=1e-5)
    assert timetable.next_tick(round(due, 6), due + 0.01, 0) == pytest.approx(due + 0.1, abs=1e-5)


def test_an_edited_schedule_follows_the_last_tick_and_owes_none():
    assert Timetable.starting(Schedule(3600), 1010, 1000).next_tick(1000, 1010, 0) == 4600
    sooner = Timetable.starting(Schedule(1, missed="all"), 2000, 1000)
    assert sooner.next_tick(1000, 2000, 0) == 2000


def test_no_schedule_is_one_tick():
    once = Timetable.starting(Schedule(missed="skip"), 1000, None)
    assert (once.next_tick(None, 9000, 9000), once.next_tick(1000, 9000, 0)) == (1000, math.inf)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cron": "every day"}, ['cron="30 2 * * *"', "number of fields"]),
        ({"cron": "61 * * * *"}, ['cron="30 2 * * *"', "bad minute"]),
        ({"cron": "0 0 30 2 *"}, ["day-of-month"]),
        ({"cron": 5}, ["not text"]),
        ({"cron": "0 0 * * *", "tz": "Europe/Lisbom"}, ["Did you mean 'Europe/Lisbon'"]),
        ({"cron": "0 0 * * *", "tz": "../etc"}, ['tz="Europe/Lisbon"']),
        ({"every": 5, "tz": "Europe/Lisbon"}, ["without cron="]),
        ({"every": 5, "cron": "* * * * *"}, ["not both"]),
        ({"every": 0}, ["every must be"]),
        ({"every": 5, "missed": "none"}, ['"skip"']),
        ({"batch": 5}, ["remove batch="]),
    ],
)
def test_a_bad_schedule_is_refused_as_it_is_declared(options, words):
    with pytest.raises(duto.UsageError) as raised:
        duto.Pipeline().source(name="poll", **options)(lambda: None)
    assert [word for word in ["Source 'poll'", *words] if word not in str(raised.value)] == []
