"""Learning that jobs have ended or failed, when the store tells of it."""

import logging
import socket
from collections.abc import Sequence

from duto.brokers import open_broker
from duto.brokers.interface import Store
from duto.brokers.waiting import wait_for_change
from duto.errors import BrokerUnavailable
from duto.model.jobs import JobRecord, group_of
from duto.model.records import CLAIM_BYTES
from duto.system import clock

log = logging.getLogger("duto")

PAGE = 5000
FEW = 4
"""So many jobs' replies may be read before their size is known."""
POLL_SECONDS = (0.05, 1.0)
"""How often to look although there was no news: at first, and after a long wait."""
REST_RATIO = 3
"""After reading many jobs, rest this many times as long, however much news there is."""

Outcomes = dict[str, JobRecord | None]
"""By a job's id. It is `None` for one that is unknown."""


class OutcomeReader:
    """It has a connection of its own, and waits out any outage."""

    def __init__(self, url: str) -> None:
        store = open_broker(url, create=False)
        assert isinstance(store, Store)
        self._store = store
        self._is_down = self._has_more = False
        self._replies_page = FEW
        self._rest_until = 0.0

    @property
    def is_behind(self) -> bool:
        """The last read left out jobs that are done."""
        return self._has_more

    def read(self, ids: Sequence[str]) -> Outcomes:
        """Of those that no longer run, the first ones, in about the bytes of a claim."""
        began = clock.now()
        try:
            self._store.listen_for_jobs()
            outcomes = self._read(ids)
        except BrokerUnavailable as error:
            if not self._is_down:
                log.warning("%s Waiting for it.", error)
            self._is_down, outcomes = True, {}
        else:
            self._is_down = False
        now = clock.now()
        unrewarded = 1 - len(outcomes) / len(ids) if len(ids) > FEW else 0
        self._rest_until = now + REST_RATIO * unrewarded * (now - began)
        return outcomes

    def wait(self, since: float, until: float, wakeup: socket.socket | None = None) -> None:
        """Until there is news, `wakeup` is readable, or it is time to look anyway.

        `since` is when the caller last had a new job to wait for.
        """
        if self._has_more:
            self._has_more = False
            return
        clock.sleep(max(0.0, min(self._rest_until, until, clock.now() + 1) - clock.now()))
        gap = min(max((clock.now() - since) / 2, POLL_SECONDS[0]), POLL_SECONDS[1])
        until = min(until, clock.now() + gap)
        while clock.now() < until and not self._store.changed():
            if wait_for_change(self._store, since, until, wakeup):
                return

    def close(self) -> None:
        self._store.close()

    def _read(self, ids: Sequence[str]) -> Outcomes:
        if len(ids) <= FEW:
            return self._outcomes(ids, with_replies=True)
        outcomes: Outcomes = {}
        for start in range(0, len(ids), PAGE):
            outcomes |= self._outcomes(ids[start : start + PAGE], with_replies=False)
        done = [id for id, record in outcomes.items() if record and record.state == "done"]
        size = 0
        while done and size < CLAIM_BYTES:
            page, done = done[: self._replies_page], done[self._replies_page :]
            outcomes |= (found := self._outcomes(page, with_replies=True))
            size += (page_size := sum(map(size_of, found.values())) + 1)
            fitting = max(1, CLAIM_BYTES * len(page) // page_size)
            self._replies_page = min(fitting, 8 * self._replies_page, PAGE)
        for id in done:
            del outcomes[id]
        self._has_more = bool(done)
        return outcomes

    def _outcomes(self, ids: Sequence[str], *, with_replies: bool) -> Outcomes:
        groups = list(map(group_of, ids))
        found = self._store.jobs(groups, with_replies=with_replies)
        return {
            id: record
            for id, record in zip(ids, map(found.get, groups), strict=True)
            if record is None or record.state != "running"
        }


def size_of(record: JobRecord | None) -> int:
    """About what its replies take in memory."""
    return sum(len(reply.body) + 300 for reply in record.replies) if record else 0
