"""A pipe's depth, from the counts that AMQP gives: ready messages and consumers."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from duto.brokers.transports.rabbitmq.connection import Channel
from duto.brokers.transports.rabbitmq.layout import Layout, dead_queue, holders_queue
from duto.brokers.transports.transport import Purpose
from duto.model.records import Depth

FRESH_SECONDS = 0.25
"""For how long a busy pipe's round reuses its counts of all but the ready messages."""
TRANSIT_SECONDS = 1.0
"""A delayed message is in no count while it changes level, which takes milliseconds."""
RECOVERY_SECONDS = 3.0
"""A server that has just started counts none in a queue that it is still recovering."""
RECOUNT_SECONDS = 0.1


class _SideCounts(NamedTuple):
    """What is not in the pipe's own queue."""

    read_at: float
    delayed: int
    holders: int
    dead: int
    still_since: float | None
    """Since when there have been no delayed messages and no other holders."""
    is_doubtful: bool


class Depths:
    def __init__(self, layout: Layout, *, after_outage: bool) -> None:
        self._layout = layout
        self._trusted_from = time.monotonic() + RECOVERY_SECONDS * after_outage
        self._sides: dict[str, _SideCounts] = {}
        self._watched: Sequence[str] = ()
        self._channel: Channel | None = None
        self._unanswered = 0
        self._saw_work = False

    def forget(self, pipe: str) -> None:
        """This client adds a delayed message or a dead letter."""
        self._sides.pop(pipe, None)

    def read(self, held: Mapping[str, int], purpose: Purpose) -> dict[str, Depth]:
        """The depths of pipes, given how many messages this client holds of each."""
        depths, doubtful = {}, {}
        for pipe, own in held.items():
            if purpose is not Purpose.STATUS:
                self._layout.ensure_pipe(pipe, with_helpers=True)
            side = self._sides.get(pipe) if purpose is Purpose.ROUND else None
            is_fresh = side is not None and time.monotonic() - side.read_at < FRESH_SECONDS
            ready = self._layout.ready(pipe) if is_fresh else 0
            if side is None or not is_fresh or not (ready or own):
                side, ready = self._read_all(pipe, own)
            depth = depths[pipe] = Depth(ready, 0, side.delayed, own + side.holders, side.dead)
            if side.is_doubtful and not depth.work:  # Not yet for long enough to be believed.
                depth.delayed += purpose is Purpose.ROUND
                doubtful[pipe] = own
        if doubtful and purpose is Purpose.STATUS:
            self._layout.connection.pause(RECOUNT_SECONDS)
            depths |= self.read(doubtful, purpose)
        return depths

    def _read_all(self, pipe: str, own: int) -> tuple[_SideCounts, int]:
        # In the order that messages move, so that one that moves is seen twice rather than never.
        now = time.monotonic()
        holders = self._other_holders(pipe, own)
        levels = [] if holders is None else self._layout.levels(pipe)
        delayed = sum(map(self._layout.ready, levels))
        ready = self._layout.ready(pipe)
        if holders == 0:
            holders = self._other_holders(pipe, own)
        dead = 0 if holders is None else self._layout.ready(dead_queue(pipe))
        last = self._sides.get(pipe)
        since = None if delayed or holders else (last and last.still_since) or now
        in_transit = bool(levels) and now - (since or now) < TRANSIT_SECONDS
        is_doubtful = in_transit or now < self._trusted_from
        self._sides[pipe] = _SideCounts(now, delayed, holders or 0, dead, since, is_doubtful)
        return self._sides[pipe], ready

    def _other_holders(self, pipe: str, own: int) -> int | None:
        """None if the pipe has no helper queues, since nothing has claimed from it."""
        count = self._layout.count(holders_queue(pipe))
        return None if count is None else max(0, count.consumers - (own > 0))

    def watch(self, pipes: Sequence[str]) -> None:
        """Choose the pipes for `sees_work`."""
        if pipes and (self._channel is None or self._channel.failure is not None):
            self._channel, self._unanswered = Channel(self._layout.connection), 0
        self._watched, self._saw_work = pipes, False

    def sees_work(self, *, look: bool) -> bool:
        """Asks for counts without waiting, and tells what earlier answers said."""
        if look and self._channel and self._channel.pika.is_open and not self._unanswered:
            self._unanswered = len(self._watched)
            for pipe in self._watched:
                self._channel.pika.queue_declare(pipe, passive=True, callback=self._on_count)
        self._layout.connection.poll()
        saw_work, self._saw_work = self._saw_work, False
        return saw_work

    def _on_count(self, frame: Any) -> None:
        self._unanswered -= 1
        self._saw_work |= frame.method.message_count > 0 and frame.method.queue in self._watched
