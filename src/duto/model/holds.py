"""A filter's hold. A store keeps it as JSON in a named value; fields are only ever added."""

from typing import Literal

from msgspec import Struct

PREFIX = "hold/"


class Hold(Struct, frozen=True):
    """Times are seconds since 1970 on the store's clock."""

    cause: Literal["outage", "pause"]
    """One of the filter's `pause_on` was raised again and again, or `duto.Pause` was."""
    error: str
    since: float
    until: float
    """The end of a pause. In an outage, the time of the next probe."""
    probes: int = 0

    def is_over(self, now: float) -> bool:
        return self.cause == "pause" and now >= self.until
