"""The ways in which a worker takes chunks: one call after another, in threads, or in tasks."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NoReturn

from duto.loading import user_traceback
from duto.model.bundle import Bundle, count_of
from duto.model.policy import Verdict
from duto.model.records import Claimed, Delivery, deliveries
from duto.system import clock
from duto.system.channel import Channel
from duto.system.exiting import exit_now
from duto.telemetry.logs import write_line
from duto.worker.caller import Caller
from duto.worker.loop import thread_pool
from duto.worker.outputs import within_limits
from duto.worker.protocol import Chunk
from duto.worker.results import IS_OUTCOME, Finished, Outcome, Progress, finished


def serve(caller: Caller, channel: Channel, shared: Progress) -> object:
    """Give what the runner says next that is no chunk, which it does only to an idle worker."""
    spec, loop = caller.hop.spec, caller.loop
    caller.on_await = shared.mark_async
    if spec.concurrency > 1:
        chunks = _Chunks(caller, channel.next)
        (_serve_in_tasks if spec.is_async else _serve_in_threads)(caller, channel, chunks)
        return chunks.last
    # Between chunks, the filter's own tasks run.
    chunks = _Chunks(caller, lambda: loop.wait(channel.next) if loop.exists else channel.next())
    for chunk in chunks:
        if spec.is_serial:
            result = _run_serially(chunk, caller, shared)
        else:
            result = _timed(chunk, clock.now(), caller.call(deliveries(chunk.messages)))
        _send(caller, channel, result)
    return chunks.last


class _Chunks:
    def __init__(self, caller: Caller, receive: Callable[[], object]) -> None:
        self.last: object = None
        self._hop = caller.hop
        self._receive = receive

    def __iter__(self) -> Iterator[Chunk]:
        while isinstance(chunk := self._receive(), Chunk):
            self._hop.follow_jobs_into(chunk.read_elsewhere)
            yield chunk
        self.last = chunk


def _send(caller: Caller, channel: Channel, *results: Finished) -> None:
    caller.hop.jobs.flush()  # So that a job's last progress is in before its end.
    channel.send(*results)


def _run_serially(chunk: Chunk, caller: Caller, shared: Progress) -> Finished:
    hop, new_context, now = caller.hop, caller.context.copy, clock.now
    call = (lambda each: caller.call([each])[0]) if hop.spec.is_async else hop.serial_caller()
    started_at, progress = shared.call_started_at, shared.count
    sizes, took, packed = shared.sizes, shared.took, shared.packed
    room, deadline = len(packed), chunk.deadline
    count = used = outcomes = surplus = 0
    for delivery in _one_bundle_at_a_time(chunk.messages):
        # The clock is read after the progress is marked. So past the deadline the runner can take
        # back all but the marked call, with no lock.
        if (start := now()) > deadline and count:
            break
        started_at[0] = start
        result = new_context().run(call, delivery)
        took[count] = seconds = now() - start
        if isinstance(result, bytes):
            sizes[count] = size = len(result)
        else:
            result.took = seconds
            surplus += count_of(result.outputs) - 1
            may_hold = result.failure and result.failure.verdict in (Verdict.PAUSE, Verdict.OUTAGE)
            if may_hold or 0 < chunk.max_outputs <= count + 1 + surplus:
                deadline = 0.0
            size = len(result := within_limits(result))
            sizes[count] = size + IS_OUTCOME
            # Each change between the two kinds of result costs the runner more than a few save.
            # Only this branch keeps to `max_outputs`, which plain calls alone cannot pass.
            outcomes += 1
            is_mixed = outcomes > 2 + count // 16 or (surplus > 0 and chunk.max_outputs > 0)
            if is_mixed and not hop.spec.is_async:
                call = hop.call_one
        if (end := used + size) > room:
            return shared.read(chunk.number, result)
        packed[used:end] = result
        used = end
        started_at[0] = 0.0
        progress[0] = count = count + 1
    return shared.read(chunk.number)


def _one_bundle_at_a_time(messages: Claimed) -> Iterator[Delivery]:
    """So that they are still in the processor's cache when they are used."""
    return chain.from_iterable(deliveries([m]) if isinstance(m, Bundle) else [m] for m in messages)


def _timed(chunk: Chunk, start: float, outcomes: list[Outcome]) -> Finished:
    took = clock.now() - start
    for outcome in outcomes:
        outcome.took = took
    return finished(chunk.number, list(map(within_limits, outcomes)))


def die(error: BaseException) -> NoReturn:
    """A thread or task that ends with no outcome would leave its messages held for ever."""
    write_line(user_traceback(error))
    exit_now(1)


def _serve_in_threads(caller: Caller, channel: Channel, chunks: _Chunks) -> None:
    def run(chunk: Chunk) -> None:
        try:
            result = _timed(chunk, clock.now(), caller.call(deliveries(chunk.messages)))
            _send(caller, channel, result)
        except BaseException as error:
            die(error)

    def listen() -> None:
        for chunk in chunks:
            threads.submit(run, chunk)

    threads = thread_pool(caller.hop.spec.concurrency)
    caller.loop.wait(listen)  # A call may turn out to need the loop.
    threads.shutdown()


def _serve_in_tasks(caller: Caller, channel: Channel, chunks: _Chunks) -> None:
    loop = caller.loop.get()
    unsent: list[Finished] = []

    def flush() -> None:
        _send(caller, channel, *unsent)
        unsent.clear()

    async def run(chunk: Chunk) -> None:
        result = _timed(chunk, clock.now(), await caller.hop.call_async(deliveries(chunk.messages)))
        if not unsent:
            loop.call_soon(flush)
        unsent.append(result)

    def check(_: Any, error: BaseException | None) -> None:
        if error is not None:
            die(error)

    def listen() -> None:
        for chunk in chunks:
            job = partial(run, chunk)
            loop.call_soon_threadsafe(caller.loop.start, job, caller.context.copy(), check)

    caller.loop.wait(listen)
