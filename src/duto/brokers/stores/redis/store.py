"""Redis or Valkey as a store. Each commit is one run of a Lua script."""

import math
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Literal, NamedTuple

from duto.brokers.interface import Store
from duto.brokers.stores.redis import requests, settings
from duto.brokers.stores.redis.address import Address
from duto.brokers.stores.redis.blobs import to_named
from duto.brokers.stores.redis.bundles import Receipts, record_of_one
from duto.brokers.stores.redis.client import Client
from duto.brokers.stores.redis.listener import Listener
from duto.brokers.stores.redis.results import Exchanged, Page, Placed, Sent
from duto.brokers.stores.redis.scripts import Access
from duto.model.envelope import MIB, Envelope, Outgoing
from duto.model.records import (
    DeadLetter,
    Depth,
    ForwardedHop,
    OpenGroups,
    Reply,
    Round,
    Space,
    Tally,
)

JOURNAL_PAGE = 100
JOURNAL_SHARE = 0.1
"""Of `maxmemory`, for each journal. History alone must not fill a small server."""
NEARLY_FULL = 0.95

State = Literal["ready", "delayed", "held", "dead"]


class _Progress(NamedTuple):
    """How far the current lease has got."""

    lease: str = ""
    tried: int = 0
    confirmed: int = 0


