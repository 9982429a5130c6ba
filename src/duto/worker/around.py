"""Running a hook of `app.around` around a call."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

from duto.model.message import Message
from duto.model.records import Delivery
from duto.worker.failures import Refused
from duto.worker.layers import Layer, last_error
from duto.worker.results import Outcome

if TYPE_CHECKING:
    from duto.worker.hop import Hop


class Around:
    def __init__(self, hop: "Hop", inner: Layer, hook: Callable[..., Any]) -> None:
        self._hop = hop
        self._inner = inner
        self._name = hook.__name__
        self._is_async = inspect.isasyncgenfunction(hook)
        self._manager: Any = asynccontextmanager(hook) if self._is_async else contextmanager(hook)

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        if (message := self._message(deliveries)) is None:
            return self._inner.call(deliveries)
        call = _Call(self._hop, deliveries, self._name)
        try:
            manager = self._manager(message)
            with _FromSyncCode(manager, self._hop) if self._is_async else manager:
                call.raise_if_failed(self._inner.call(deliveries))
        except BaseException as error:
            return call.after(error)
        return call.after(None)

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]:
        if (message := self._message(deliveries)) is None:
            return await self._inner.call_async(deliveries)
        call = _Call(self._hop, deliveries, self._name)
        try:
            if self._is_async:
                async with self._manager(message):
                    call.raise_if_failed(await self._inner.call_async(deliveries))
            else:
                with self._manager(message):
                    call.raise_if_failed(await self._inner.call_async(deliveries))
        except BaseException as error:
            return call.after(error)
        return call.after(None)

    def _message(self, deliveries: list[Delivery]) -> Message[Any] | None:
        """`None` if no body can be read, so that there will be no call."""
        messages = []
        for delivery in deliveries:
            with suppress(Exception):
                messages.append(self._hop.message_of(delivery))
        if not messages or self._hop.spec.batch is None:
            return messages[0] if messages else None
        first = messages[0]
        shared = [h for h in first.headers.items() if all(h in m.headers.items() for m in messages)]
        key = first.key if all(message.key == first.key for message in messages) else None
        bodies = [message.body for message in messages]
        return Message(bodies, key=key, headers=dict(shared), id=first.id, trace=first.trace)


class _Call:
    def __init__(self, hop: "Hop", deliveries: list[Delivery], hook: str) -> None:
        self._hop, self._deliveries, self._hook = hop, deliveries, hook
        self._outcomes: list[Outcome] = []
        self._error: BaseException | None = None
        last_error.set(None)

    def raise_if_failed(self, outcomes: list[Outcome]) -> None:
        self._outcomes = outcomes
        if all(outcome.failure for outcome in outcomes) and (failure := outcomes[0].failure):
            kind = TimeoutError if failure.kind == "timeout" else RuntimeError
            self._error = last_error.get() or kind(failure.error)
            raise self._error

    def after(self, error: BaseException | None) -> list[Outcome]:
        """Given what came out of the hook."""
        if error is self._error:
            return self._outcomes
        if error is None:  # The hook has caught it.
            return self._hop.dropped(self._deliveries)
        if type(error) is RuntimeError and error.args == ("generator didn't yield",):
            error = Refused(
                f"Hook {self._hook!r} ended with no yield, so the filter was not called. "
                "To refuse a message, raise duto.Reject."
            )
        return self._hop.failed_together(self._deliveries, error)


class _FromSyncCode:
    """Runs an async hook in the worker's loop, and gives the call what that has set."""

    def __init__(self, manager: Any, hop: "Hop") -> None:
        self._manager, self._hop = manager, hop
        self._context: Context = copy_context()  # The call's own is in use, so no task can have it.

    def __enter__(self) -> None:
        self._run(self._manager.__aenter__)

    def __exit__(self, *exception: Any) -> bool:
        return bool(self._run(partial(self._manager.__aexit__, *exception)))

    def _run(self, step: Callable[[], Awaitable[Any]]) -> Any:
        before = dict(self._context)
        try:
            return self._hop.loop.run(step, self._context)
        finally:
            for variable, value in self._context.items():
                if variable not in before or before[variable] is not value:
                    variable.set(value)
