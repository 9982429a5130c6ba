"""The ways in which a worker takes lots: one call after another, in threads, or in tasks."""

import inspect
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from duto import clock
from duto.brokers.records import Delivery
from duto.system.channel import Channel
from duto.worker.hop import Hop, pack_outcome
from duto.worker.protocol import Finished, Lot, Outcome, Slate


class Caller:
    """Builds a filter and calls it from plain code, with one event loop for its whole life."""

    def __init__(self, build: Callable[[], Hop], *, is_async: bool) -> None:
        self._loop: Any = None
        if is_async:
            # Inside the loop, where async clients expect to be created.
            async def build_in_loop() -> Hop:
                return build()

            self.hop: Hop = self.run(build_in_loop())
        else:
            self.hop = build()

    def run(self, awaitable: Any) -> Any:
        import asyncio  # Slow to import, and most workers never need it.

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
        return self._loop.run_until_complete(awaitable)

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.hop.spec.is_async:
            outcomes: list[Outcome] = self.run(self.hop.call_async(deliveries))
            return outcomes
        return self.hop.call(deliveries)

    def close(self) -> None:
        try:
            if inspect.isawaitable(closing := self.hop.close()):
                self.run(closing)
        finally:
            if self._loop is not None:
                self._loop.close()


def serve(caller: Caller, channel: Channel, slate: Slate) -> None:
    """Return when the runner says stop, which it does only to an idle worker."""
    spec = caller.hop.spec
    if spec.is_serial:
        call = (lambda d: caller.call([d])[0]) if spec.is_async else caller.hop.call_one
        for lot in _lots(channel):
            channel.send(_run_serially(lot, call, slate))
    elif spec.concurrency == 1:
        for lot in _lots(channel):
            channel.send(_timed(lot, clock.now(), caller.call(lot.deliveries)))
    elif spec.is_async:
        caller.run(_serve_in_tasks(caller.hop, channel))
    else:
        _serve_in_threads(caller.hop, channel)


def _lots(channel: Channel) -> Iterator[Lot]:
    while isinstance(lot := channel.next(), Lot):
        yield lot


def _run_serially(lot: Lot, call: Callable[[Delivery], Outcome], slate: Slate) -> Finished:
    started_at, progress, outcomes = slate.call_started_at, slate.progress, slate.outcomes
    now, room = clock.now, len(outcomes)
    count = used = 0
    for delivery in lot.deliveries:
        # The clock is read after the progress is marked. So past the deadline the runner can take
        # back all but the marked call, with no lock.
        start = now()
        if count and start > lot.deadline:
            break
        started_at[0] = start
        outcome = call(delivery)
        outcome.took = now() - start
        packed = pack_outcome(outcome)
        end = used + len(packed)
        if end > room:
            return Finished(lot.number, count + 1, bytes(outcomes[:used]) + packed)
        outcomes[used:end] = packed
        count, used = count + 1, end
        started_at[0] = 0.0
        progress[0] = count << 32 | used
    return Finished(lot.number, count, bytes(outcomes[:used]))


def _timed(lot: Lot, start: float, outcomes: list[Outcome]) -> Finished:
    took = clock.now() - start
    for outcome in outcomes:
        outcome.took = took
    return Finished(lot.number, len(outcomes), b"".join(map(pack_outcome, outcomes)))


def _die_if_failed(call: Any) -> None:
    """A thread or task that ends with no outcome would leave its messages held for ever."""
    try:
        call.result()
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _serve_in_threads(hop: Hop, channel: Channel) -> None:
    from concurrent.futures import ThreadPoolExecutor

    sending = threading.Lock()

    def run(lot: Lot) -> None:
        finished = _timed(lot, clock.now(), hop.call(lot.deliveries))
        with sending:
            channel.send(finished)

    with ThreadPoolExecutor(hop.spec.concurrency) as threads:
        for lot in _lots(channel):
            threads.submit(run, lot).add_done_callback(_die_if_failed)


async def _serve_in_tasks(hop: Hop, channel: Channel) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    unsent: list[Finished] = []

    def flush() -> None:
        channel.send(*unsent)
        unsent.clear()

    async def run(lot: Lot) -> None:
        finished = _timed(lot, clock.now(), await hop.call_async(lot.deliveries))
        if not unsent:
            loop.call_soon(flush)
        unsent.append(finished)

    running = set()  # The loop itself holds tasks only weakly.

    def start(lot: Lot) -> None:
        task = loop.create_task(run(lot))
        running.add(task)
        task.add_done_callback(running.discard)
        task.add_done_callback(_die_if_failed)

    def listen() -> None:
        for lot in _lots(channel):
            loop.call_soon_threadsafe(start, lot)

    await asyncio.to_thread(listen)
