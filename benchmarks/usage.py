"""The CPU time and memory that processes use. Memory is read as Linux reports it."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil


def children():
    """This process's. Right after a server has started, they are the server."""
    return [child.pid for child in psutil.Process().children()]


def family(pids):
    """Those processes and their descendants."""
    parents = [psutil.Process(pid) for pid in pids]
    return [member for parent in parents for member in (parent, *parent.children(recursive=True))]


def cpu_seconds(runners, servers):
    """Used so far by each role, given the ids of its topmost processes."""
    own = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in runners)
    return {"runner": own, "workers": _family_cpu(runners) - own, "server": _family_cpu(servers)}


def share_of_a_core(pid, seconds):
    """What a process and its descendants use over the coming seconds."""
    before = _family_cpu([pid])
    time.sleep(seconds)
    return (_family_cpu([pid]) - before) / seconds


def _family_cpu(pids):
    total = 0.0
    for process in family(pids):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # With that of children that have ended.
    return total


def peak_mib(processes):
    """The largest resident size that any one of them has had. The kernel keeps it."""
    peaks = [0]
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks += map(int, re.findall(r"VmHWM:\s*(\d+) kB", status))
    return max(peaks) / 1024
