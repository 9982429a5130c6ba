"""The thread that talks to one broker, so that no outage stalls workers or signals."""

import logging
import math
import random
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from duto.brokers import open_broker, redact
from duto.brokers.interface import Queue
from duto.brokers.waiting import wait_for_change
from duto.errors import BrokerUnavailable
from duto.model.text import duration
from duto.runner.event_loop import EventLoop
from duto.system import clock
from duto.system.wakeup import Wakeup

log = logging.getLogger("duto")
T = TypeVar("T")

MAX_RETRY_SECONDS = 2.0
REMINDER_SECONDS = 60.0


class BrokerThread:
    def __init__(self, url: str, loop: EventLoop) -> None:
        self._broker = open_broker(url)
        self.name = redact(url)
        self.poll_seconds = self._broker.poll_seconds
        self.is_down = False
        self.outages = 0
        """How many have ended."""
        self.has_news = False
        """Another client may have added work since `clear_news`."""
        self._loop = loop
        self._jobs: deque[Any] = deque()
        self._wakeup = Wakeup()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="duto-broker", daemon=True)
        self._thread.start()

    def call(self, job: Callable[[Queue], T], then: Callable[[T], None]) -> None:
        """Run a job, again and again through any outage, and hand its result to the loop."""
        self._jobs.append((job, then))
        self._wakeup.set()

    def close(self) -> None:
        self._closing.set()
        self._wakeup.set()
        self._thread.join(0.5)

    def clear_news(self) -> None:
        self.has_news = False

    def _note_news(self) -> None:
        self.has_news = True

    def _serve(self) -> None:
        changed_at = -math.inf
        try:
            while not self._closing.is_set():
                if self._jobs:
                    self._persist(*self._jobs.popleft())
                    continue
                if self._broker.changed():
                    changed_at = clock.now()
                    self._loop.post(self._note_news)
                wait_for_change(self._broker, changed_at, math.inf, self._wakeup.reader)
                self._wakeup.clear()
        except BaseException as error:
            self._loop.post(partial(_raise, error))
        finally:
            self._broker.close()
            self._wakeup.close()

    def _persist(self, job: Callable[[Queue], T], then: Callable[[T], None]) -> None:
        began, said_at, pause = clock.now(), 0.0, 0.05
        while True:
            try:
                result = job(self._broker)
                break
            except BrokerUnavailable as error:
                if not self.is_down or clock.now() - said_at > REMINDER_SECONDS:
                    log.warning("%s Waiting for it, at no cost in attempts.", error)
                    self.is_down, said_at = True, clock.now()
                if self._closing.wait(pause * random.uniform(0.5, 1)):
                    return
                pause = min(2 * pause, MAX_RETRY_SECONDS)
        if self.is_down:
            self.is_down, self.outages = False, self.outages + 1
            log.info("%s answers again, after %s.", self.name, duration(clock.now() - began))
        self._loop.post(partial(then, result))


def _raise(error: BaseException) -> None:
    raise error
