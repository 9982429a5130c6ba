"""Sending each source's ticks when they are due. Every runner does, and the store takes one."""

import math
from collections.abc import Callable, Collection
from functools import partial
from itertools import islice

from duto.brokers.interface import Queue
from duto.control import sources
from duto.model.sources import TickBody
from duto.runner.broker_thread import BrokerThread

AT_ONCE = 50
"""Each send is a commit, and the runner's rounds wait for them."""
LEAST_REST_SECONDS = 0.25
REST_PER_SOURCE = 0.01
"""A tick that is due is looked at again after this, in case another runner has ended it."""


class TickTimer:
    """Times are on the store's clock. `prompt` is told of each pipe that may have a tick."""

    def __init__(
        self,
        pipes: Collection[str],
        thread: BrokerThread,
        now: Callable[[], float],
        prompt: Callable[[str], None],
        *,
        is_drain: bool,
    ) -> None:
        self._thread = thread
        self._now = now
        self._prompt = prompt
        self._up_since = now()
        self._cutoff = self._up_since if is_drain else math.inf
        """A drain runs only what was due when it began."""
        self._look_at = dict.fromkeys(pipes, 0.0)
        self._soonest = 0.0 if pipes else math.inf
        self._rest = max(LEAST_REST_SECONDS, REST_PER_SOURCE * len(pipes))
        self._paused: set[str] = set()
        self._overdue = set(pipes)
        self._calls = 0

    @property
    def is_settled(self) -> bool:
        """No tick is due that has yet to end."""
        return not self._calls and self._overdue <= self._paused

    @property
    def seconds_to_wake(self) -> float:
        return math.inf if self._calls else self._soonest - self._now()

    def set_paused(self, paused: set[str]) -> None:
        """A pause is downtime, for the source's `missed`."""
        before, self._paused = self._paused, paused
        for pipe in (before - paused) & self._look_at.keys():
            self.look_again(pipe)

    def look_again(self, pipe: str) -> None:
        self._look_at[pipe] = self._soonest = 0.0

    def request_scan(self, pipe: str) -> None:
        """For a watched folder, unless a scan is seen to be waiting."""

        def send(broker: Queue) -> None:
            if all(TickBody.of(tick).file for tick in islice(broker.peek(pipe), AT_ONCE)):
                broker.send([TickBody(None, "request").addressed_to(pipe)])

        def sent(_: None) -> None:
            self._calls -= 1
            self._prompt(pipe)

        if pipe not in self._paused:
            self._calls += 1
            self._thread.call(send, sent)

    def advance(self) -> None:
        if self._calls or (now := self._now()) < self._soonest:
            return
        due = list(islice((pipe for pipe, at in self._look_at.items() if at <= now), AT_ONCE))
        self._look_at |= dict.fromkeys(due, math.inf)
        self._soonest = min(self._look_at.values())
        if pipes := [pipe for pipe in due if pipe not in self._paused]:
            self._calls += 1
            until = min(now, self._cutoff)
            send = partial(sources.send_due_ticks, pipes=pipes, now=until, up_since=self._up_since)
            self._thread.call(send, partial(self._plan, until))

    def _plan(self, until: float, next_ticks: dict[str, float]) -> None:
        self._calls -= 1
        for pipe, at in next_ticks.items():
            if at <= until:
                self._overdue.add(pipe)
                self._prompt(pipe)
                at = self._now() + self._rest
            else:
                self._overdue.discard(pipe)
                at = at if at <= self._cutoff else math.inf
            self._look_at[pipe] = min(self._look_at[pipe], at)
            self._soonest = min(self._soonest, at)
