"""What the machine has, and what processes use of it."""

import math
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from duto.system import containers

MEMORY_RESERVE = 0.1


class Usage(NamedTuple):
    cpu: float = 0.0
    cpu_wait: float = 0.0
    memory: int = 0


def _cpus() -> Collection[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def cores() -> float:
    return min(len(_cpus()), containers.cpu_limit())


def worker_budget() -> int:
    """Room for filters that wait. Those that compute never grow past what the cores can use."""
    budget = min(max(16, 4 * math.ceil(cores())), max(4, 8 * containers.cpu_limit()))
    # A worker imports what this process has, and so is about as large.
    each = psutil.Process().memory_info().rss
    fitting = [limit * (1 - MEMORY_RESERVE) / each - 1 for limit, _ in containers.memory()]
    return max(1, int(min([budget, *fitting])))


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
    for limit, used in containers.memory():
        spare = min(spare, limit * (1 - MEMORY_RESERVE) - used)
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
