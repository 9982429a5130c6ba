"""Deleting and copying blobs, in a thread of its own so that slow storage delays no commit."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

from duto.blobs import Writer, blob_store_of, with_body
from duto.blobs.sweeping import sweep
from duto.brokers import open_broker
from duto.errors import DutoError
from duto.model.envelope import Outgoing
from duto.model.plan import Plan
from duto.runner.rounds import Action
from duto.system import clock

log = logging.getLogger("duto")

SWEEP_SECONDS = (5.0, 60.0)
REST_RATIO = 1000
"""Between those bounds, sweeps are this many times as far apart as the last was long."""
MAX_UNDELETED = 10_000
"""Past this many, blobs that slow storage has yet to delete are left for a sweep."""


class BlobSweeper:
    """`post` has the runner's own thread call something."""

    def __init__(self, plan: Plan, pipes: set[str], post: Callable[[Action], None]) -> None:
        self._plan = plan
        self._post = post
        self._blob_stores = {
            pipe: blob_store
            for pipe in pipes
            if (blob_store := blob_store_of(pipe, plan.url_of(pipe), plan.pipes[pipe]))
        }
        if any("memory://" in (plan.pipes[pipe].blobs or "") for pipe in pipes):
            log.warning(
                "blobs= is in memory://, which no two processes share, so every large body will "
                "be lost. Give a folder or an object store."
            )
        self._thread = ThreadPoolExecutor(1, "duto-blobs")
        self._undeleted: deque[tuple[str, str]] = deque()
        self._sweeping: Future[None] | None = None
        self._has_warned = False
        self._swept_at = clock.now()
        self._sweep_took = 0.0

    def keeps(self, pipe: str) -> bool:
        return pipe in self._blob_stores

    def delete(self, pipe: str, names: list[str]) -> None:
        room = MAX_UNDELETED - len(self._undeleted)
        for name in names[:room]:
            self._undeleted.append((pipe, name))
            self._thread.submit(self._delete_oldest)
        if len(names) > room and not self._has_warned:
            self._has_warned = True
            log.warning("The blobs of %r are deleted too slowly. Sweeps will take the rest.", pipe)

    def copy(self, pipe: str, output: Outgoing, then: Callable[[str | None], None]) -> None:
        """Put the body of one of `pipe` in a blob of the output's pipe, and tell its name."""

        def write() -> None:
            try:
                body = with_body(output.envelope, self._blob_stores.get(pipe)).body
                name: str | None = self._blob_stores[output.pipe].put(body, Writer.SENDER)
            except DutoError:
                name = None
            self._post(partial(then, name))

        self._thread.submit(write)

    def sweep_if_due(self, now: float) -> None:
        is_under_way = self._sweeping is not None and not self._sweeping.done()
        rest = min(max(SWEEP_SECONDS[0], REST_RATIO * self._sweep_took), SWEEP_SECONDS[1])
        if now - self._swept_at > rest and not is_under_way:
            self.sweep()

    def sweep(self) -> None:
        self._swept_at = clock.now()
        for pipe in self._blob_stores:
            self._sweeping = self._thread.submit(self._sweep, pipe)

    def close(self) -> None:
        self._thread.shutdown()

    def _delete_oldest(self) -> None:
        pipe, name = self._undeleted.popleft()
        self._blob_stores[pipe].delete([name])

    def _sweep(self, pipe: str) -> None:
        try:
            if self._blob_stores[pipe].listing():
                with closing(open_broker(self._plan.url_of(pipe))) as broker:
                    sweep(self._blob_stores[pipe], broker, pipe)
        except Exception as error:
            log.warning("The blobs of %r were not swept: %s", pipe, error)
        self._sweep_took = clock.now() - self._swept_at
