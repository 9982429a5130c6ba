"""Telling an outage from messages that are at fault themselves. Both raise one of `pause_on`."""

import math
from collections.abc import Sequence
from itertools import islice

from duto.model.records import Delivery

FAILURES_IN_A_ROW = 3
RECENT_SECONDS = 2.0
MOST_REMEMBERED = 100_000


class OutageDetector:
    """A message's first such failure is not charged, as it may be the first of an outage.

    It is charged for both if it fails again, and other messages have succeeded meanwhile.
    """

    def __init__(self, attempts: int) -> None:
        self._attempts = attempts
        self._successes = self._in_a_row = 0
        self._succeeded_at = -math.inf
        self._failed_after: dict[str, int] = {}
        """For each message that failed uncharged: the count of successes by then."""
        self._only_failure: str | None = None
        """The one message that has failed since, and right after, the last success."""

    @property
    def sees_outage(self) -> bool:
        return self._in_a_row >= FAILURES_IN_A_ROW

    def note_success(self, now: float) -> None:
        self._successes, self._succeeded_at = self._successes + 1, now
        self._in_a_row, self._only_failure = 0, None

    def is_own_fault(self, call: Sequence[Delivery], now: float) -> bool:
        """Also counts the failure."""
        first = call[0].envelope.id
        is_suspect = any(
            delivery.attempts
            or self._failed_after.get(delivery.envelope.id, math.inf) < self._successes
            for delivery in call
        )
        if first == self._only_failure or (is_suspect and not self._in_a_row):
            self._in_a_row, self._only_failure = 0, None
            if len(call) > 1:  # Its halves run next, and stay suspects.
                self._failed_after |= {delivery.envelope.id: -1 for delivery in call}
            elif self._failed_after.pop(first, None) is not None and not call[0].attempts:
                call[0].attempts = min(1, self._attempts - 1)
            return True
        is_first = not self._in_a_row and now - self._succeeded_at < RECENT_SECONDS
        self._in_a_row, self._only_failure = self._in_a_row + 1, first if is_first else None
        self.remember(call)
        return False

    def remember(self, call: Sequence[Delivery]) -> None:
        for delivery in call:
            self._failed_after.setdefault(delivery.envelope.id, self._successes)
        if len(self._failed_after) > MOST_REMEMBERED:
            newer = islice(self._failed_after.items(), MOST_REMEMBERED // 2, None)
            self._failed_after = dict(newer)
