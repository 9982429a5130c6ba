"""How much more a broker can hold, and how fast a filter uses that up."""

import logging
import math
from collections.abc import Iterable

from duto.brokers.interface import Queue
from duto.model.bundle import Bundle, count_of
from duto.model.envelope import Outgoing
from duto.model.records import MAX_GROWTH, Claimed, stored_bytes
from duto.system import clock

log = logging.getLogger("duto")

MEASURE_SECONDS = 1.0
REMINDER_SECONDS = 60.0


class Headroom:
    """A broker's free bytes: its last word on them, less the results gathered since."""

    def __init__(self) -> None:
        self._spent = self._committed = 0
        self._limit = self._measured = math.inf
        self._measured_at = self._warned_at = -math.inf

    @property
    def free(self) -> float:
        return self._limit - self._spent

    def spend(self, size: int) -> None:
        self._spent += size

    def confirm(self, size: int) -> None:
        """The broker now has this many more of the bytes that were spent."""
        self._committed += size

    def measure_if_due(self, broker: Queue) -> None:
        """On the broker's thread, before a commit."""
        now = clock.now()
        is_half_spent = self._limit < math.inf and self.free <= self._measured / 2
        if not is_half_spent and now - self._measured_at < MEASURE_SECONDS:
            return
        space = broker.space()
        self._measured, self._measured_at = space.free_bytes, now
        self._limit = self._committed + space.free_bytes
        if space.shortage and now - self._warned_at > REMINDER_SECONDS:
            self._warned_at = now
            log.warning("%s", space.shortage)


class Growth:
    """What a filter's recent calls added to the broker of its outputs, and took from it."""

    def __init__(self, pipes: Iterable[str], *, removes_input: bool) -> None:
        self._added = dict.fromkeys(pipes, 0.0)
        self._removed = self._inputs = 0.0
        self._removes_input = removes_input

    @property
    def is_known(self) -> bool:
        return self._inputs > 0

    @property
    def bytes_each(self) -> float:
        """Added for each input, or 0 for a filter that need not wait for a full broker."""
        added = sum(self._added.values())
        return added / self._inputs if added > MAX_GROWTH * self._removed else 0.0

    @property
    def main_pipes(self) -> list[str]:
        """Those that get the bulk of it."""
        half_the_most = max(self._added.values()) / 2
        return [pipe for pipe, added in self._added.items() if added >= half_the_most]

    def observe(self, done: Claimed, outputs: list[Outgoing | Bundle]) -> None:
        self._inputs = self._inputs / 2 + count_of(done)
        self._removed = self._removed / 2 + (stored_bytes(done) if self._removes_input else 0)
        for pipe, added in self._added.items():
            self._added[pipe] = added / 2 + stored_bytes(o for o in outputs if o.pipe == pipe)
