"""What the machine has, and what processes use of it."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMORY_RESERVE = 0.1
_CGROUP = Path("/sys/fs/cgroup")


class Usage(NamedTuple):
    cpu: float = 0.0
    cpu_wait: float = 0.0
    memory: int = 0


def _cpus() -> Collection[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def _cgroup_numbers(name: str) -> list[int]:
    """A container's limit or level. Empty where there is none."""
    with suppress(OSError, ValueError):
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    return []


def cores() -> float:
    quota = _cgroup_numbers("cpu.max")
    return min(len(_cpus()), quota[0] / quota[1]) if quota else len(_cpus())


def idle_cpu_seconds() -> float:
    """A running total, over the cores that this process may use."""
    usable = _cpus()
    return sum(
        times.idle + getattr(times, "iowait", 0.0)
        for index, times in enumerate(psutil.cpu_times(percpu=True))
        if index in usable
    )


def spare_memory() -> int:
    memory = psutil.virtual_memory()
    spare = memory.available - MEMORY_RESERVE * memory.total
    if limit := _cgroup_numbers("memory.max"):
        # Page cache counts as used in a container, but gives way.
        lines = (_CGROUP / "memory.stat").read_text().splitlines()
        used = sum(int(line.split()[1]) for line in lines if line.startswith(("anon ", "shmem ")))
        spare = min(spare, limit[0] * (1 - MEMORY_RESERVE) - used)
    return max(0, int(spare))


def tree_usage(pid: int) -> Usage:
    """Running totals for a process and its descendants, ended ones included."""
    try:
        process = psutil.Process(pid)
        cpu, memory = sum(process.cpu_times()[:4]), process.memory_info().rss
        below = [tree_usage(child) for child in _children(process)]
    except (psutil.Error, OSError):
        return Usage()
    return Usage(
        cpu + sum(usage.cpu for usage in below),
        _cpu_wait(pid) + sum(usage.cpu_wait for usage in below),
        memory + sum(usage.memory for usage in below),
    )


def _children(process: psutil.Process) -> list[int]:
    # psutil reads every process of the machine to answer this; Linux can say directly.
    if lists := list(Path(f"/proc/{process.pid}/task").glob("*/children")):
        return [int(pid) for path in lists for pid in path.read_text().split()]
    return [child.pid for child in process.children()]


def _cpu_wait(pid: int) -> float:
    """Seconds spent waiting for a core. Only Linux says."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return 0.0
