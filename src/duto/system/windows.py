"""Starting and ending process trees on Windows."""

import ctypes
import mmap
import os
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from ctypes import wintypes
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from duto.system.signals import leave_stops_to_parent

assert sys.platform == "win32"

MAX_CHILDREN = 500
"""Python's select() takes 512 sockets here, and a runner watches one for each worker."""

_SET_ATTRIBUTES = 0x2
_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE = 0x2000


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are used."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


def _kernel(name: str, result: Any, *parameters: Any) -> Any:
    def check(value: Any, *_: object) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = ctypes.WinDLL("kernel32", use_last_error=True)[name]
    function.restype, function.argtypes, function.errcheck = result, parameters, check
    return function


_BOOL, _DWORD, _HANDLE = wintypes.BOOL, wintypes.DWORD, wintypes.HANDLE
_create_job = _kernel("CreateJobObjectW", _HANDLE, wintypes.LPVOID, wintypes.LPCWSTR)
_open_job = _kernel("OpenJobObjectW", _HANDLE, _DWORD, _BOOL, wintypes.LPCWSTR)
_assign_to_job = _kernel("AssignProcessToJobObject", _BOOL, _HANDLE, _HANDLE)
_limit_job = _kernel("SetInformationJobObject", _BOOL, _HANDLE, _DWORD, wintypes.LPVOID, _DWORD)
_terminate_job = _kernel("TerminateJobObject", _BOOL, _HANDLE, wintypes.UINT)

_Handle = subprocess.Handle  # type: ignore[attr-defined]

_jobs: WeakKeyDictionary[subprocess.Popen[bytes], int] = WeakKeyDictionary()
"""Each child's job object, which holds all its descendants. A handle closes when it is dropped."""
_own_job = ""


def launch(
    command: list[str], connection: socket.socket, shared_bytes: int, env: Mapping[str, str]
) -> tuple[subprocess.Popen[bytes], mmap.mmap]:
    """Start a child that shares a socket and some memory, out of Ctrl-C's reach."""
    if len(_jobs) >= MAX_CHILDREN:
        raise OSError(f"a runner on Windows can have at most {MAX_CHILDREN} workers")
    tag = f"duto-{uuid.uuid4().hex}"
    memory = mmap.mmap(-1, shared_bytes, tagname=tag)
    job = _Handle(_create_job(None, f"{tag}-job"))
    # A virtual environment's python.exe is a launcher, and the socket must go to the real process.
    process = subprocess.Popen(
        [getattr(sys, "_base_executable", command[0]), *command[1:], tag, str(shared_bytes)],
        stdin=subprocess.PIPE,
        env={**os.environ, **env, "__PYVENV_LAUNCHER__": command[0]},
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
    )
    assert process.stdin is not None
    try:
        # The child waits for its socket, so it starts nothing before it is in the job.
        _assign_to_job(job, process._handle)  # type: ignore[attr-defined]
        process.stdin.write(connection.share(process.pid).hex().encode() + b"\n")
        process.stdin.flush()
    except OSError:
        process.kill()
        raise
    _jobs[process] = job
    threading.Thread(target=_hang_up_after, args=(process, connection.dup()), daemon=True).start()
    return process, memory


def _hang_up_after(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    """Windows resets a socket that only a dead process held, which discards its last messages."""
    with connection, suppress(OSError):
        process.wait()
        connection.shutdown(socket.SHUT_WR)
        connection.setblocking(True)
        while connection.recv(65536):
            pass


def inherit() -> tuple[socket.socket, mmap.mmap]:
    """In the child: what `launch` shared."""
    global _own_job
    tag, size = sys.argv[-2:]
    del sys.argv[1:]
    _own_job = f"{tag}-job"
    if not (shared := sys.stdin.readline()):
        sys.exit(1)  # The parent has died.
    connection = socket.fromshare(bytes.fromhex(shared))
    connection.set_inheritable(False)
    return connection, mmap.mmap(-1, int(size), tagname=tag)


def end_with_parent() -> None:
    """In the child: die with all descendants when the parent does, and leave signals to it."""
    # The parent's handle is then the job's last. The kernel kills, even while a call holds the GIL.
    try:
        job = _Handle(_open_job(_SET_ATTRIBUTES, False, _own_job))
    except FileNotFoundError:
        sys.exit(1)  # The parent has died.
    limits = _Limits(flags=_KILL_ON_CLOSE)
    _limit_job(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
    job.Close()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    leave_stops_to_parent()


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    if (job := _jobs.pop(process, None)) is not None:
        _terminate_job(job, 1)


def sync_folder(folder: Path) -> None:
    """Windows has no such call, as NTFS journals names itself."""
