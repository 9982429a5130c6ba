"""The runner's event loop, which other threads and signal handlers can post to."""

import selectors
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from duto.system.channel import socket_pair


class EventLoop:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self._posted: deque[Callable[[], None]] = deque()
        self._bell, self._ringer = socket_pair()
        self._ringer.setblocking(False)
        self.selector.register(self._bell, selectors.EVENT_READ, self._open)

    def post(self, action: Callable[[], None]) -> None:
        """Have the loop's thread call this."""
        self._posted.append(action)
        self.wake()

    def wake(self) -> None:
        with suppress(OSError):  # Already ringing, or closed.
            self._ringer.send(b"!")

    def wait(self, seconds: float) -> list[Callable[[], None]]:
        """The handlers of the sockets that are ready."""
        return [key.data for key, _ in self.selector.select(seconds)]

    def close(self) -> None:
        self.selector.close()
        self._bell.close()
        self._ringer.close()

    def _open(self) -> None:
        self._bell.recv(4096)
        while self._posted:
            self._posted.popleft()()
