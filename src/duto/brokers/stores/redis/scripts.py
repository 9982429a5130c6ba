"""The Lua files, joined into the one script that does all of the store's work."""

from enum import Enum
from functools import cache
from hashlib import sha1
from importlib.resources import files
from typing import NamedTuple

from duto.brokers.interface import DEDUPE_SECONDS, RATE_BURST_SECONDS, RECEIPT_SECONDS
from duto.model.envelope import DEFAULT_PRIORITY
from duto.model.records import CLAIM_BYTES

FORMAT = 1
"""The version of the stored layout. A change to the layout raises it and brings a migration."""

RESEND_SECONDS = 120
"""How long a send is remembered, in case its answer was lost and it is repeated."""

_CONSTANTS = {
    "FORMAT": FORMAT,
    "CLAIM_BYTES": CLAIM_BYTES,
    "DEFAULT_PRIORITY": DEFAULT_PRIORITY,
    "DEDUPE_SECONDS": DEDUPE_SECONDS,
    "RECEIPT_SECONDS": RECEIPT_SECONDS,
    "RESEND_SECONDS": RESEND_SECONDS,
    "RATE_BURST_SECONDS": RATE_BURST_SECONDS,
}
# Each may use those before it.
_FILES = (
    *("base", "blobs", "pipes", "bundles", "order", "queue", "groups", "intake", "claims"),
    *("leases", "journals", "exchange", "admin", "main"),
)


class Access(Enum):
    """A script's flags, by which the server refuses it at its start and never half way."""

    READ = "no-cluster,no-writes"
    GROW = "no-cluster"
    DRAIN = "no-cluster,allow-oom"
    """Runs even at `maxmemory`: otherwise a full server could never be emptied."""


class Script(NamedTuple):
    source: bytes
    digest: str


@cache
def script(access: Access) -> Script:
    folder = files("duto.brokers.stores.redis") / "lua"
    lines = [f"#!lua flags={access.value}"]
    lines += [f"local {name} = {value}" for name, value in _CONSTANTS.items()]
    lines += [(folder / f"{name}.lua").read_text("utf-8") for name in _FILES]
    source = "\n".join(lines).encode()
    return Script(source, sha1(source, usedforsecurity=False).hexdigest())
