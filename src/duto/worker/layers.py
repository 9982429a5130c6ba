"""What a pipeline puts around each call of its filters."""

from contextvars import ContextVar
from typing import Protocol

from duto.model.records import Delivery
from duto.worker.results import Outcome

last_error: ContextVar[BaseException | None] = ContextVar("duto_error", default=None)
"""What the latest failed outcome was made from."""
current_db: ContextVar[object] = ContextVar("duto_db", default=None)
"""What a filter gets as `db`. It is set only inside a transaction."""


class Layer(Protocol):
    """Its methods give an outcome for each message, and raise only what the keyboard does."""

    def call(self, deliveries: list[Delivery]) -> list[Outcome]: ...

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]: ...
