"""Deleting blobs, in a thread of its own so that slow storage delays no commit."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from duto.blobs import blob_store_of
from duto.blobs.sweeping import sweep
from duto.brokers import open_broker
from duto.model.plan import Plan
from duto.system import clock

log = logging.getLogger("duto")

SWEEP_SECONDS = 60.0


class BlobSweeper:
    def __init__(self, plan: Plan, pipes: set[str]) -> None:
        self._plan = plan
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
        self._swept_at = clock.now()

    def keeps(self, pipe: str) -> bool:
        return pipe in self._blob_stores

    def delete(self, pipe: str, names: list[str]) -> None:
        if names:
            self._thread.submit(self._blob_stores[pipe].delete, names)

    def sweep_if_due(self, now: float) -> None:
        if now - self._swept_at > SWEEP_SECONDS:
            self.sweep()

    def sweep(self) -> None:
        self._swept_at = clock.now()
        for pipe in self._blob_stores:
            self._thread.submit(self._sweep, pipe)

    def close(self) -> None:
        self._thread.shutdown()

    def _sweep(self, pipe: str) -> None:
        try:
            if self._blob_stores[pipe].listing():
                with closing(open_broker(self._plan.url_of(pipe))) as broker:
                    sweep(self._blob_stores[pipe], broker, pipe)
        except Exception as error:
            log.warning("The blobs of %r were not swept: %s", pipe, error)
