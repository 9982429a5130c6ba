"""One call of a filter: from delivered messages to their outcomes."""

import inspect
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from operator import itemgetter
from types import CoroutineType, GeneratorType
from typing import Any, NamedTuple

from duto.blobs import MissingBlob
from duto.codecs import BodyError
from duto.errors import UsageError
from duto.loading.signatures import Parameter, Signature
from duto.model.bundle import MAX_MEMBER_BYTES
from duto.model.envelope import Envelope, Outgoing, derived_id, pack
from duto.model.jobs import job_of
from duto.model.message import Message, delivered
from duto.model.plan import FilterSpec, Plan
from duto.model.policy import Failure, Verdict
from duto.model.records import Delivery
from duto.system import forks
from duto.telemetry.logs import current_delivery
from duto.worker.collecting import open_batch, seal
from duto.worker.current import current_batch
from duto.worker.failures import Refused, failure_of
from duto.worker.jobs import JobLink
from duto.worker.layers import Layer, current_db, last_error
from duto.worker.loop import EventLoop, Job
from duto.worker.outputs import Split, route
from duto.worker.results import Outcome
from duto.worker.routing import Router
from duto.worker.sources import SourceRouter

SerialCaller = Callable[[Delivery], bytes | Outcome]

_SHARED_VERDICTS = (Verdict.DEFER, Verdict.PAUSE, Verdict.OUTAGE)
"""From a batch, these are true of each of its messages."""


def timeout_error(spec: FilterSpec) -> str:
    return f"Timeout: the call overran timeout={spec.timeout:g} s"


# Cached, since asking an abstract class would slow every hop.
_is_async: Callable[[type], bool] = lru_cache(256)(
    lambda kind: issubclass(kind, Awaitable | AsyncGenerator)
)
_is_ordinary: Callable[[type], bool] = lru_cache(256)(
    lambda kind: not issubclass(kind, Awaitable | AsyncGenerator | GeneratorType | Message)
)


