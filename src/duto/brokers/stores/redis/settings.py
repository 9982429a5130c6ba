"""Server settings that put messages at risk, or limit how many fit."""

import math
import re

from duto.brokers.stores.redis.client import Client
from duto.model.envelope import MIB
from duto.model.records import Space

NEARLY_FULL = 0.95


def space(client: Client) -> tuple[Space, float]:
    """The room left, and the limit past which the server refuses writes."""
    info = _info(client, "memory")
    limit = int(info.get("maxmemory", 0))
    if not limit or info.get("maxmemory_policy", "").startswith("allkeys"):
        return Space(), math.inf
    used = int(info["used_memory"]) - int(info.get("mem_not_counted_for_evict", 0))
    shortage = (
        f"Redis at {client.address.shown} is short of memory: it uses {used / MIB:,.1f} MiB, and "
        f"its maxmemory is {limit / MIB:,.1f} MiB. At that limit sends are refused, and a filter "
        "that adds data waits until its outputs are taken. "
        "Raise maxmemory, or take messages out of the pipes."
    )
    return Space(limit - used, shortage if used >= NEARLY_FULL * limit else None), limit


def warnings(client: Client) -> list[str]:
    # Managed servers often refuse CONFIG, so it is asked only for what INFO does not say.
    info = _info(client, "memory", "persistence")
    found = [_eviction(info.get("maxmemory_policy")), _persistence(client, info.get("aof_enabled"))]
    return [warning for warning in found if warning is not None]


def _info(client: Client, *sections: str) -> dict[str, str]:
    report = (client.ask("INFO", *sections) or b"").decode(errors="replace")
    return dict(re.findall(r"(?m)^(\w+):(\S*)", report))


def _eviction(policy: str | None) -> str | None:
    if policy == "noeviction":
        return None
    if policy is None:
        return "Redis does not show its maxmemory-policy. Check that it is noeviction."
    lost = "dedupe keys and receipts" if policy.startswith("volatile") else "whole pipes"
    return (
        f"Redis has maxmemory-policy {policy}, so it deletes {lost} when its memory is full. "
        "Set maxmemory-policy noeviction."
    )


def _persistence(client: Client, aof_enabled: str | None) -> str | None:
    if aof_enabled == "0":
        return (
            "Redis has appendonly off, so a crash loses every message since its last snapshot, "
            "if it takes any. Set appendonly yes and appendfsync always."
        )
    answer = client.ask("CONFIG", "GET", "appendfsync")
    if not answer:
        return (
            "Redis does not show its appendfsync. Unless that is always, with appendonly yes, "
            "a crash can lose the latest messages."
        )
    if (appendfsync := answer[1].decode()) != "always":
        return (
            f"Redis has appendfsync {appendfsync}, so a crash can lose the latest messages. "
            "Set appendfsync always."
        )
    return None
