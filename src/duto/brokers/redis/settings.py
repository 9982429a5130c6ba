"""Server settings that put messages at risk."""

import re

from duto.brokers.redis.client import Client


def warnings(client: Client) -> list[str]:
    # Managed servers often refuse CONFIG, so it is asked only for what INFO does not say.
    report = (client.ask("INFO", "memory", "persistence") or b"").decode(errors="replace")
    info = dict(re.findall(r"(?m)^(\w+):(\S*)", report))
    found = [_eviction(info.get("maxmemory_policy")), _persistence(client, info.get("aof_enabled"))]
    return [warning for warning in found if warning is not None]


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