class Hop:
    run_in_loop: Callable[[Job[list[Outcome]]], list[Outcome]]
    """Set by the caller, for a filter whose decorator hides that it is async."""
    loop: EventLoop
    """Set by the caller."""
    interrupts: tuple[type[BaseException], ...] = (KeyboardInterrupt,)
    """What may come from the user's keyboard, and so is no failure of the call."""

    def __init__(self, plan: Plan, spec: FilterSpec, code: Any) -> None:
        self.spec = spec
        self.jobs = JobLink()
        self._pid = os.getpid()
        self._plan = plan
        self._layer: Layer | None = None
        if plan.attachments is not None:
            from duto.worker.attaching import prepare

            prepare(plan)
        self._signature = Signature.in_plan(plan, spec, code)
        self._input = self._signature.input
        self._router = (
            SourceRouter(plan, spec, self._input.decode) if spec.source else Router(plan, spec)
        )
        self._instance: Any = code() if isinstance(code, type) and not spec.seals else None
        self._function = code if self._instance is None else self._instance.process
        has_plain_calls = self._router.has_plain_outputs and not (spec.of or spec.collects)
        self._call_serially = self._plain_caller() if has_plain_calls else self.call_one

    def attach(self, *, is_worker: bool) -> None:
        """Put the pipeline's hooks, its transaction and Django's clean-up around the calls."""
        if self._plan.attachments is None or self.spec.seals:
            return
        from duto.worker import attaching

        if getattr(type(self._instance), "is_upkeep", False):
            self._instance.start(self._plan, attaching.database_in(self._plan))
            return
        bare = _Bare(self._call_bare, self._call_async_bare)
        if (layer := attaching.surround(self, bare, self._plan, is_worker=is_worker)) is not bare:
            self._layer, self._call_serially = layer, self.call_one
        if self.spec.transaction:
            # A receipt holds whole bodies, since a sweep may take the blobs of a hop that crashed.
            self._offload = self._router.with_blobs
            self._router.with_blobs = lambda outputs: outputs  # type: ignore[method-assign]
        if self._signature.takes_db:
            function = self._function
            self._function = lambda *arguments: function(*arguments, db=current_db.get())

    def with_blobs(self, outcome: Outcome) -> Outcome:
        """For a filter with a transaction, once that has committed."""
        try:
            outcome.outputs = self._offload(outcome.outputs)
        except Exception as error:
            return self._failed(error)
        return outcome

    def failed_together(self, deliveries: list[Delivery], error: BaseException) -> list[Outcome]:
        """For an error that came of a call as a whole."""
        return [_shared(self._failed(error), len(deliveries))] * len(deliveries)

    def dropped(self, deliveries: list[Delivery]) -> list[Outcome]:
        """As if the call had given nothing."""
        try:
            return [self._outcome(delivery, None) for delivery in deliveries]
        except Exception as error:
            return self.failed_together(deliveries, error)

    def close(self) -> Any:
        """What the filter's own `close` gives, which may need awaiting."""
        return self._instance.close() if hasattr(self._instance, "close") else None

    @property
    def is_in_django_test(self) -> bool:
        wanted = self._plan.attachments
        return wanted is not None and wanted.uses_django and wanted.is_in_test

    def follow_jobs_into(self, pipes: list[str]) -> None:
        self._router.read_elsewhere = pipes

    def message_of(self, delivery: Delivery) -> Message[Any]:
        """With a body of its own, since the call may have changed the one that it was given."""
        if self.spec.source or self.spec.collects:
            body = self._arguments(delivery)[0] if self.spec.collects else None
            return delivered(delivery.envelope, body, delivery.attempts + 1)
        parameter = self._signature.split_input if self.spec.of else self._input
        message: Message[Any] = self._value(
            parameter._replace(wants_message=True), delivery.envelope, delivery
        )
        return message

    def serial_caller(self) -> SerialCaller:
        """For the calls of one chunk."""
        return self._call_serially

    def call_one(self, delivery: Delivery) -> Outcome:
        current_delivery.set(delivery)
        if self._layer is not None:
            return self._layer.call([delivery])[0]
        try:
            return self._finish(delivery, self._function(*self._arguments(delivery)))
        except BaseException as error:
            return self._failed(error)

    def _plain_caller(self) -> SerialCaller:
        """As `call_one`, but a plain call gives just its packed output, or no bytes for none.

        This is most of what a trivial hop costs, so all that it needs is looked up beforehand.
        """
        function, note_delivery = self._function, current_delivery.set
        decode = self._input.decode.__call__
        [pipe] = self.spec.to or [""]
        encode = self._router.encoders.get(pipe)
        wants_message = self._input.wants_message

        def call(delivery: Delivery) -> bytes | Outcome:
            source = delivery.envelope
            if delivery.attempts or source.groups or source.dedupe or source.blob:
                return self.call_one(delivery)
            note_delivery(delivery)
            try:
                try:
                    value = decode(source.body, source.content_type, source.hint)
                except BodyError as error:
                    raise Refused(error) from None
                result = function(delivered(source, value) if wants_message else value)
                if forks.is_child or not (type(result) is str or _is_ordinary(type(result))):
                    return self._finish(delivery, result)
                if result is None:
                    return b""
                if encode is None:
                    return self._outcome(delivery, result)
                try:
                    body, content_type, hint = encode(result)
                except UsageError as error:
                    raise Refused(error) from None
                output = Envelope(
                    derived_id(source.id, source.trace, 0, pipe), source.trace, body, content_type,
                    0.0, source.priority, source.key, source.headers,
                )  # fmt: skip
                output.hint = hint
                if len(body) < MAX_MEMBER_BYTES > len(packed := pack(output)):
                    return packed
                return self._router.seal(source, [Outgoing(pipe, output)])
            except BaseException as error:
                return self._failed(error)

        return call

    def _finish(self, delivery: Delivery, result: Any) -> Outcome:
        if _is_async(type(result)):
            return self.run_in_loop(partial(self._await, [delivery], None, result))[0]
        return self._outcome(delivery, result)

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.spec.batch is None:
            return [self.call_one(deliveries[0])]
        if self.spec.seals:
            return seal(deliveries, self._input, self._router, self.spec.to[0], self._failed)
        if self._layer is not None:
            current_batch.set(deliveries)
            return self._layer.call(deliveries)
        return self._call_bare(deliveries)

    def _call_bare(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.spec.batch is None:
            try:
                result = self._function(*self._arguments(deliveries[0]))
                return [self._finish(deliveries[0], result)]
            except BaseException as error:
                return [self._failed(error)]
        batch = _Batch(self, deliveries)
        try:
            results = self._function(batch.values) if batch.values else []
            if _is_async(type(results)):
                return self.run_in_loop(partial(self._await, deliveries, batch, results))
            return batch.finish(results)
        except BaseException as error:
            return batch.fail(self._failed(error))

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self._layer is None:
            return await self._call_async_bare(deliveries)
        if self.spec.batch is None:
            current_delivery.set(deliveries[0])
        else:
            current_batch.set(deliveries)
        return await self._layer.call_async(deliveries)

    async def _call_async_bare(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.spec.batch is None:
            current_delivery.set(deliveries[0])
            try:
                result = self._function(*self._arguments(deliveries[0]))
            except BaseException as error:
                return [self._failed(error)]
            return await self._await(deliveries, None, result)
        batch = _Batch(self, deliveries)
        try:
            results = self._function(batch.values) if batch.values else []
        except BaseException as error:
            return batch.fail(self._failed(error))
        return await self._await(deliveries, batch, results)

    async def _await(
        self, deliveries: list[Delivery], batch: "_Batch | None", result: Any
    ) -> list[Outcome]:
        import asyncio  # Slow to import, and most workers never need it.

        limit = asyncio.timeout(self.spec.timeout)
        try:
            async with limit:
                if job_of(deliveries[0].envelope) is None:
                    return await self._outcomes(deliveries[0], batch, result)
                with self.jobs.cancelling(asyncio.current_task(), deliveries):
                    return await self._outcomes(deliveries[0], batch, result)
        except BaseException as error:
            if limit.expired():
                failure = Failure(Verdict.RETRY, timeout_error(self.spec), kind="timeout")
                outcome = Outcome([], failure=failure)
            else:
                outcome = self._failed(error)
                is_shared = self.spec.concurrency > 1 and not deliveries[0].alone
                if is_shared and outcome.failure and type(error) is asyncio.CancelledError:
                    # Another call may have done it.
                    outcome.failure.verdict = Verdict.CULPRIT_UNKNOWN
            return [outcome] if batch is None else batch.fail(outcome)

    async def _outcomes(
        self, first: Delivery, batch: "_Batch | None", result: Any
    ) -> list[Outcome]:
        if inspect.isawaitable(result):
            result = await result
        while type(result) is CoroutineType:  # An async wrapper that does not await.
            result = await result
        if batch is not None:
            return batch.finish(result)
        if isinstance(result, AsyncGenerator):
            return [await self._split_async(first, result)]
        return [self._outcome(first, result)]

    def _split(self, delivery: Delivery) -> Split:
        return Split(self._router, delivery.envelope, self.jobs, packs=True)

    async def _split_async(self, delivery: Delivery, values: AsyncGenerator[Any, Any]) -> Outcome:
        split = self._split(delivery)
        try:
            async for value in values:
                split.add(value)
        finally:
            await values.aclose()
        forks.end_if_forked_from(self._pid)
        return split.outcome()

    def _arguments(self, delivery: Delivery) -> tuple[Any, ...]:
        signature = self._signature
        if self.spec.source and isinstance(self._router, SourceRouter):
            tick = self._router.begin(delivery)
            return (tick,) if signature.takes_tick else ()
        if self.spec.collects:
            return (open_batch(delivery, signature.input, self._router),)
        if self.spec.of is None:
            return (self._value(signature.input, delivery.envelope, delivery),)
        if delivery.parts is None:
            raise Refused(
                "The message reached a join with no group: its group was discarded, or it did not "
                f"come of a message in {self.spec.of!r}. Send the original there."
            )
        by_path = [
            (
                part.groups[0].path if part.groups else b"",
                self._value(signature.input, part, delivery),
            )
            for part in delivery.each_part()
        ]
        parts = [value for _, value in sorted(by_path, key=itemgetter(0))]
        if signature.original is None:
            return (parts,)
        return parts, self._value(signature.original, delivery.envelope, delivery)

    def _value(self, parameter: Parameter, envelope: Envelope, delivery: Delivery) -> Any:
        try:
            if envelope.blob is not None:
                envelope = self._router.with_body(envelope)
            body = parameter.decode(envelope.body, envelope.content_type, envelope.hint)
        except (BodyError, MissingBlob) as error:
            raise Refused(error) from None
        return delivered(envelope, body, delivery.attempts + 1) if parameter.wants_message else body

    def _outcome(self, delivery: Delivery, result: Any) -> Outcome:
        source = delivery.envelope
        if type(result) is GeneratorType:
            split = self._split(delivery)
            for value in result:
                split.add(value)
            forks.end_if_forked_from(self._pid)
            return split.outcome()
        if forks.is_child:
            forks.end_if_forked_from(self._pid)
        outputs: list[Outgoing] = []
        if result is not None:
            route(self._router, source, result, outputs)
        return self._router.seal(source, outputs)

    def _failed(self, error: BaseException) -> Outcome:
        forks.end_if_forked_from(self._pid, error)
        if issubclass(type(error), self.interrupts):
            raise error
        if self._layer is not None:
            last_error.set(error)
        return Outcome([], failure=failure_of(error, self.spec))


class _Bare(NamedTuple):
    call: Callable[[list[Delivery]], list[Outcome]]
    call_async: Callable[[list[Delivery]], Coroutine[Any, Any, list[Outcome]]]


def _shared(outcome: Outcome, messages: int) -> Outcome:
    if outcome.failure and messages > 1 and outcome.failure.verdict not in _SHARED_VERDICTS:
        outcome.failure.verdict = Verdict.CULPRIT_UNKNOWN
    return outcome


class _Batch:
    """A batch call's messages. One that does not fit the annotation fails without the others."""

    def __init__(self, hop: Hop, deliveries: list[Delivery]) -> None:
        current_batch.set(deliveries)
        self._hop = hop
        self._outcomes: dict[int, Outcome] = {}
        self._passed: dict[int, Delivery] = {}
        self.values: list[Any] = []
        for index, delivery in enumerate(deliveries):
            try:
                self.values += hop._arguments(delivery)
                self._passed[index] = delivery
            except BaseException as error:
                self._outcomes[index] = hop._failed(error)

    def finish(self, results: Any) -> list[Outcome]:
        forks.end_if_forked_from(self._hop._pid)
        count = len(self._passed)
        if results is None and not self._hop.spec.to:
            results = [None] * count
        if not isinstance(results, list | tuple) or len(results) != count:
            gave = len(results) if isinstance(results, list | tuple) else type(results).__name__
            raise Refused(
                "A batch filter must return a list of the same length as its input, with None "
                f"for a message that it drops. Given {count}, it returned {gave}."
            )
        for (index, delivery), result in zip(self._passed.items(), results, strict=True):
            try:
                if isinstance(result, BaseException):
                    self._outcomes[index] = self._hop._failed(result)
                else:
                    self._outcomes[index] = self._hop._outcome(delivery, result)
            except Exception as error:
                self._outcomes[index] = self._hop._failed(error)
        return self._in_order()

    def fail(self, outcome: Outcome) -> list[Outcome]:
        self._outcomes |= dict.fromkeys(self._passed, _shared(outcome, len(self._passed)))
        return self._in_order()

    def _in_order(self) -> list[Outcome]:
        return [outcome for _, outcome in sorted(self._outcomes.items())]
