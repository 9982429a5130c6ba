"""The CPU and memory limits of the Linux control group that this process is in."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
_NO_LIMIT = 2**60
"""Version 1 writes a number above this."""


def _folders(controller: str) -> Iterator[Path]:
    """Its group's, and those above it. A container may see only the top one."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = ROOT / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
                yield from (top / each for each in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """None where a file is missing, or says "max"."""
    with suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def cpu_limit() -> float:
    """In cores."""
    quotas = [
        _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for folder in _folders("cpu")
    ]
    return min((q[0] / q[1] for q in quotas if q and q[0] > 0), default=math.inf)


def memory() -> Iterator[tuple[int, int]]:
    """Each limit, with what counts against it. Page cache does not, as it gives way."""
    for folder in _folders("memory"):
        limit = _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
        if limit and limit[0] < _NO_LIMIT:
            with suppress(OSError):
                levels = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                kinds = ("anon", "shmem") if "anon" in levels else ("total_rss", "total_shmem")
                yield limit[0], sum(int(levels.get(kind, 0)) for kind in kinds)
