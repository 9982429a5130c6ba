"""Building the layers around a filter's calls. Only a pipeline that has some imports this."""

import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from duto.control import locator
from duto.control.locator import Locator
from duto.loading import attachments
from duto.model.plan import Plan
from duto.model.records import Delivery
from duto.worker.around import Around
from duto.worker.current import sent_within
from duto.worker.layers import Layer
from duto.worker.results import Outcome

if TYPE_CHECKING:
    from duto.control.relay import Relay
    from duto.database.base import Database
    from duto.worker.hop import Hop

_relays: weakref.WeakKeyDictionary[Locator, "Relay"] = weakref.WeakKeyDictionary()


def prepare(plan: Plan) -> None:
    """Before the filter is built, since its `__init__` may use Django or send."""
    assert plan.attachments is not None
    if plan.attachments.uses_django:
        from duto.database.on_django import set_up

        set_up()
    if plan.attachments.is_sandboxed and not plan.attachments.is_in_test:
        locator.sandboxed[plan.name, plan.declared_url] = plan.url


def database_in(plan: Plan) -> "Database":
    from duto.database import database_of

    assert plan.attachments is not None
    found: Database = attachments.load(plan).database or database_of(plan.attachments.database)
    return found


def surround(hop: "Hop", bare: Layer, plan: Plan, *, is_worker: bool) -> Layer:
    """Outside a worker and a test, as in `duto try`, a transaction is rolled back."""
    assert plan.attachments is not None
    layer = bare
    if hop.spec.transaction:
        from duto.worker.transactional import Transactional

        commits = is_worker or plan.attachments.is_in_test
        options = {"keeps_receipts": is_worker, "commits": commits}
        layer = Transactional(hop, layer, plan, database_in(plan), **options)
    for hook in reversed(attachments.load(plan).hooks):
        layer = Around(hop, layer, hook)
    if plan.attachments.uses_django and is_worker:
        from duto.worker.django_requests import LikeRequest

        layer = LikeRequest(layer, hop.spec.concurrency)
    if is_worker and (plan.attachments.database or plan.attachments.is_sandboxed):
        layer = _Relaying(layer)
    return layer


class _Relaying(NamedTuple):
    """Relays what a call has sent in a transaction, so that a drain cannot end without it."""

    inner: Layer

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        sent_within.set(senders := set[Any]())
        outcomes = self.inner.call(deliveries)
        if senders:
            _relay(senders)
        return outcomes

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]:
        import asyncio

        sent_within.set(senders := set[Any]())
        outcomes = await self.inner.call_async(deliveries)
        if senders:
            await asyncio.to_thread(_relay, senders)
        return outcomes


def _relay(senders: set[Locator]) -> None:
    from duto.control.relay import Relay

    for sender in [*senders]:
        with suppress(Exception):  # The runner's own relay tries again, and reports it.
            if sender.sandbox:
                sender.uncommitted.collect(delete=True)
            elif sender.database is not None:
                if sender not in _relays:
                    _relays[sender] = Relay(sender, sender.database)
                _relays[sender].deliver()
