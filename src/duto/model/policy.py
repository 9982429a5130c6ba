"""What becomes of a message that failed, expired or keeps outliving its runners."""

import random
from enum import IntEnum

from msgspec import Struct

from duto.model.plan import FilterSpec
from duto.model.records import Death, Delivery, PutBack

MAX_BACKOFF_SECONDS = 300
MAX_STRIKES = 10
ISOLATING_STRIKES = 3
"""From here on a claim has its filter to itself, so that no others are struck with it."""

_jitter = random.SystemRandom().uniform  # Users' code may seed the shared generator.


class Verdict(IntEnum):
    RETRY = 0
    REJECT = 1
    DEFER = 2
    CULPRIT_UNKNOWN = 3
    """It shared a call or a worker that failed."""


class Failure(Struct, array_like=True):
    verdict: Verdict
    error: str
    traceback: str = ""
    delay: float = 0.0
    kind: str = ""
    """The exception's qualified class name, or "timeout". Empty if nothing was raised."""


def after_failure(spec: FilterSpec, delivery: Delivery, failure: Failure) -> PutBack | Death:
    delivery.strikes = 0
    if failure.verdict is Verdict.DEFER:
        return PutBack(delivery, failure.delay)
    if failure.verdict is Verdict.CULPRIT_UNKNOWN:
        delivery.alone = True
        return PutBack(delivery)
    delivery.attempts += 1
    if failure.verdict is Verdict.REJECT or delivery.attempts >= spec.attempts:
        return Death(delivery, failure.error, failure.traceback)
    doubled = spec.backoff * 2.0 ** min(delivery.attempts - 1, 60)
    # Jitter only adds, so that no try comes sooner than `backoff` says.
    return PutBack(delivery, min(doubled * _jitter(1, 1.25), MAX_BACKOFF_SECONDS))


def expired(delivery: Delivery, now: float) -> Death | None:
    envelope = delivery.envelope
    if envelope.ttl is not None and now > envelope.sent_at + envelope.ttl:
        return Death(delivery, f"The message expired: its ttl of {envelope.ttl:g} s had passed")
    return None


def unfit_to_run(delivery: Delivery, now: float) -> Death | None:
    # The first strikes were shared with other messages, and the later ones were not.
    if delivery.strikes > MAX_STRIKES:
        return Death(
            delivery,
            f"{MAX_STRIKES} runners in a row died while they held this message. "
            "It may be what kills them, for instance by exhausting the memory",
        )
    return expired(delivery, now)
