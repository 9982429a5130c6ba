"""A pipe's depth, from the counts that AMQP gives: ready messages and consumers."""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from duto.brokers.transports.rabbitmq.layout import Layout, dead_queue, holders_queue
from duto.model.records import Depth

FRESH_SECONDS = 0.25
TRANSIT_SECONDS = 1.0
"""A delayed message is in no count while it changes level, which takes milliseconds."""
RECOVERY_SECONDS = 3.0
"""A server that has just started counts none in a queue that it is still recovering."""


class _Aside(NamedTuple):
    """What is not in the pipe's own queue."""

    read_at: float = -math.inf
    has_ladder: bool = False
    delayed: int = 0
    holders: int = 0
    dead: int = 0


class Gauge:
    def __init__(self, layout: Layout, *, after_outage: bool) -> None:
        self._layout = layout
        self._trusted_from = time.monotonic() + RECOVERY_SECONDS * after_outage
        self._aside: dict[str, _Aside] = {}
        self._still_since: dict[str, float] = {}

    def disturb(self, pipe: str) -> None:
        """This client has added a delayed message or a dead letter."""
        self._aside.pop(pipe, None)
        self._still_since.pop(pipe, None)

    def read(self, held: Mapping[str, int], *, roughly: bool = False) -> dict[str, Depth]:
        """The depths of pipes, given how many messages this client holds of each.

        `roughly` lets a busy pipe reuse its recent counts of all but the ready messages.
        """
        depths = {}
        for pipe, own in held.items():
            aside = self._aside.get(pipe, _Aside())
            recent = roughly and time.monotonic() - aside.read_at < FRESH_SECONDS
            ready = self._layout.ready(pipe) if recent else 0
            if not recent or not (ready or own):
                aside, ready = self._read_all(pipe, own)
            depths[pipe] = Depth(ready, 0, aside.delayed, own + aside.holders, aside.dead)
        return depths

    def may_hide_a_message(self, pipe: str, depth: Depth) -> bool:
        """Whether the pipe looks finished, but has not done so for long enough to be believed."""
        aside = self._aside[pipe]
        still_for = aside.read_at - self._still_since.get(pipe, aside.read_at)
        in_transit = aside.has_ladder and still_for < TRANSIT_SECONDS
        return not depth.work and (in_transit or aside.read_at < self._trusted_from)

    def _read_all(self, pipe: str, own: int) -> tuple[_Aside, int]:
        # In the order that messages move, so that one that moves is seen twice rather than never.
        started = time.monotonic()
        holders = self._other_holders(pipe, own)
        levels = [] if holders is None else self._layout.levels(pipe)
        delayed = sum(map(self._layout.ready, levels))
        ready = self._layout.ready(pipe)
        if holders == 0:
            holders = self._other_holders(pipe, own)
        dead = 0 if holders is None else self._layout.ready(dead_queue(pipe))
        if delayed or holders:
            self._still_since.pop(pipe, None)
        else:
            self._still_since.setdefault(pipe, started)
        aside = self._aside[pipe] = _Aside(started, bool(levels), delayed, holders or 0, dead)
        return aside, ready

    def _other_holders(self, pipe: str, own: int) -> int | None:
        """None if the pipe has no helper queues, since nothing has claimed from it."""
        count = self._layout.count(holders_queue(pipe))
        return None if count is None else max(0, count.consumers - (own > 0))
