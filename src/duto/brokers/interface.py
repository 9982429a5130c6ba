"""The two interfaces that brokers implement. Policy lives above them, once.

A broker object is used by one thread at a time and connects on first use. Any method may raise
`BrokerUnavailable`, after which it may be called again and reconnects. No method lets a client
library's own exception out, or puts a password in its text.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import ClassVar, Literal

from duto.errors import UsageError
from duto.model.envelope import MAX_BODY_BYTES, MIB, Envelope, Outgoing
from duto.model.jobs import JobRecord
from duto.model.records import (
    DeadLetter,
    Depth,
    ForwardedHop,
    OpenGroups,
    Reply,
    Round,
    Space,
    Tally,
    Value,
    Write,
)

FORMAT = 2
"""The format of the stores that this version creates, and that its runners need."""
OLDEST_WRITER = 2
"""The oldest format whose clients may still use a store of `FORMAT`."""

RESEND_SECONDS = 120
"""How long a store remembers a send, in case its answer was lost and it is repeated."""
DEDUPE_SECONDS = 24 * 3600
RECEIPT_SECONDS = 7 * 24 * 3600
EXPIRED_JOBS_A_CALL = 2000
LONGEST_DEBOUNCE = 10
"""Replacing a message puts it off for at most this many times its `debounce` in all."""
LANES_A_CLAIM = 2000
"""How many keys a claim wakes from their rate, or forgets, so that it takes no long time."""
RENUMBERED_BYTES = 64 * MIB
"""Where a new number moves a message's body, a claim wakes retries up to about this size."""
RATE_BURST_SECONDS = 0.05
"""A rate lets this much of its allowance, and at least one message, be claimed at once."""


class Feature(StrEnum):
    """What a broker may lack. A pipeline that needs a missing one is refused at start."""

    ATOMIC_HOP = "atomic hop"
    PRIORITY = "priority"
    DELAY = "delay"
    TTL = "ttl"
    CAPACITY = "capacity"
    DEDUPE = "dedupe"
    ORDERED = "ordered"
    RATE = "rate"
    JOIN = "join"
    LIMIT = "limit"
    FAIR = "fair"
    DEBOUNCE = "debounce"


