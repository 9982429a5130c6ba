"""The bytes of a stream, or of a path through rotations and truncations, as they arrive."""

import enum
import errno
import io
import os
import queue
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path

from duto.codecs.files.following.opening import open_shared
from duto.codecs.files.record import Notify
from duto.system import clock

POLL_SECONDS = 0.1
LINGER_SECONDS = 0.5
"""How long a replaced file must be quiet, since its writers may not all have moved yet."""

_CHUNK = 64 * 1024
_REMEMBERED = 1024


class Gap(enum.Enum):
    QUIET = enum.auto()
    """All that has arrived is read."""
    END = enum.auto()
    """What follows, if anything, is the start of another file."""
    STOP = enum.auto()
    """Nothing follows, though the writer may be in the middle of a record."""


Arrivals = Generator[bytes | Gap, None, None]


def arrivals(path: str, notify: Notify, is_stopped: Callable[[], bool]) -> Arrivals:
    if path == "-":
        if sys.stdin is None:
            raise OSError(errno.EBADF, "it is closed")
        return _of_stream(lambda: io.FileIO(sys.stdin.fileno(), closefd=False), False, is_stopped)
    if _is_stream(path):
        # A shell's <(command) has one writer, whereas a named pipe has one after another.
        is_lasting = Path(path).is_fifo() and not path.startswith(("/dev/std", "/dev/fd", "/proc/"))
        return _of_stream(lambda: io.FileIO(path), is_lasting, is_stopped)
    return _of_file(Path(path), notify, is_stopped)


def _is_stream(path: str) -> bool:
    with suppress(FileNotFoundError):
        return path.startswith("\\\\.\\") or not stat.S_ISREG(Path(path).stat().st_mode)
    return False


def _of_stream(
    open_stream: Callable[[], io.FileIO], is_lasting: bool, is_stopped: Callable[[], bool]
) -> Arrivals:
    """A thread reads, since Windows cannot wait on a pipe for a limited time."""
    chunks: queue.Queue[bytes | Gap | Exception] = queue.Queue(1)

    def read() -> None:
        try:
            with open_stream() as stream:
                while not is_stopped():
                    if chunk := stream.read(_CHUNK):
                        chunks.put(chunk)
                    elif chunk is None or is_lasting:
                        time.sleep(POLL_SECONDS)
                    else:
                        # Ctrl-C ends the writer too, perhaps in the middle of a line.
                        time.sleep(POLL_SECONDS)
                        chunks.put(Gap.STOP if is_stopped() else Gap.END)
                        return
        except Exception as error:
            chunks.put(error)

    threading.Thread(target=read, name="duto-follow", daemon=True).start()
    # By the clock, so that a steady trickle is called quiet too.
    quiet_at = clock.now() + POLL_SECONDS
    while True:
        was_stopped = is_stopped()
        try:
            chunk = chunks.get(
                timeout=POLL_SECONDS if was_stopped else max(0.005, quiet_at - clock.now())
            )
        except queue.Empty:
            chunk = Gap.STOP if was_stopped else Gap.QUIET
            quiet_at = clock.now() + POLL_SECONDS
        if isinstance(chunk, Exception):
            raise chunk
        yield chunk
        if chunk in (Gap.END, Gap.STOP):
            return


class _Growing:
    """An open file, and enough of what it held to notice that it was rewritten."""

    def __init__(self, path: Path) -> None:
        self.file = open_shared(path)
        self.identity = os.fstat(self.file.fileno())
        self.rewind()

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def rewind(self) -> None:
        self._position = 0
        self._head = self._tail = b""
        self._is_in_hole = True

    def read(self) -> bytes | None:
        """The next bytes, or `None` if those before them have changed."""
        while True:
            both = self._read_at(self._position - len(self._tail), len(self._tail) + _CHUNK)
            if not both.startswith(self._tail) or self._read_at(0, len(self._head)) != self._head:
                return None
            chunk = both[len(self._tail) :]
            self._position += len(chunk)
            self._head += chunk[: _REMEMBERED - len(self._head)]
            self._tail = both[-_REMEMBERED:]
            # A writer that does not append keeps its place through a truncation, and leaves zeros.
            is_hole = self._is_in_hole and self._head.startswith(bytes(4)) and chunk
            if is_hole and not (chunk := chunk.lstrip(b"\0")):
                continue
            self._is_in_hole = self._is_in_hole and not chunk
            return chunk

    def _read_at(self, position: int, size: int) -> bytes:
        self.file.seek(position)
        return self.file.read(size)


def _of_file(path: Path, notify: Notify, is_stopped: Callable[[], bool]) -> Arrivals:
    files: deque[_Growing] = deque()
    read_at = clock.now()
    try:
        with suppress(FileNotFoundError):
            files.append(_Growing(path))
        if not files:
            path.absolute().parent.stat()  # A missing folder is most likely a mistake.
            notify("it does not exist yet. Waiting for it.")
        refusal = None
        while True:
            was_stopped = is_stopped()
            try:
                _open_successor(path, files)
                refusal = None
            except FileNotFoundError:
                pass
            except OSError as error:  # A rotation may set the new file's owner a moment later.
                if refusal != (refusal := error.strerror):
                    notify(f"it cannot be read for now ({refusal}). Trying again.")
            chunk = files[0].read() if files else b""
            if chunk is None:
                yield Gap.END
                notify("it was truncated. Reading it from its start.")
                files[0].rewind()
                continue
            if chunk:
                yield chunk
                read_at = clock.now()
            elif any(later.size for later in list(files)[1:]) and (
                was_stopped or clock.now() - read_at > LINGER_SECONDS
            ):
                yield Gap.END
                notify("it was replaced. Reading the new file.")
                files.popleft().file.close()
                continue
            if was_stopped:
                yield Gap.STOP
                return
            if not chunk:
                yield Gap.QUIET
                time.sleep(POLL_SECONDS)
    finally:
        for each in files:
            each.file.close()


def _open_successor(path: Path, files: deque[_Growing]) -> None:
    """At once, so that it can be read even if it is itself replaced before its turn."""
    now = path.stat()
    if not any(os.path.samestat(now, each.identity) for each in files):
        files.append(_Growing(path))
