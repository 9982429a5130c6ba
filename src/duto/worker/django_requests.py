"""Giving each call the care for connections that Django gives a request."""

from contextlib import suppress

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, async_to_sync, sync_to_async
from django.db import close_old_connections, connections, reset_queries

from duto.model.records import Delivery
from duto.worker.layers import Layer
from duto.worker.results import Outcome


class LikeRequest:
    def __init__(self, inner: Layer, concurrency: int) -> None:
        self._inner = inner
        self._concurrency = concurrency

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        _clean_up()
        try:
            return self._inner.call(deliveries)
        finally:
            _clean_up()

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self._concurrency == 1:
            await sync_to_async(_clean_up)()
            try:
                return await self._inner.call_async(deliveries)
            finally:
                await sync_to_async(_clean_up)()
        # As under ASGI, the call's queries have a thread of their own, which ends with it.
        async with ThreadSensitiveContext() as context:
            try:
                return await self._inner.call_async(deliveries)
            finally:
                if context in SyncToAsync.context_to_thread_executor:
                    await sync_to_async(_close)()


def _clean_up() -> None:
    reset_queries()
    with suppress(Exception):  # It cannot change what became of the call.
        close_old_connections()


def _close() -> None:
    with suppress(Exception):
        connections.close_all()


def on_this_thread(layer: Layer, deliveries: list[Delivery]) -> list[Outcome]:
    """Make an async call whose queries use this thread's connection, as a test's must."""
    return async_to_sync(layer.call_async)(deliveries)
