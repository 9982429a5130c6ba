"""How many workers a filter has needed lately, and what a worker of it costs to start."""

import math
from collections import deque

from duto.constraint.samples import FilterSample

IDLE_SECONDS = 8
"""A filter keeps the workers that it needed in this time, or for longer if they are dear."""
MOST_IDLE_SECONDS = 600
IDLE_LOADS = 10
"""An idle worker is kept for this many times as long as it took to load."""
TARGET_BUSY = 0.7


class Needs:
    """How many workers one filter has needed, and how long it is to keep those that it did not."""

    def __init__(self) -> None:
        self.worker_bytes = 0
        self.load_seconds = 0.0
        self.changed_at = self.shrunk_at = -math.inf
        self.was_in_use = False
        """It had calls when it last lost workers."""
        self._patience: float = IDLE_SECONDS
        self._needs: deque[tuple[float, int]] = deque()
        """When each number was last needed, the largest first."""

    def note(self, sample: FilterSample, needed: float, now: float) -> None:
        self.worker_bytes = sample.worker_bytes or self.worker_bytes
        self.load_seconds = sample.load_seconds or self.load_seconds
        self._need(sample.workers if sample.is_starting else math.ceil(needed / TARGET_BUSY), now)

    def _need(self, count: int, now: float) -> None:
        while self._needs and self._needs[-1][1] <= count:
            self._needs.pop()
        self._needs.append((now, count))

    def needed_since(self, moment: float) -> int:
        return next((count for at, count in self._needs if at > moment), 0)

    def patience(self, *, is_memory_short: bool) -> float:
        if is_memory_short:
            return IDLE_SECONDS
        return min(max(self._patience, IDLE_LOADS * self.load_seconds), MOST_IDLE_SECONDS)

    def note_growth(self, count: int, now: float) -> None:
        """Workers that are wanted back soon after they went should have stayed."""
        if (gone := now - self.shrunk_at) < 10 * self._patience:
            factor = 5 if self.was_in_use else 1.5
            self._patience = min(factor * self._patience, MOST_IDLE_SECONDS)
        elif MOST_IDLE_SECONDS < gone < math.inf:
            self._patience = IDLE_SECONDS
        self.shrunk_at = -math.inf
        self._need(count, now)
