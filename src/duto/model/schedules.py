"""When a source's ticks are due. Times are seconds since 1970 on the store's clock."""

import math
from datetime import datetime
from typing import Literal

from msgspec import Struct

from duto.errors import UsageError
from duto.model.checks import check_number
from duto.model.text import did_you_mean, duration

LEAST_EVERY_SECONDS = 0.01
LATE_SECONDS = 60.0
"""A tick that could not be sent for this long is missed, although a runner was up."""
_ROUNDING_SECONDS = 1e-4

Missed = Literal["last", "all", "skip"]


class Schedule(Struct, frozen=True, omit_defaults=True):
    """With neither `every` nor `cron`, it has one tick."""

    every: float | None = None
    cron: str | None = None
    tz: str = "UTC"
    missed: Missed = "last"

    def __str__(self) -> str:
        if self.cron is not None:
            return f"{self.cron} {self.tz}"
        return "once" if self.every is None else f"every {duration(self.every)}"

    def check(self) -> None:
        if self.missed not in ("last", "all", "skip"):
            raise UsageError(f'missed must be "last", "all" or "skip", not {self.missed!r:.100}.')
        if self.every is not None and self.cron is not None:
            raise UsageError("give every= or cron=, not both.")
        if self.every is not None:
            check_number("every", self.every, zero=False)
            if self.every < LEAST_EVERY_SECONDS:
                raise UsageError(
                    f"every must be {LEAST_EVERY_SECONDS} s or more. To be called again at once, "
                    "use tick.again()."
                )
        if self.cron is not None:
            _check_zone(self.tz)
            self._check_cron()
        elif self.tz != "UTC":
            raise UsageError('tz has no effect without cron=. Add one, such as cron="30 2 * * *".')

    def _check_cron(self) -> None:
        from cronsim import CronSimError

        try:
            if isinstance(self.cron, str) and self.cron_after(1.7e9) < math.inf:
                return
            why = "it names no real time" if isinstance(self.cron, str) else "it is not text"
        except CronSimError as error:
            why = str(error).lower()
        raise UsageError(
            f"{self.cron!r:.100} is not a cron line: {why}. Give the minute, hour, day, month and "
            'weekday, for example cron="30 2 * * *" for 02:30 each day.'
        )

    def cron_after(self, moment: float) -> float:
        from zoneinfo import ZoneInfo

        from cronsim import CronSim

        assert self.cron is not None
        times = CronSim(self.cron, datetime.fromtimestamp(moment, ZoneInfo(self.tz)))
        # In the hour that daylight saving repeats, the first of these may have passed.
        return next((at for at in map(datetime.timestamp, times) if at > moment), math.inf)


def _check_zone(tz: object) -> None:
    import zoneinfo

    try:
        zoneinfo.ZoneInfo(tz)  # type: ignore[arg-type]
    except (LookupError, ValueError, TypeError, OSError):
        raise UsageError(
            f'{tz!r:.100} is not a time zone. Give its name, for example tz="Europe/Lisbon".'
            + did_you_mean(str(tz), zoneinfo.available_timezones())
        ) from None


class Timetable(Struct, frozen=True):
    """A schedule since it took effect. `last` is the latest scheduled tick that has ended."""

    schedule: Schedule
    first_at: float | None
    """`None` if the schedule has no tick left."""

    @classmethod
    def starting(cls, schedule: Schedule, now: float, last: float | None) -> "Timetable":
        now = math.floor(now * 1000) / 1000
        if schedule.cron is not None:
            first_at = schedule.cron_after(now)
            return cls(schedule, None if first_at == math.inf else first_at)
        if last is None or schedule.every is None:
            return cls(schedule, now)
        return cls(schedule, max(now, last + schedule.every))

    def next_tick(self, last: float | None, now: float, up_since: float) -> float:
        """The next to run, which may be due already. `up_since` is the end of any downtime."""
        if self.first_at is None:
            return math.inf
        has_begun = last is not None and last + _ROUNDING_SECONDS > self.first_at
        first = self.after(last) if last is not None and has_begun else self.first_at
        if first > now or self.schedule.missed == "all":
            return first
        latest = self._latest(first, now)
        is_owed = self.schedule.missed == "last" or (not has_begun and self.schedule.cron is None)
        return latest if is_owed or latest >= max(up_since, now - LATE_SECONDS) else self.after(now)

    def after(self, moment: float) -> float:
        moment += _ROUNDING_SECONDS
        if self.schedule.cron is not None:
            return self.schedule.cron_after(moment)
        if (every := self.schedule.every) is None or self.first_at is None:
            return math.inf
        # Counted from the first, so that the ticks never drift.
        return self.first_at + every * (math.floor((moment - self.first_at) / every) + 1)

    def _latest(self, due: float, now: float) -> float:
        """By halves, since a year's downtime may have missed millions."""
        bound = now
        while (following := self.after(due)) <= now:
            middle = (following + max(following, bound)) / 2
            if (beyond := self.after(middle)) <= now:
                due = beyond
            else:
                due, bound = following, middle
        return due
