"""The runner's event loop, which other threads and signal handlers can post to."""

import selectors
import socket
from collections import deque
from collections.abc import Callable

from duto.system.wakeup import Wakeup


class EventLoop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._posted: deque[Callable[[], None]] = deque()
        self._wakeup = Wakeup()
        self.watch(self._wakeup.reader, self._run_posted)

    def watch(self, source: socket.socket, handler: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def watch_writes(self, source: socket.socket, is_wanted: bool) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if is_wanted else 0)
        self._selector.modify(source, events, self._selector.get_key(source).data)

    def unwatch(self, source: socket.socket) -> None:
        self._selector.unregister(source)

    def post(self, action: Callable[[], None]) -> None:
        """Have the loop's thread call this."""
        self._posted.append(action)
        self.wake()

    def wake(self) -> None:
        self._wakeup.set()

    def wait(self, seconds: float) -> list[Callable[[], None]]:
        """The handlers of the sockets that are ready."""
        return [key.data for key, _ in self._selector.select(seconds)]

    def close(self) -> None:
        self._selector.close()
        self._wakeup.close()

    def _run_posted(self) -> None:
        self._wakeup.clear()
        while self._posted:
            self._posted.popleft()()
