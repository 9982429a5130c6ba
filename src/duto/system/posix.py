"""Starting and ending process trees on Linux and macOS."""

import fcntl
import mmap
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from duto.system.signals import leave_stops_to_parent


def launch(
    command: list[str], connection: socket.socket, shared_bytes: int, env: Mapping[str, str]
) -> tuple[subprocess.Popen[bytes], mmap.mmap]:
    """Start a child that shares a socket and some memory, out of the terminal's reach."""
    with _nameless_file() as backing:
        backing.truncate(shared_bytes)
        memory = mmap.mmap(backing.fileno(), shared_bytes)
        descriptors = (connection.fileno(), backing.fileno())
        process = subprocess.Popen(
            [*command, *map(str, descriptors)],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
            env={**os.environ, **env} if env else None,
        )
        return process, memory


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("duto"), "rb+")  # noqa: PTH123 - a descriptor, not a path.
    import tempfile  # Slow to import.

    return tempfile.TemporaryFile()


def inherit() -> tuple[socket.socket, mmap.mmap]:
    """In the child: what `launch` shared."""
    socket_descriptor, memory_descriptor = map(int, sys.argv[-2:])
    del sys.argv[1:]
    memory = mmap.mmap(memory_descriptor, 0)
    os.close(memory_descriptor)
    os.set_inheritable(socket_descriptor, False)
    return socket.socket(fileno=socket_descriptor), memory


def end_with_parent() -> None:
    """In the child: die with all descendants when the parent does, and leave signals to it."""
    # The parent never writes to standard input, so anything that happens there is its end.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        # The kernel does the killing, so it works even while a call holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    else:
        threading.Thread(target=_die_at_end_of, args=(lifeline,), daemon=True).start()
    leave_stops_to_parent()


def _die_at_end_of(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    import psutil  # Slow to import, and a worker never needs it.

    strays = []
    if process.returncode is None:
        with suppress(psutil.Error, OSError):
            strays = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for stray in strays:  # Those that left the group.
        with suppress(psutil.Error, OSError):
            stray.kill()


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
