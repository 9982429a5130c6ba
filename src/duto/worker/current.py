"""What a filter can ask about the call that it is in."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Protocol

from duto.errors import UsageError
from duto.model.envelope import Envelope, derived_id
from duto.model.message import Message
from duto.model.plan import FilterSpec
from duto.model.records import Delivery, jobs_among
from duto.telemetry.logs import current_delivery
from duto.worker.jobs import JobLink


class Host(Protocol):
    spec: FilterSpec
    jobs: JobLink

    def message_of(self, delivery: Delivery) -> Message[Any]: ...


current_host: ContextVar[Host | None] = ContextVar("duto_host", default=None)
current_batch: ContextVar[Sequence[Delivery]] = ContextVar("duto_batch", default=())
sent_within: ContextVar[set[Any] | None] = ContextVar("duto_sent_within", default=None)
"""The locators of the pipelines to whose outbox the call has written."""


class Call:
    """One call of a filter. It may be handed to other threads."""

    def __init__(self, host: Host | None, deliveries: Sequence[Delivery]) -> None:
        self._host = host if deliveries else None
        self._deliveries = deliveries

    @property
    def filter(self) -> str | None:
        """The filter's name."""
        return self._host.spec.name if self._host else None

    @cached_property
    def message(self) -> Message[Any] | None:
        """For a join, the message that was split. A batch has none."""
        if self._host is None or self._host.spec.batch is not None:
            return None
        return self._host.message_of(self._deliveries[0])

    @property
    def cancelled(self) -> bool:
        """Whether its job was cancelled, so that whatever the call gives will be discarded."""
        return self._host is not None and self._host.jobs.are_cancelled(self._deliveries)

    def progress(self, done: float, total: float | None = None) -> None:
        """Set what the status of its job shows. It is cheap to call often."""
        figures = _plain("done", done), None if total is None else _plain("total", total)
        if self._host is not None:
            self._host.jobs.report(jobs_among(self._deliveries), figures)


def current() -> Call:
    """The call that this code is in. Outside a filter, it is an inert one."""
    delivery = current_delivery.get()
    return Call(current_host.get(), current_batch.get() if delivery is None else [delivery])


def note_outbox(locator: object) -> None:
    if (senders := sent_within.get()) is not None:
        senders.add(locator)


def inherit(envelope: Envelope, *, trace: bool) -> None:
    """Give a message that a filter sends what the filter's outputs would have of its input."""
    if (delivery := current_delivery.get()) is not None:
        envelope.headers = delivery.envelope.headers
        if trace:
            envelope.trace = delivery.envelope.trace
            envelope.id = derived_id(envelope.id, envelope.trace, 0, "")
    elif batch := current_batch.get():
        shared = (batch[0].envelope.headers or {}).items()
        for other in batch:
            shared = {n: v for n, v in shared if (other.envelope.headers or {}).get(n) == v}.items()
        envelope.headers = dict(shared) or None


def _plain(name: str, figure: object) -> float:
    if not isinstance(figure, Real) or not math.isfinite(figure):
        raise UsageError(f"progress() takes a number as `{name}`, not {figure!r:.100}.")
    return int(figure) if isinstance(figure, Integral) else float(figure)
