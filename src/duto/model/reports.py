"""What one run did. A store keeps it as JSON in a named value; fields are only ever added."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

PREFIX = "run/"
KEEP_SECONDS = 30 * 24 * 3600


class FilterCounts(Struct):
    """Of messages, not of attempts."""

    done: int = 0
    retried: int = 0
    """Those that failed and were put back for another attempt, however many times."""
    dead: int = 0


class RunReport(Struct, kw_only=True):
    """What one runner did from its start to its end, as `Pipeline.run` returns it."""

    started_at: datetime
    seconds: float
    entered: int
    """The messages from outside the pipeline that its filters finished with."""
    dead: int
    filters: dict[str, FilterCounts]
    pipeline: str
    state: Literal["running", "finished", "interrupted"]
    """If interrupted, its runner died or lost touch, and the figures are as of its last commit."""
