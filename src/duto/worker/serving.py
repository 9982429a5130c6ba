"""The ways in which a worker takes chunks: one call after another, in threads, or in tasks."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from duto.loading import user_traceback
from duto.model.envelope import pack
from duto.system import clock
from duto.system.channel import Channel
from duto.system.exiting import exit_now
from duto.telemetry.logs import write_line
from duto.worker.caller import Caller
from duto.worker.hop import within_limits
from duto.worker.loop import thread_pool
from duto.worker.protocol import Chunk, Finished, Outcome, Progress


def serve(caller: Caller, channel: Channel, shared: Progress) -> None:
    """Return when the runner says stop, which it does only to an idle worker."""
    spec, loop = caller.hop.spec, caller.loop
    caller.on_await = shared.mark_async
    if spec.concurrency > 1:
        (_serve_in_tasks if spec.is_async else _serve_in_threads)(caller, channel)
        return
    # Between chunks, the filter's own tasks run.
    for chunk in _chunks(lambda: loop.wait(channel.next) if loop.exists else channel.next()):
        if spec.is_serial:
            channel.send(_run_serially(chunk, caller, shared))
        else:
            channel.send(_timed(chunk, clock.now(), caller.call(chunk.deliveries)))


def _chunks(receive: Callable[[], object]) -> Iterator[Chunk]:
    while isinstance(chunk := receive(), Chunk):
        yield chunk


def _run_serially(chunk: Chunk, caller: Caller, shared: Progress) -> Finished:
    is_async, call, new_context = caller.hop.spec.is_async, caller.hop.call_one, caller.context.copy
    started_at, progress, outcomes = shared.call_started_at, shared.progress, shared.outcomes
    now, room = clock.now, len(outcomes)
    count = used = 0
    outputs_left = chunk.max_outputs
    for delivery in chunk.deliveries:
        # The clock is read after the progress is marked. So past the deadline the runner can take
        # back all but the marked call, with no lock.
        start = now()
        if count and start > chunk.deadline:
            break
        started_at[0] = start
        outcome = caller.call([delivery])[0] if is_async else new_context().run(call, delivery)
        outcome.took = now() - start
        packed = pack(outcome)
        end = used + len(packed)
        if end > room:
            packed = within_limits(outcome, packed)
            return Finished(chunk.number, count + 1, bytes(outcomes[:used]) + packed)
        outcomes[used:end] = packed
        count, used = count + 1, end
        started_at[0] = 0.0
        progress[0] = count << 32 | used
        if outputs_left and (outputs_left := outputs_left - len(outcome.outputs)) <= 0:
            break
    return Finished(chunk.number, count, bytes(outcomes[:used]))


def _timed(chunk: Chunk, start: float, outcomes: list[Outcome]) -> Finished:
    took = clock.now() - start
    for outcome in outcomes:
        outcome.took = took
    packed = b"".join([within_limits(outcome, pack(outcome)) for outcome in outcomes])
    return Finished(chunk.number, len(outcomes), packed)


def die(error: BaseException) -> NoReturn:
    """A thread or task that ends with no outcome would leave its messages held for ever."""
    write_line(user_traceback(error))
    exit_now(1)


def _serve_in_threads(caller: Caller, channel: Channel) -> None:
    sending = threading.Lock()

    def run(chunk: Chunk) -> None:
        try:
            finished = _timed(chunk, clock.now(), caller.call(chunk.deliveries))
            with sending:
                channel.send(finished)
        except BaseException as error:
            die(error)

    def listen() -> None:
        for chunk in _chunks(channel.next):
            threads.submit(run, chunk)

    threads = thread_pool(caller.hop.spec.concurrency)
    caller.loop.wait(listen)  # A call may turn out to need the loop.
    threads.shutdown()


def _serve_in_tasks(caller: Caller, channel: Channel) -> None:
    loop = caller.loop.get()
    unsent: list[Finished] = []

    def flush() -> None:
        channel.send(*unsent)
        unsent.clear()

    async def run(chunk: Chunk) -> None:
        finished = _timed(chunk, clock.now(), await caller.hop.call_async(chunk.deliveries))
        if not unsent:
            loop.call_soon(flush)
        unsent.append(finished)

    def check(_: Any, error: BaseException | None) -> None:
        if error is not None:
            die(error)

    def listen() -> None:
        for chunk in _chunks(channel.next):
            job = partial(run, chunk)
            loop.call_soon_threadsafe(caller.loop.start, job, caller.context.copy(), check)

    caller.loop.wait(listen)
