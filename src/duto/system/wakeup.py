"""Waking a thread that waits on sockets."""

from contextlib import suppress

from duto.system.channel import socket_pair


class Wakeup:
    """A flag that a selector can wait for, and that any thread or signal handler may set."""

    def __init__(self) -> None:
        self.reader, self._writer = socket_pair()
        self.reader.setblocking(False)
        self._writer.setblocking(False)

    def set(self) -> None:
        with suppress(OSError):  # Already set, or closed.
            self._writer.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self.reader.recv(4096)

    def close(self) -> None:
        self._writer.close()
        self.reader.close()
