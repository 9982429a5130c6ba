"""During a deploy, leaving a body that does not fit for runners with another annotation."""

import random
from collections.abc import Callable
from functools import partial
from hashlib import blake2b

from duto.brokers.interface import Queue
from duto.control.catalog import live_runners
from duto.model.records import Delivery, Write
from duto.runner.broker_thread import BrokerThread

REMEMBER_SECONDS = 3600
RETURN_SECONDS = (0.1, 0.5)
"""Drawn at random, so that no runner is always the first to claim it again."""

Decide = Callable[[float | None], None]
"""Takes the delay with which to put the message back, or `None` if no live runner can take it."""


class UnfitBodies:
    """For one filter. The named value `unfit/PIPE/MESSAGE/SHAPE` says that a shape refused it."""

    def __init__(self, pipe: str, shape: str, home: BrokerThread) -> None:
        self._pipe = pipe
        self._shape = shape
        self._home = home
        self._unasked: list[tuple[str, Decide]] = []
        self._is_asking = False

    def consider(self, delivery: Delivery, then: Decide) -> None:
        digest = blake2b(delivery.envelope.id.encode(), digest_size=10).hexdigest()
        self._unasked.append((f"unfit/{self._pipe}/{digest}/", then))
        self._ask()

    def _ask(self) -> None:
        if self._unasked and not self._is_asking:
            asked, self._unasked, self._is_asking = self._unasked, [], True
            prefixes = [prefix for prefix, _ in asked]
            self._home.call(partial(self._worth_leaving, prefixes), partial(self._decide, asked))

    def _worth_leaving(self, prefixes: list[str], broker: Queue) -> set[str]:
        shapes = {runner.shapes.get(self._pipe, self._shape) for runner in live_runners(broker)}
        if not (others := shapes - {self._shape}):
            return set()
        refusals = broker.values(prefixes)
        left = {p for p in prefixes if any(p + shape not in refusals for shape in others)}
        if new := [p + self._shape for p in left if p + self._shape not in refusals]:
            broker.write([Write(name, keep=REMEMBER_SECONDS) for name in new])
        return left

    def _decide(self, asked: list[tuple[str, Decide]], left: set[str]) -> None:
        for prefix, then in asked:
            then(random.uniform(*RETURN_SECONDS) if prefix in left else None)
        self._is_asking = False
        self._ask()
