"""Whole messages between a process and the child it started."""

import mmap
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec

from duto.system import launch
from duto.system.descriptors import fill_standard_descriptors

_HEADER_BYTES = 8
_READ_BYTES = 256 * 1024
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Windows makes a pair of TCP sockets, which by default hold small messages back."""
    pair = socket.socketpair()
    for end in pair:
        if end.family in (socket.AF_INET, socket.AF_INET6):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return pair


class Channel:
    """Raises `EOFError` once the other end has gone. On a non-blocking socket, never waits."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.socket = connection
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._unread: deque[Any] = deque()
        self._sending = threading.Lock()

    def send(self, *messages: object) -> bool:
        """From any thread, send what the socket will take now. False if `flush` has more to do."""
        packed = list(map(msgspec.msgpack.encode, messages))
        pieces = [piece for data in packed for piece in (len(data).to_bytes(_HEADER_BYTES), data)]
        # Small ones go in one write, and large ones are not copied.
        is_small = sum(map(len, packed)) < _READ_BYTES
        with self._sending:
            self._unsent += map(memoryview, [b"".join(pieces)] if is_small else pieces)
            return self.flush()

    def flush(self) -> bool:
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent[0], _NO_SIGPIPE)
                self._unsent[0] = self._unsent[0][sent:]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno is None:  # From a signal handler of the user's.
                raise
            self._unsent.clear()  # The next read reports the end.
        return True

    def read(self) -> list[Any] | None:
        """The messages that one read completes, or `None` if there was nothing to read."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno is None:
                raise
            raise EOFError from error
        if not data:
            raise EOFError
        self._received += data
        messages, start = [], 0
        with memoryview(self._received) as view:
            while (body := start + _HEADER_BYTES) <= len(view):
                end = body + int.from_bytes(view[start:body])
                if end > len(view):
                    break
                messages.append(self._decode(view[body:end]))
                start = end
        del self._received[:start]
        return messages

    def next(self) -> Any:
        """Wait for one message, on a blocking socket."""
        while not self._unread:
            self._unread.extend(self.read() or ())
        return self._unread.popleft()


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Channel
    memory: mmap.mmap

    def release(self) -> None:
        """After the process has ended."""
        self.channel.socket.close()
        self.memory.close()
        if self.process.stdin is not None:
            self.process.stdin.close()


def start_child(
    module: str,
    label: str,
    incoming: Any,
    shared_bytes: int = 1,
    env: Mapping[str, str] | None = None,
) -> Child:
    """Run a module of Duto's in a new interpreter. The label is for `ps`."""
    fill_standard_descriptors()
    ours, theirs = socket_pair()
    with theirs, ExitStack() as undo:
        undo.enter_context(ours)
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever `socket.setdefaulttimeout` was given.
        # -P, so that a user's file named like a standard module cannot break the start.
        command = [sys.executable, "-P", "-m", module, label]
        process, memory = launch(command, theirs, shared_bytes, env or {})
        undo.pop_all()
    return Child(process, Channel(ours, incoming), memory)
