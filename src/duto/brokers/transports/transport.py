"""What a plain queue's own package provides: moving messages, with no rules about them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from duto.errors import BrokerError, BrokerUnavailable
from duto.model.envelope import Envelope
from duto.model.records import Claim, Depth, Lease

ERROR_BYTES = 4 * 1024
TRACEBACK_BYTES = 16 * 1024

Purpose = Enum("Purpose", "STATUS CAPACITY ROUND")
"""Why depths are wanted, which tells how to trade their cost against their accuracy."""


class Stored(Struct, array_like=True, omit_defaults=True, gc=False):
    """A message and what has happened to it. Azure keeps it by position: only add at the end."""

    envelope: Envelope
    attempts: int = 0
    strikes: int = 0
    alone: bool = False
    deliveries: int = 0
    """The broker's own count when this was written. Each later one that died is a strike."""
    due_at: float = 0.0
    """The end of a delay that the broker does not time itself."""
    error: str = ""
    traceback: str = ""
    died_at: float = 0.0

    def shortened(self, room: int) -> "Stored":
        """With the error's start and the traceback's end, in at most that many bytes."""
        error = self.error.encode(errors="replace")[: max(0, min(ERROR_BYTES, room))]
        traceback = self.traceback.encode(errors="replace")
        traceback = traceback[max(0, len(traceback) - min(TRACEBACK_BYTES, room - len(error))) :]
        return replace(
            self, error=error.decode(errors="ignore"), traceback=traceback.decode(errors="ignore")
        )


class Held(Struct, gc=False):
    """A message that the transport has handed over, and that is still in its queue."""

    pipe: str
    stored: Stored
    handle: Any
    """What the transport knows it by. Never its id, which another message may share."""
    defect: str = ""
    """Why it cannot be delivered, and must become a dead letter."""


class Addition(Struct, gc=False):
    """A message to add to a pipe, or with `stored.died_at` to its dead letters."""

    pipe: str
    stored: Stored
    delay: float = 0.0
    source: Held | None = None
    """The message that it replaces, which is among the commit's removals."""


class Commit(Struct, eq=False):
    additions: list[Addition] = []
    removals: list[Held] = []
    is_send: bool = False
    """The sender waits, so a message that the queue cannot carry may still be refused."""
    progress: Any = None
    """The transport's note of what it has stored, so that a repeat stores only the rest."""


class QueueFull(BrokerUnavailable):
    """These queues refuse messages until someone takes some out."""

    def __init__(self, text: str, queues: set[str]) -> None:
        super().__init__(text)
        self.queues = queues


class Momentary(BrokerUnavailable):
    """A fault that is over within a second or so, and that the caller need not hear of."""


class Transport(ABC):
    """All but `changed`, `guarantee` and `close` are called inside `connected`.

    A call that raised `BrokerUnavailable` is made again, and must then do only what is left.
    """

    look_gaps: ClassVar[tuple[float, float]] = 0.0, 0.1
    """The least and most seconds between looks for work, which thin out as the quiet goes on."""

    @abstractmethod
    def __init__(self, url: str, *, create: bool) -> None:
        """Check the URL, with no I/O."""

    @abstractmethod
    def connected(self) -> AbstractContextManager[object]:
        """Connect if need be, and raise only Duto's errors."""

    @abstractmethod
    def renew(self, lease: Lease) -> str | None:
        """Hold what is taken under this lease. If the broker took it all back, says why."""

    @abstractmethod
    def take(self, claims: Sequence[Claim], taken: list[Held]) -> dict[str, float]:
        """Hold ready messages, adding each to `taken` at once. Gives `Reply.ready_in`."""

    @abstractmethod
    def commit(self, commit: Commit) -> None:
        """Durably store the additions and then remove the removals, or do both at once.

        `LeaseLost` means that a removal's message was gone, and that nothing was done.
        """

    @abstractmethod
    def release(self, messages: Sequence[Held]) -> None:
        """Let go of taken messages, with no new strike."""

    @abstractmethod
    def release_all(self) -> None:
        """Let go of all that was taken and is still held."""

    @abstractmethod
    def count(self, limits: Mapping[str, int], purpose: Purpose) -> dict[str, Depth]:
        """Depths by pipe. Counting a state may stop at the pipe's limit."""

    @abstractmethod
    def read(self, pipe: str, *, dead: bool) -> Generator[Stored, None, None]:
        """The ready messages, or the dead letters, which stay where they are."""

    @abstractmethod
    def find(
        self, pipe: str, ids: Collection[str] | None, *, dead: bool
    ) -> Generator[list[Held], None, None]:
        """Pages of the waiting or dead messages with those ids, or of all, for `commit`."""

    @abstractmethod
    def clear(self, pipe: str, *, dead: bool) -> int:
        """Remove the waiting or dead messages that can go unread. Returns how many."""

    @abstractmethod
    def records(self) -> dict[str, bytes]:
        """The data of every named value."""

    @abstractmethod
    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        """`None` removes one."""

    @abstractmethod
    def close(self) -> None:
        """Never raises."""

    def now(self, concerning: Iterable[Envelope] = ()) -> float:
        """The broker's clock, as exactly as those messages need it."""
        return time.time()

    def changed(self, *, look: bool) -> bool:
        """As `Queue.changed`. Only with `look` may it cost a request."""
        return False

    def guarantee(self) -> str | None:
        """What holds for a hop, if that may be more than at least once."""
        return None


def refuse_newer_format(what: str, found: int, known: int) -> None:
    if found > known:
        raise BrokerError(
            f"{what} has Duto's format {found}, and this version reads up to {known}. Upgrade Duto."
        )
