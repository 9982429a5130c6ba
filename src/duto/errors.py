"""What Duto raises, and what a filter raises to steer a message."""

MAX_SECONDS = 10 * 365 * 24 * 3600
"""The longest that any delay or timeout may be."""


class DutoError(Exception):
    """The base of every error that Duto raises."""

    sent: int = 0
    """How many messages `send_many` had stored before this error."""


class UsageError(DutoError):
    """Wrong usage or unusable input. Commands exit with 2."""


class PipeFull(DutoError):
    """A send timed out while its pipe was at capacity."""


class BrokerError(DutoError):
    """The broker refused something, and trying again would not help."""


class BrokerUnavailable(BrokerError):
    """The broker is locked, full or out of reach. Trying again may help."""


class LeaseLost(BrokerError):
    """The lease ran out and its messages were handed on, so nothing was committed."""


class Reject(Exception):
    """Raise in a filter to make its message a dead letter at once."""


class Defer(Exception):
    """Raise in a filter to try its message again after `seconds`, with no attempt spent."""

    def __init__(self, seconds: float) -> None:
        if not isinstance(seconds, int | float) or not 0 <= seconds <= MAX_SECONDS:
            raise UsageError(f"Defer takes a number of seconds, up to ten years, not {seconds!r}.")
        super().__init__(seconds)
        self.seconds = seconds