class Queue(ABC):
    """Durable named queues with leases and dead letters."""

    title: ClassVar[str]
    features: ClassVar[frozenset[Feature]]
    max_body_bytes: ClassVar[int] = MAX_BODY_BYTES
    default_format: ClassVar[str | None] = None
    poll_seconds: ClassVar[float] = 0.25
    """How often an idle runner asks for work although `changed` gave no hint."""

    @abstractmethod
    def __init__(self, url: str, *, create: bool) -> None:
        """Check the URL, with no I/O. Without `create`, using a missing store is a `UsageError`."""

    @abstractmethod
    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        """Durably add messages, all for one pipe, and return their ids.

        With a `capacity`, add only the leading ones that fit. A duplicate needs no room, stores
        nothing and gives the first's id. Nor does a debounced message need room if it replaces
        one. Stamps each `envelope.sent_at`. After `BrokerUnavailable` the caller repeats the same
        call, which a store then answers as before and applies only once, for `RESEND_SECONDS`.
        A call that took nothing is not remembered.
        """

    @abstractmethod
    def forward(self, hops: Sequence[ForwardedHop]) -> None:
        """Durably add the outputs of hops from another broker, whatever the capacity.

        A store keeps a receipt for `RECEIPT_SECONDS` in the same commit, and drops a repeated
        hop whole.
        """

    @abstractmethod
    def exchange(self, round: Round) -> Reply:
        """Commit a round: atomically with `Feature.ATOMIC_HOP`, otherwise outputs first.

        - `LeaseLost` means that the lease's messages were handed on and nothing was committed.
          An expired lease that nobody has recovered still commits.
        - After `BrokerUnavailable` the caller repeats the same round. If the first had committed,
          the repeat applies nothing twice, and a store gives the same claims again. Only the
          repeat of a `last` round cannot tell, and may raise `LeaseLost` although it committed.
        - A round without `needs_sync` may be answered before it is on disk. If it is then undone,
          the lease's next round raises `LeaseLost`.
        - `Conflict` means that nothing was committed, and the round's number is still unused.
        - Recovery takes a lease's messages back all at once, and adds a strike to those of a
          runner. The messages of a runner's claim all have the same strikes, and with any they
          are at most `most_suspects`.
        - A message that is put back keeps its id. With no delay, a store keeps its place in the
          order of arrival. With one, it arrives anew at the first claim after it is due.
        """

    def changed(self) -> bool:
        """A cheap hint that another client may have added work since the last round.

        Called every few milliseconds between rounds. It neither waits nor raises.
        """
        return False

    def news_socket(self) -> int | None:
        """A socket that turns readable before `changed` turns true, which saves polling that."""
        return None

    @abstractmethod
    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        """Exact depths, from one snapshot."""

    @abstractmethod
    def peek(self, pipe: str) -> Iterator[Envelope]:
        """Ready messages by priority and arrival, then held ones, read a page at a time."""

    @abstractmethod
    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        """Remove those waiting messages, or all. Returns how many."""

    @abstractmethod
    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        """A pipe's dead letters, read a page at a time."""

    @abstractmethod
    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        """Queue those dead letters again, or all, with fresh attempts and no `ttl`.

        The held messages of their keys lose their `ttl` too, or they would die one after another.
        """

    @abstractmethod
    def retry_dead_as(self, pipe: str, corrected: Envelope) -> bool:
        """Retry the dead letter that has this id, as this copy of it with another body.

        False if there is none. If a store is interrupted, the letter may be left dead with either
        body, but is neither lost nor doubled.
        """

    @abstractmethod
    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        """Remove those dead letters, or all. Returns how many."""

    @abstractmethod
    def values(self, prefixes: Sequence[str]) -> dict[str, Value]:
        """The named values whose names start with any of these. A plain queue may keep none."""

    @abstractmethod
    def write(self, writes: Sequence[Write]) -> None:
        """Change named values in one commit, or raise `Conflict`.

        A plain queue, or a store in format 1, takes only `data` and `delete`, and gives only data.
        A repeat is applied again: a write that must happen once belongs in a round.
        """

    def guarantee(self) -> str:
        """What a runner says at start, where a hop is not simply atomic."""
        if Feature.ATOMIC_HOP in self.features:
            return ""
        return f"On {self.title} a hop is at least once: a crash may repeat one."

    def space(self) -> Space:
        """A caller that is told of a limit must keep to it: its rounds are no longer refused."""
        return Space()

    def warnings(self) -> list[str]:
        """Settings of this server or file that put messages at risk, each with its remedy."""
        return []

    @abstractmethod
    def close(self) -> None:
        """Drop the connection. Never raises."""


