"""What becomes of a message that failed, expired or keeps outliving its runners."""

import random
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from duto.model.envelope import MAX_ERROR_CHARACTERS, Outgoing, derived_id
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
    PAUSE = 4
    OUTAGE = 5
    """It raised one of `pause_on`, and is retried unless the filter's other calls fail so too."""
    UNFIT = 6
    """Its body does not fit the annotation, which may differ in another runner."""

    @property
    def is_failure(self) -> bool:
        return self not in (Verdict.DEFER, Verdict.PAUSE)


class Failure(Struct, array_like=True):
    verdict: Verdict
    error: str
    traceback: str = ""
    delay: float = 0.0
    kind: str = ""
    """The exception's qualified class name, or "timeout". Empty if nothing was raised."""


def after_failure(spec: FilterSpec, delivery: Delivery, failure: Failure) -> PutBack | Death:
    delivery.strikes = 0
    if not failure.verdict.is_failure:
        return PutBack(delivery, failure.delay)
    if failure.verdict is Verdict.CULPRIT_UNKNOWN:
        delivery.alone = True
        return PutBack(delivery)
    delivery.attempts += 1
    if failure.verdict in (Verdict.REJECT, Verdict.UNFIT) or delivery.attempts >= spec.attempts:
        return Death(delivery, failure.error, failure.traceback)
    return PutBack(delivery, _backoff(spec, delivery.attempts))


def _backoff(spec: FilterSpec, failures: int) -> float:
    """Jitter only adds, so that no try comes sooner than `backoff` says."""
    if spec.backoffs:
        return spec.backoffs[min(failures, len(spec.backoffs)) - 1] * _jitter(1, 1.1)
    doubled = spec.backoff * 2.0 ** min(failures - 1, 60)
    return min(doubled * _jitter(1, 1.25), max(MAX_BACKOFF_SECONDS, spec.backoff))


def copy_of_dead(death: Death, pipe: str) -> Outgoing:
    """For a filter's `dead_to`. It belongs to no job or group, and has none of the limits."""
    dead = death.delivery.envelope
    error = death.error[:MAX_ERROR_CHARACTERS]
    copy = replace(dead, id=derived_id(dead.id, dead.trace, -2, pipe), error=error)
    return Outgoing(
        pipe, replace(copy, ttl=None, dedupe=None, cost=None, groups=None, original=None)
    )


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
