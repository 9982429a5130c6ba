"""Starting and ending process trees on Windows."""

import mmap
import os
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

assert sys.platform == "win32"


def launch(
    command: list[str], connection: socket.socket, shared_bytes: int
) -> tuple[subprocess.Popen[bytes], mmap.mmap]:
    """Start a child that shares a socket and some memory, out of Ctrl-C's reach."""
    tag = f"duto-{uuid.uuid4().hex}"
    memory = mmap.mmap(-1, shared_bytes, tagname=tag)
    # A virtual environment's python.exe is a launcher, and the socket must go to the real process.
    process = subprocess.Popen(
        [getattr(sys, "_base_executable", command[0]), *command[1:], tag, str(shared_bytes)],
        stdin=subprocess.PIPE,
        env={**os.environ, "__PYVENV_LAUNCHER__": command[0]},
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
    )
    assert process.stdin is not None
    process.stdin.write(connection.share(process.pid).hex().encode() + b"\n")
    process.stdin.flush()
    return process, memory


def inherit() -> tuple[socket.socket, mmap.mmap]:
    """In the child: what `launch` shared."""
    tag, size = sys.argv[-2:]
    del sys.argv[1:]
    connection = socket.fromshare(bytes.fromhex(sys.stdin.readline()))
    return connection, mmap.mmap(-1, int(size), tagname=tag)


def end_with_parent() -> None:
    """In the child: die with all descendants when the parent does."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    parent = psutil.Process(os.getppid())

    def watch() -> None:
        parent.wait()
        _kill(os.getpid())

    threading.Thread(target=watch, daemon=True).start()


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    _kill(process.pid)


def _kill(pid: int) -> None:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for member in [*root.children(recursive=True), root]:
            with suppress(psutil.Error):
                member.kill()


def sync_folder(folder: Path) -> None:
    """Windows has no such call, as NTFS journals names itself."""
