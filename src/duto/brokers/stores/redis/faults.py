"""Putting the faults of the server, its client and the script into Duto's terms."""

import json
import re
import ssl

from redis import exceptions as redis

from duto.brokers.interface import refuse_if_newer, too_old_to
from duto.brokers.stores.redis.address import Address
from duto.errors import BrokerError, BrokerUnavailable, Conflict, DutoError, LeaseLost, UsageError

_PASSING_CODES = ("BUSY ", "MISCONF ", "NOREPLICAS ")
_PASSING_FAULTS = (redis.ReadOnlyError, redis.MasterDownError, redis.BusyLoadingError)


def explain(error: Exception, address: Address) -> DutoError:
    server = f"Redis at {address.shown}"
    # The server may quote a command's arguments, and those of AUTH are secret.
    said = str(error).partition(", with args")[0].rstrip(". ")
    if refusal := re.search(r"DUTO (\w+) <(.*)>", str(error)):
        return _refusal(refusal[1], refusal[2], address)
    if isinstance(error, redis.AuthenticationError):
        return UsageError(
            f"{server} refused the user name or password ({said}). "
            "Give the right ones, as in redis://USER:PASSWORD@HOST or redis://:PASSWORD@HOST."
        )
    if isinstance(error, redis.OutOfMemoryError):
        return BrokerUnavailable(
            f"{server} is out of memory. Raise its maxmemory, or take messages out of its pipes."
        )
    if isinstance(error, _PASSING_FAULTS) or said.startswith(_PASSING_CODES):
        return BrokerUnavailable(f"{server} cannot take work now: {said}.")
    if _is_certificate_fault(cause := error.__cause__ or error.__context__):
        return UsageError(
            f"Cannot set up TLS with {server}: {cause}. Check the URL's host, and its "
            "ssl_ca_certs, ssl_certfile and ssl_keyfile options."
        )
    if isinstance(error, redis.ConnectionError | redis.TimeoutError | OSError):
        return BrokerUnavailable(f"Cannot reach {server}: {said}.")
    if isinstance(error, redis.InvalidResponse):
        return UsageError(f"What answers at {address.shown} is not Redis. Check the URL's port.")
    return _server_error(error, said, address)


def _server_error(error: Exception, said: str, address: Address) -> DutoError:
    server = f"Redis at {address.shown}"
    if "no-cluster" in said or "in cluster mode" in said:
        return UsageError(
            f"{server} is in cluster mode, which Duto does not support. "
            "Use a server with cluster-enabled no."
        )
    if "unexpected symbol near '#'" in said:
        return UsageError(f"{server} is too old. Use Redis 7.0 or later, or Valkey.")
    if "DB index" in said:
        return UsageError(f"{server} has no database of that number. End the URL's path with /0.")
    if isinstance(error, redis.NoPermissionError) or re.search("NOPERM|ACL|can't run this", said):
        return _refusal("denied", said, address)
    if said.startswith("WRONGTYPE"):
        return _refusal("foreign", f"a key under {address.namespace}:", address)
    return BrokerError(f"{server} refused a command: {said}.")


def _refusal(reason: str, detail: str, address: Address) -> DutoError:
    """What `refuse` in the script means."""
    store = f"namespace {address.namespace!r} of {address.shown}"
    if reason == "newer":
        refuse_if_newer(f"The {store}", *map(int, detail.split()))
    match reason:
        case "lost":
            return LeaseLost("The lease ran out, and its messages were handed on.")
        case "forgotten":
            return LeaseLost("Redis has lost its latest commits, so the lease was given up.")
        case "missing":
            return UsageError(
                f"There is no Duto store in {store}. Check --url or DUTO_URL; "
                "`duto send` and `duto run` create one."
            )
        case "too_old":
            return too_old_to(detail)
        case "conflict":
            return Conflict(sorted(set(json.loads(detail))))
        case "foreign":
            return UsageError(
                f"Another program has written {detail} at {address.shown}, so nothing was changed. "
                "Remove that key, or choose another ?namespace=."
            )
        case "denied":
            return UsageError(
                f"Redis at {address.shown} denies this user what Duto needs ({detail}). Grant it "
                f"~{address.namespace}:* &{address.namespace}:* +@all -@dangerous +info"
            )
        case _:
            return BrokerError(
                f"Some of the keys {detail} at {address.shown} were evicted or deleted. Restore a "
                "backup or delete the rest of them, and set maxmemory-policy noeviction."
            )


def _is_certificate_fault(cause: BaseException | None) -> bool:
    if isinstance(cause, ssl.SSLError):
        return bool(re.search("CERTIFICATE|UNKNOWN_CA|PEM lib|KEY_VALUES", str(cause)))
    return isinstance(cause, FileNotFoundError | IsADirectoryError)
