"""What Duto raises, and what a filter raises to steer a message."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

MAX_SECONDS = 10 * 365 * 24 * 3600
"""The longest that any delay or timeout may be."""

_SPARE_DESCRIPTORS = 4
"""As many as opening one SQLite file takes."""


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

    def __init__(self, *arguments: object) -> None:
        # Clients report this cause as a server out of reach, or a file that cannot be opened.
        if len(arguments) == 1 and (why := descriptor_shortage()) and why not in str(arguments[0]):
            arguments = (f"{arguments[0]} {why}",)
        super().__init__(*arguments)


class BrokerUnavailable(BrokerError):
    """The broker is locked, full or out of reach. Trying again may help."""


class LeaseLost(BrokerError):
    """The lease ran out and its messages were handed on, so nothing was committed."""


class Conflict(BrokerError):
    """These jobs had ended, or these named values had changed, so nothing was committed."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(f"Another client changed {', '.join(names)} first.")
        self.names = names


class JobFailed(DutoError):
    """A job gave no result. Its `state` is "failed" or "cancelled", and `error` says why."""

    def __init__(self, id: str, state: str, error: str) -> None:
        super().__init__(id, state, error)
        self.id = id
        self.state = state
        self.error = error

    def __str__(self) -> str:
        what = "was cancelled." if self.state == "cancelled" else f"failed: {self.error}"
        return f"Job {self.id} {what}"


class JobTimeout(DutoError, TimeoutError):
    """A job had not ended when the wait for it did. It goes on."""


class Reject(Exception):
    """Raise in a filter to make its message a dead letter at once."""


class _Wait(Exception):
    def __init__(self, seconds: float | timedelta) -> None:
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not isinstance(seconds, int | float) or not 0 <= seconds <= MAX_SECONDS:
            raise UsageError(
                f"{type(self).__name__} takes a number of seconds, up to ten years, "
                f"not {seconds!r}."
            )
        super().__init__(seconds)
        self.seconds = seconds


class Defer(_Wait):
    """Raise in a filter to try its message again after `seconds`, with no attempt spent."""


class Pause(_Wait):
    """Raise in a filter to hold it for `seconds`, in all runners, with no attempt spent."""


def descriptor_shortage(error: BaseException | None = None) -> str:
    """What to say if the error, or a trial, shows that no more files can be opened."""
    code = getattr(error, "errno", None) if issubclass(type(error), OSError) else None
    if code not in (errno.EMFILE, errno.ENFILE):
        code = _try_descriptors()
    if code == errno.ENFILE:
        return "The system has run out of file descriptors (too many open files). Close some."
    if code != errno.EMFILE:
        return ""
    limit = f" of {os.sysconf('SC_OPEN_MAX')}" if hasattr(os, "sysconf") else ""
    return (
        f"This process has run out of file descriptors: too many open files for its limit{limit}. "
        "Raise the limit (`ulimit -n`), or close files and sockets."
    )


def _try_descriptors() -> int | None:
    opened = []
    try:
        for _ in range(_SPARE_DESCRIPTORS):
            opened.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return None


@contextmanager
def explaining_shortage() -> Iterator[None]:
    """Turn what Duto's own work raises for want of file descriptors into an error that says so."""
    try:
        yield
    except (OSError, ImportError) as error:
        if why := descriptor_shortage(error):
            raise DutoError(why) from error
        raise
