"""Redis or Valkey as a store. Each commit is one run of a Lua script."""

import math
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from duto.brokers.stores.paging import Cursor, PagedStore, State
from duto.brokers.stores.redis import requests, settings
from duto.brokers.stores.redis.address import Address
from duto.brokers.stores.redis.client import Client
from duto.brokers.stores.redis.listener import Listener
from duto.brokers.stores.redis.records import read_records, record_of_one
from duto.brokers.stores.redis.results import Exchanged, Page, Placed, Sent
from duto.brokers.stores.redis.scripts import Access
from duto.model.bundle import Bundle, bundled
from duto.model.envelope import Envelope, Outgoing
from duto.model.jobs import NEWS, JobRecord, is_among, job_of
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

JOURNAL_PAGE = 100
GROUP_PAGE = 1000
JOURNAL_SHARE = 0.1
"""Of `maxmemory`, for each journal. History alone must not fill a small server."""


class RedisStore(PagedStore):
    title = "Redis"

    def __init__(self, url: str, *, create: bool) -> None:
        address = Address(url)
        self._client = Client(address, create=create)
        self._listener = Listener(address, self._client.name)
        self._tried = self._confirmed = ("", 0)
        """The lease and number of the last round sent, and of the last known to be stored."""
        self._maxmemory = math.inf
        """As last told to the caller, which then paces itself."""

    def send(self, messages: Sequence[Outgoing], capacity: int | None = None) -> list[str]:
        if not messages:
            return []
        ids = [message.envelope.id for message in messages]
        token = blake2b(" ".join([messages[0].pipe, *ids]).encode(), digest_size=16).hexdigest()
        additions = requests.additions(bundled(messages))
        request = {"token": token, "additions": additions, "capacity": capacity}
        sent, _ = self._client.run(Access.GROW, "send", Sent, request)
        for message in messages:
            message.envelope.sent_at = sent.now
        for position, first_id in sent.duplicates:
            ids[position] = first_id
        return ids[: sent.count]

    def forward(self, hops: Sequence[ForwardedHop]) -> None:
        named = [
            {
                "name": f"{hop.source}:{hop.input_id}",
                "additions": requests.additions(bundled(hop.outputs)),
            }
            for hop in hops
        ]
        access = Access.GROW if self._maxmemory == math.inf else Access.DRAIN
        self._client.run(access, "forward", bool, {"hops": named})

    def exchange(self, round: Round) -> Reply:
        lease = round.lease.id
        request = requests.exchange(round, JOURNAL_SHARE * self._maxmemory)
        request["is_repeat"] = self._tried == (lease, round.number)
        request["confirmed"] = self._confirmed[1] if self._confirmed[0] == lease else 0
        self._tried = lease, round.number
        may_refuse = self._maxmemory == math.inf and requests.grows(round)
        access = Access.GROW if may_refuse else Access.DRAIN
        self._listener.heard()
        result, attachments = self._client.run(access, "exchange", Exchanged, request)
        self._confirmed = lease, result.confirmed
        reply = result.reply(round.watch, attachments)
        if round.last:
            self._listener.close()
        # A receiver that got messages will not wait, and is spared a second connection.
        elif round.lease.is_runner or not reply.claimed:
            self._listener.listen([*round.watch, *(claim.pipe for claim in round.claims)])
        return reply

    def changed(self) -> bool:
        return self._listener.heard()

    def news_socket(self) -> int | None:
        return self._listener.news_socket()

    def depths(self, pipes: Sequence[str]) -> dict[str, Depth]:
        depths, _ = self._client.read("depths", list[Depth], pipes=list(pipes))
        return dict(zip(pipes, depths, strict=True))

    def _page(self, pipe: str, state: State, after: Cursor) -> tuple[list[Any], Cursor]:
        name, before = ("delayed" if state == "not_due" else state), "+"
        if state == "delayed":
            before = "due"
        elif state == "not_due":
            after = after or "due"
        page, messages = self._read_set(pipe, name, after, before)
        envelopes = [envelope for _, envelope in messages]
        if state == "dead":
            deaths = zip(envelopes, page.deaths, strict=True)
            causes = itemgetter("attempts", "error", "traceback", "died_at")
            return [DeadLetter(envelope, *causes(death)) for envelope, death in deaths], page.last
        return envelopes, page.last

    def _sweep_page(
        self, pipe: str, state: State, ids: set[str] | None, after: Cursor, *, revive: bool
    ) -> tuple[int, Cursor]:
        page, messages = self._read_set(pipe, state, after)
        chosen = [(place, e) for place, e in messages if is_among(e, ids, shared=revive)]
        if not chosen:
            return 0, page.last
        count = self._revive(pipe, chosen) if revive else self._remove(pipe, state, chosen)
        return count, page.last

    def _correct_page(self, pipe: str, corrected: Envelope, after: Cursor) -> tuple[int, Cursor]:
        page, messages = self._read_set(pipe, "dead", after)
        found: list[Placed] = [(place, corrected) for place, e in messages if e.id == corrected.id]
        self._rewrite(pipe, "dead", found)
        return self._revive(pipe, found) if found else 0, page.last

    def _read_set(
        self, pipe: str, name: str, after: Cursor, before: str = "+"
    ) -> tuple[Page, list[Placed]]:
        page, records = self._client.read(
            "page", Page, pipe=pipe, set=name, after=after, before=before
        )
        return page, page.messages(records)

    def _remove(self, pipe: str, state: State, chosen: list[Placed]) -> int:
        lone, members = [], []
        for place, envelope in chosen:
            groups = [member.group for member in envelope.groups or ()]
            if isinstance(place, int):
                members.append(requests.Run(envelope.priority, place, place + 1, groups))
            else:
                lone.append(
                    {"place": place, "id": envelope.id, "dedupe": envelope.dedupe, "groups": groups}
                )
        runs = requests.merged(members)
        return self._client.change("remove", int, pipe=pipe, set=state, messages=lone, runs=runs)

    def _revive(self, pipe: str, dead: list[Placed]) -> int:
        # Before the revival, so that a runner cannot reach one of these while it has its ttl.
        if self.depths([pipe])[pipe].held:
            for key in {envelope.key for _, envelope in dead}:
                after = None if key is None else f"{key}\0"
                while after is not None:
                    page, behind = self._read_set(pipe, "order", after, f"({key}\1")
                    self._lift_ttl(pipe, "held", behind)
                    after = page.last
        self._lift_ttl(pipe, "dead", dead)
        return self._client.change("revive", int, pipe=pipe, places=[place for place, _ in dead])

    def _lift_ttl(self, pipe: str, state: State, messages: list[Placed]) -> None:
        lifted = [(place, replace(e, ttl=None)) for place, e in messages if e.ttl is not None]
        self._rewrite(pipe, state, lifted)

    def _rewrite(self, pipe: str, state: State, messages: list[Placed]) -> None:
        records = {place: requests.binary(record_of_one(envelope)) for place, envelope in messages}
        if records:
            self._client.change("rewrite", bool, pipe=pipe, set=state, records=records)

    def _discard_groups(self, pipe: str) -> bool:
        return self._client.change("discard_groups", bool, pipe=pipe, limit=GROUP_PAGE)

    def set_ordered(self, pipe: str, ordered: bool) -> None:
        self._client.change("set_ordered", bool, pipe=pipe, ordered=ordered)

    def set_fair(self, pipe: str, fair: bool) -> None:
        self._client.change("set_fair", bool, pipe=pipe, fair=fair)

    def open_groups(self, pipe: str, limit: int) -> OpenGroups:
        return self._client.read("open_groups", OpenGroups, pipe=pipe, limit=limit)[0]

    def jobs(self, ids: Sequence[str], *, with_replies: bool = False) -> dict[str, JobRecord]:
        listed, attachments = self._client.read(
            "jobs", list[tuple[str, JobRecord]], ids=set(ids), with_replies=with_replies
        )
        found = dict(listed)
        for record in read_records(attachments):
            replies = record.envelopes() if isinstance(record, Bundle) else [record]
            found[job_of(record) or ""].replies += replies
        return found

    def cancel_jobs(self, ids: Sequence[str]) -> int:
        return self._client.change("cancel_jobs", int, ids=set(ids))

    def forget_jobs(self, ids: Sequence[str]) -> int:
        return self._client.change("forget_jobs", int, ids=ids)

    def listen_for_jobs(self) -> None:
        self._listener.listen([NEWS])
        self._listener.heard()  # The call that follows sees all that it tells of.

    def tallies(self) -> dict[str, Tally]:
        found, _ = self._client.read("tallies", list[tuple[str, list[int]]])
        return {pipe: Tally(*totals) for pipe, totals in found}

    def runners(self) -> dict[str, bytes]:
        return dict(zip(*self._client.read("runners", list[str]), strict=True))

    def values(self, prefixes: Sequence[str]) -> dict[str, Value]:
        starts = tuple(prefixes)
        found = self._client.read("values", list[tuple[str, int, int]], prefixes=starts)
        return {
            name: Value(data, count, version)
            for (name, count, version), data in zip(*found, strict=True)
            if name.startswith(starts)
        }

    def write(self, writes: Sequence[Write]) -> None:
        self._client.change("write", bool, writes=requests.writes(writes))

    def journal(self, name: str) -> Iterator[bytes]:
        start = "+"
        while start:
            start, page = self._client.read(
                "journal_page", str, name=name, start=start, limit=JOURNAL_PAGE
            )
            yield from page

    def format(self) -> int:
        return self._client.read("format", int)[0]

    def upgrade(self, progress: Callable[[int, int], None]) -> bool:
        return self._client.change("upgrade", bool)

    def space(self) -> Space:
        space, self._maxmemory = settings.space(self._client)
        return space

    def warnings(self) -> list[str]:
        return settings.warnings(self._client)

    def close(self) -> None:
        self._listener.close()
        self._client.close()
