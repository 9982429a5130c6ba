"""The Lua files, joined into the one script that does all of the store's work."""

from enum import Enum
from functools import cache
from hashlib import sha1
from importlib.resources import files

from duto.brokers import interface
from duto.model import jobs
from duto.model.bundle import SMALL_CLAIM_RATIO
from duto.model.envelope import DEFAULT_PRIORITY
from duto.model.records import CLAIM_BYTES, SUSPECT_LIMITS

_CONSTANTS = {
    "FORMAT": interface.FORMAT,
    "OLDEST_WRITER": interface.OLDEST_WRITER,
    "DEDUPE_SECONDS": interface.DEDUPE_SECONDS,
    "RECEIPT_SECONDS": interface.RECEIPT_SECONDS,
    "RESEND_SECONDS": interface.RESEND_SECONDS,
    "RATE_BURST_SECONDS": interface.RATE_BURST_SECONDS,
    "LONGEST_DEBOUNCE": interface.LONGEST_DEBOUNCE,
    "LANES_A_CLAIM": interface.LANES_A_CLAIM,
    "RENUMBERED_BYTES": interface.RENUMBERED_BYTES,
    "EXPIRED_JOBS": interface.EXPIRED_JOBS_A_CALL,
    "JOB_SUFFIX": repr(jobs.GROUP_SUFFIX),
    "JOB_NEWS": repr(jobs.NEWS),
    "DEFAULT_PRIORITY": DEFAULT_PRIORITY,
    "SMALL_CLAIM_RATIO": SMALL_CLAIM_RATIO,
    "CLAIM_BYTES": CLAIM_BYTES,
    "SUSPECT_LIMITS": "{" + ", ".join(map(str, SUSPECT_LIMITS)) + "}",
}
# Each may use those before it.
_FILES = (
    *("base", "pipes", "bundles", "order", "lanes", "queue", "debounce", "jobs", "groups"),
    *("intake", "claims", "leases", "journals", "values", "exchange", "admin", "upgrade", "main"),
)


class Access(Enum):
    """A script's flags, by which the server refuses it at its start and never half way."""

    READ = "no-cluster,no-writes"
    GROW = "no-cluster"
    DRAIN = "no-cluster,allow-oom"
    """Runs even at `maxmemory`: otherwise a full server could never be emptied."""


@cache
def script(access: Access) -> tuple[bytes, str]:
    """Its source, and the digest that names it, so that versions stand side by side."""
    folder = files("duto.brokers.stores.redis") / "lua"
    lines = [f"#!lua flags={access.value}"]
    lines += [f"local {name} = {value}" for name, value in _CONSTANTS.items()]
    lines += [(folder / f"{name}.lua").read_text("utf-8") for name in _FILES]
    source = "\n".join(lines).encode()
    return source, sha1(source, usedforsecurity=False).hexdigest()