class Store(Queue):
    """A queue that also keeps keys, groups, totals and journals, inside the same commits.

    `tests/brokers/model/store.py` is the definition, and a state machine holds each store to it.

    **Dedupe.** A message whose `dedupe` was added to its pipe within `DEDUPE_SECONDS` is not
    stored. Purging or deleting the first releases the key.

    **Order.** In an ordered pipe only the oldest message of each key can be claimed. It holds the
    key in every state, dead included, until it is done, purged or deleted. Turning order on leaves
    messages in flight where they are; one that comes back, in whatever way, waits for its turn.
    A retry that arrives anew still holds its key.

    **Limits.** `Claim.calls` counts messages in flight, and a claim that it cuts short has no
    `ready_in`. A rate lets a message go whenever its allowance is not in debt, whatever its `cost`.

    **Fairness.** In a fair pipe each key is a lane, and the messages with no key are one more.

    - A claim takes one message after another from the lane that has the highest priority ready
      and has waited longest: since its last turn, or since that message arrived if that is later.
    - It passes over a key whose rate is in debt, or that is at its limit. The limit of the key's
      last turn holds too, until its messages in flight are fewer than that.
    - Messages that wait so are ready. A lane is forgotten once it has no message and no debt.

    **Debounce.** A debounced message replaces the one of its key that has never been claimed, and
    takes its place in the order of arrival, unless it would pass another of its ordered key. It is
    due after its `debounce`, or `LONGEST_DEBOUNCE` times that after the first that was replaced.

    **Groups.** A group counts the queued messages that name it in `envelope.groups`.

    - Adding a message with `envelope.original` opens the group that has its id. The message
      waits, in no depth, and counts in the groups that it names. It precedes its parts. If
      the group is already open, the first message stays and this repeat of it is not stored.
    - Adding a message to the pipe `join` of its membership parks it as a part, uncounted; it has
      no other membership. If that group is gone, it is queued like any message.
    - A hop that is done uncounts its input. At the end of a commit, the waiting message of each
      group that counts none is queued. It is claimed with its parts, which go when it goes.
    - Purging, deleting or receiving a member discards its groups, with their parts and waiting
      messages, and in turn the groups that those name. Purging all of a join's pipe does too.

    **Jobs.** A job is a group with no waiting message, and goes by its group's id.

    - Sending a message with `keep` opens the job that it names. If that job is known, the message
      is not stored.
    - A member that reaches the job's pipe is parked as a reply, or dropped if the job has ended.
    - The job ends with the commit that leaves it counting none, and is known for `keep` more.
    - Purging, deleting or receiving a member uncounts it and marks the job as lost.
    - Among the ids to purge, retry or delete, a job's stands for all of its messages.
    - A message whose first group is `SHARED` counts in each job that it names, and its death fails
      them all. Their ids stand for it only in a retry.

    **Bundles.** A bundle means exactly what its messages would, one after another. A store keeps
    it as one record, makes bundles of what is sent, and cuts them wherever their messages part
    ways. A claim for far less than a bundle cuts it into pieces of that size once, so that the
    rest is not written again for each. Each message of a claimed bundle has its own receipt.

    **Formats.** A store records its format, and the oldest format whose clients may use it. Every
    call checks both. Only `upgrade` changes them; until then, calls work in the older format.
    """

    features = frozenset(Feature)

    @abstractmethod
    def format(self) -> int:
        """The format that the store is in now."""

    @abstractmethod
    def upgrade(self, progress: Callable[[int, int], None]) -> bool:
        """Bring the store to `FORMAT`, atomically or so that a repeat resumes.

        False, with nothing changed, if it is in an older format and a runner's lease is live.
        `progress` is told now and then how many messages are done, and of about how many.
        """

    def pipes(self) -> list[str]:
        """Every pipe that was ever sent to or claimed from."""
        return sorted(self.tallies())

    @abstractmethod
    def unready(self, pipe: str) -> Iterator[tuple[Envelope, Literal["in_flight", "delayed"]]]:
        """The messages that neither `peek` nor `dead_letters` gives, read a page at a time."""

    @abstractmethod
    def set_ordered(self, pipe: str, ordered: bool) -> None:
        """Turn order by key on or off, for the messages already in the pipe too."""

    @abstractmethod
    def set_fair(self, pipe: str, fair: bool) -> None:
        """Turn fairness among keys on or off, for the messages already in the pipe too."""

    @abstractmethod
    def open_groups(self, pipe: str, limit: int) -> OpenGroups:
        """The groups that a join's pipe waits for."""

    @abstractmethod
    def jobs(self, ids: Sequence[str], *, with_replies: bool = False) -> dict[str, JobRecord]:
        """Those of these jobs that are known."""

    @abstractmethod
    def cancel_jobs(self, ids: Sequence[str]) -> int:
        """End those that have not ended, without their replies, and count them. Messages stay."""

    @abstractmethod
    def forget_jobs(self, ids: Sequence[str]) -> int:
        """Remove these jobs, and up to `EXPIRED_JOBS_A_CALL` expired ones, which it counts."""

    def listen_for_jobs(self) -> None:
        """Have `changed` tell when a job ends or fails. To be repeated after an outage."""

    @abstractmethod
    def tallies(self) -> dict[str, Tally]:
        """Totals for every pipe."""

    @abstractmethod
    def runners(self) -> dict[str, bytes]:
        """The notes of live runners, by lease id."""

    @abstractmethod
    def journal(self, name: str) -> Iterator[bytes]:
        """A journal's entries, newest first, read a page at a time."""


def too_old_to(ability: str) -> UsageError:
    return UsageError(
        f"The store is in format 1, which cannot {ability}. Stop any older runners, and run "
        "`duto migrate`."
    )


def refuse_if_newer(store: str, version: int, oldest_writer: int) -> None:
    if oldest_writer > FORMAT:
        raise UsageError(
            f"{store} was written by a newer Duto (format {version}; this one reads up to "
            f"{FORMAT}). Upgrade Duto to open it."
        )
