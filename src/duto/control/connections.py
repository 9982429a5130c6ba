"""Lending broker connections to the threads of one process."""

import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from duto.brokers import open_broker
from duto.brokers.interface import Queue
from duto.errors import BrokerUnavailable, explaining_shortage
from duto.system import clock

T = TypeVar("T")

PATIENCE_SECONDS = 30.0
"""How long a call waits for a broker that has answered before. A wrong URL fails at once."""


class Connections:
    def __init__(self, *, create: bool) -> None:
        self._create = create
        # By process too: after a fork, to use or close the parent's would corrupt its stream.
        self._idle: dict[tuple[int, str], deque[Queue]] = defaultdict(deque)
        self._answered: set[str] = set()
        weakref.finalize(self, _close, self._idle)

    def __reduce__(self) -> tuple[Callable[[], "Connections"], tuple[()]]:
        return partial(Connections, create=self._create), ()

    @contextmanager
    def borrow(self, url: str) -> Iterator[Queue]:
        idle = self._idle[os.getpid(), url]
        try:
            broker = idle.pop()
        except IndexError:
            with explaining_shortage():
                broker = open_broker(url, create=self._create)
        try:
            yield broker
        except BaseException:
            broker.close()  # It may have been interrupted in the middle of a reply.
            raise
        idle.append(broker)

    def close(self) -> None:
        _close(self._idle)

    def call(self, url: str, job: Callable[[Queue], T]) -> T:
        with self.borrow(url) as broker:
            return self.persist(url, lambda: job(broker))

    def persist(self, url: str, job: Callable[[], T]) -> T:
        """Repeat a job through a short outage."""
        deadline, pause = clock.now() + PATIENCE_SECONDS, 0.02
        while True:
            try:
                result = job()
            except BrokerUnavailable:
                if url not in self._answered or clock.now() > deadline:
                    raise
                clock.sleep(pause)
                pause = min(2 * pause, 1.0)
            else:
                self._answered.add(url)
                return result


def _close(idle: dict[tuple[int, str], deque[Queue]]) -> None:
    for (pid, _), brokers in list(idle.items()):
        while pid == os.getpid() and brokers:
            brokers.pop().close()