class RedisStore(Store):
    title = "Redis"

    def __init__(self, url: str, *, create: bool) -> None:
        address = Address(url)
        self._client = Client(address, create=create)
        self._listener = Listener(address, self._client.name)
        self._progress = _Progress()
        self._shown = address.shown
        self._maxmemory = math.inf
        """As last told to the caller, which then paces itself."""

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        if not messages:
            return []
        blobs: list[bytes] = []
        [batch] = requests.batches(messages, blobs)
        ids = [message.envelope.id for message in messages]
        token = blake2b(" ".join([batch.pipe, *ids]).encode(), digest_size=16).hexdigest()
        request = {"token": token, "batch": batch, "capacity": capacity}
        sent, _ = self._client.run(Access.GROW, "send", request, Sent, blobs)
        for message in messages:
            message.envelope.sent_at = sent.now
        for position, first_id in sent.duplicates:
            ids[position] = first_id
        return ids[: sent.count]

    def forward(self, parcels: Sequence[ForwardedHop]) -> None:
        blobs: list[bytes] = []
        request = [
            {
                "source": parcel.source,
                "input_id": parcel.input_id,
                "batches": requests.batches(parcel.outputs, blobs),
            }
            for parcel in parcels
        ]
        access = Access.GROW if self._maxmemory == math.inf else Access.DRAIN
        self._client.run(access, "forward", request, bool, blobs)

    def exchange(self, round: Round) -> Reply:
        before = self._progress if self._progress.lease == round.lease.id else _Progress()
        self._progress = _Progress(round.lease.id, round.number, before.confirmed)
        blobs: list[bytes] = []
        request = requests.exchange(
            round,
            blobs,
            confirmed=before.confirmed,
            is_repeat=before.tried == round.number,
            journal_bytes=JOURNAL_SHARE * self._maxmemory,
        )
        may_refuse = self._maxmemory == math.inf and requests.grows(round)
        access = Access.GROW if may_refuse else Access.DRAIN
        self._listener.heard()
        result, pieces = self._client.run(access, "exchange", request, Exchanged, blobs)
        self._progress = self._progress._replace(confirmed=result.confirmed)
        reply = result.reply(round.watch, pieces)
        if round.last:
            self._listener.close()
        # A receiver that got messages will not wait, and is spared a second connection.
        elif round.lease.is_runner or not reply.claimed:
            self._listener.listen([*round.watch, *(claim.pipe for claim in round.claims)])
        return reply

    def changed(self) -> bool:
        return self._listener.heard()

    def doorbell(self) -> int | None:
        return self._listener.doorbell()

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        depths, _ = self._client.run(Access.READ, "depths", list(pipes), list[Depth])
        return dict(zip(pipes, depths, strict=True))

    def peek(self, pipe: str) -> Iterator[Envelope]:
        for state in ("ready", "delayed", "held"):
            for _, messages in self._pages(pipe, state, due_only=state == "delayed"):
                yield from (envelope for _, envelope in messages)

    def dead_letters(self, pipe: str) -> Iterator[DeadLetter]:
        for page, messages in self._pages(pipe, "dead"):
            for (_, envelope), end in zip(messages, page.deaths, strict=True):
                yield DeadLetter(envelope, end.attempts, end.error, end.traceback, end.died_at)

    def purge(self, pipe: str, ids: Sequence[str] | None) -> int:
        # Held ones go first, as removing a key's oldest message would move them.
        removed = sum(self._remove(pipe, state, ids) for state in ("held", "delayed", "ready"))
        if ids is None:
            while self._client.run(Access.DRAIN, "discard_groups", {"pipe": pipe}, int)[0]:
                pass
        return removed

    def retry_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        count = 0
        for chosen in self._chosen(pipe, "dead", ids):
            blobs = [_without_ttl(envelope) for _, envelope in chosen]
            messages = [
                {"place": place, "size": len(blob)}
                for (place, _), blob in zip(chosen, blobs, strict=True)
            ]
            request = {"pipe": pipe, "messages": messages}
            count += self._client.run(Access.DRAIN, "revive", request, int, blobs)[0]
        return count

    def delete_dead(self, pipe: str, ids: Sequence[str] | None) -> int:
        return self._remove(pipe, "dead", ids)

    def _remove(self, pipe: str, state: State, ids: Sequence[str] | None) -> int:
        count = 0
        for chosen in self._chosen(pipe, state, ids):
            messages = [
                {
                    "place": place,
                    "id": envelope.id,
                    "dedupe": envelope.dedupe,
                    "groups": [member.group for member in envelope.groups or ()],
                }
                for place, envelope in chosen
                if isinstance(place, str)
            ]
            runs = Receipts.of([place for place, _ in chosen]).runs
            request = {"pipe": pipe, "state": state, "messages": messages, "runs": runs}
            count += self._client.run(Access.DRAIN, "remove", request, int)[0]
        return count

    def _chosen(self, pipe: str, state: State, ids: Sequence[str] | None) -> Iterator[list[Placed]]:
        """Those messages of one state, or all, a page at a time so that runners carry on."""
        wanted = None if ids is None else set(ids)
        for _, chosen in self._pages(pipe, state):
            if wanted is not None:
                chosen = [(place, envelope) for place, envelope in chosen if envelope.id in wanted]
                wanted.difference_update(envelope.id for _, envelope in chosen)
            if chosen:
                yield chosen
            if wanted == set():
                return

    def _pages(
        self, pipe: str, state: State, *, due_only: bool = False
    ) -> Iterator[tuple[Page, list[Placed]]]:
        after = None
        while True:
            request = {"pipe": pipe, "state": state, "after": after, "due_only": due_only}
            page, pieces = self._client.run(Access.READ, "page", request, Page)
            if not page.places:
                return
            after = page.last
            yield page, page.messages(pieces)

    def pipes(self) -> list[str]:
        return sorted(self.tallies())

    def set_ordered(self, pipe: str, ordered: bool) -> None:
        self._client.run(Access.DRAIN, "set_ordered", {"pipe": pipe, "ordered": ordered}, bool)

    def open_groups(self, pipe: str, limit: int) -> OpenGroups:
        request = {"pipe": pipe, "limit": limit}
        return self._client.run(Access.READ, "open_groups", request, OpenGroups)[0]

    def tallies(self) -> dict[str, Tally]:
        return dict(self._client.run(Access.READ, "tallies", None, list[tuple[str, Tally]])[0])

    def runners(self) -> dict[str, bytes]:
        return self._read_named("runners")

    def records(self) -> dict[str, bytes]:
        return self._read_named("records")

    def write_records(self, records: Mapping[str, bytes | None]) -> None:
        request = [
            {"name": name, "size": None if value is None else len(value)}
            for name, value in records.items()
        ]
        blobs = [value for value in records.values() if value is not None]
        self._client.run(Access.DRAIN, "write_records", request, bool, blobs)

    def journal(self, name: str) -> Iterator[bytes]:
        request = {"name": name, "before": None, "limit": JOURNAL_PAGE}
        while page := self._read_named("journal_page", request):
            request["before"] = next(reversed(page))
            yield from page.values()

    def _read_named(self, command: str, request: object = None) -> dict[str, bytes]:
        sizes, pieces = self._client.run(Access.READ, command, request, list[tuple[str, int]])
        return to_named(pieces, sizes)

    def space(self) -> Space:
        used, self._maxmemory = settings.memory(self._client)
        space = Space(self._maxmemory - used)
        if used >= NEARLY_FULL * self._maxmemory:
            space.shortage = (
                f"Redis at {self._shown} is short of memory: it uses {used / MIB:,.1f} MiB, and "
                f"its maxmemory is {self._maxmemory / MIB:,.1f} MiB. At that limit sends are "
                "refused, and a filter that adds data waits until its outputs are taken. "
                "Raise maxmemory, or take messages out of the pipes."
            )
        return space

    def warnings(self) -> list[str]:
        return settings.warnings(self._client)

    def close(self) -> None:
        self._listener.close()
        self._client.close()


def _without_ttl(envelope: Envelope) -> bytes:
    """The message as it is to be stored again, or nothing if it needs no change."""
    if envelope.ttl is None:
        return b""
    envelope.ttl = None
    return record_of_one(envelope)
