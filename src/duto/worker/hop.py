"""One call of a filter: from delivered messages to their outcomes."""

import inspect
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import lru_cache, partial
from types import CoroutineType, GeneratorType
from typing import Any

from duto.blobs import MissingBlob
from duto.codecs import BodyError
from duto.errors import UsageError
from duto.loading.signatures import Parameter, Signature
from duto.model.envelope import MIB, Envelope, Outgoing, pack
from duto.model.message import delivered
from duto.model.plan import FilterSpec, Plan
from duto.model.policy import Failure, Verdict
from duto.model.records import Delivery
from duto.system import forks
from duto.telemetry.logs import current_trace
from duto.worker.failures import Refused, failure_of
from duto.worker.loop import Job
from duto.worker.protocol import Outcome
from duto.worker.routing import Router

MAX_OUTPUTS = 1_000_000
MAX_OUTPUT_BYTES = 512 * MIB
MAX_SETTINGS_BYTES = 180 * MIB
"""Of all but the bodies. PostgreSQL is sent ids and keys as JSON, of at most 256 MiB."""


def timeout_error(spec: FilterSpec) -> str:
    return f"Timeout: the call overran timeout={spec.timeout:g} s"


def within_limits(outcome: Outcome, packed: bytes) -> bytes:
    """A hop is one commit, so one that no commit could carry is refused."""
    if len(packed) <= MAX_SETTINGS_BYTES:
        return packed
    bodies = sum(len(output.envelope.body) for output in outcome.outputs)
    if len(packed) <= min(MAX_OUTPUT_BYTES, bodies + MAX_SETTINGS_BYTES):
        return packed
    return pack(Outcome([], outcome.took, Failure(Verdict.REJECT, _too_much())))


def _too_much() -> str:
    return (
        f"One call gave over {MAX_OUTPUTS:,} messages, {MAX_OUTPUT_BYTES // MIB:,} MiB in all, or "
        f"{MAX_SETTINGS_BYTES // MIB:,} MiB of ids, keys and headers. Split the work in two stages."
    )


# Cached, since asking an abstract class would slow every hop.
_is_async: Callable[[type], bool] = lru_cache(256)(
    lambda kind: issubclass(kind, Awaitable | AsyncGenerator)
)


class Hop:
    run_in_loop: Callable[[Job[list[Outcome]]], list[Outcome]]
    """Set by the caller, for a filter whose decorator hides that it is async."""
    interrupts: tuple[type[BaseException], ...] = (KeyboardInterrupt,)
    """What may come from the user's keyboard, and so is no failure of the call."""

    def __init__(self, plan: Plan, spec: FilterSpec, code: Any) -> None:
        self.spec = spec
        self._pid = os.getpid()
        self._signature = Signature.in_plan(plan, spec, code)
        self._router = Router(plan, spec)
        self._instance: Any = code() if isinstance(code, type) else None
        self._function = code if self._instance is None else self._instance.process

    def close(self) -> Any:
        """What the filter's own `close` gives, which may need awaiting."""
        return self._instance.close() if hasattr(self._instance, "close") else None

    def call_one(self, delivery: Delivery) -> Outcome:
        current_trace.set(delivery.envelope.trace)
        try:
            if self.spec.of is None:  # The commonest hop, spared a call.
                value = self._value(self._signature.input, delivery.envelope, delivery)
                result = self._function(value)
            else:
                result = self._function(*self._arguments(delivery))
            if _is_async(type(result)):
                return self.run_in_loop(partial(self._await, [delivery], None, result))[0]
            return self._outcome(delivery, result)
        except BaseException as error:
            return self._failed(error)

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.spec.batch is None:
            return [self.call_one(deliveries[0])]
        batch = _Batch(self, deliveries)
        try:
            results = self._function(batch.values) if batch.values else []
            if _is_async(type(results)):
                return self.run_in_loop(partial(self._await, deliveries, batch, results))
            return batch.finish(results)
        except BaseException as error:
            return batch.fail(self._failed(error))

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.spec.batch is None:
            current_trace.set(deliveries[0].envelope.trace)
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
                if inspect.isawaitable(result):
                    result = await result
                while type(result) is CoroutineType:  # An async wrapper that does not await.
                    result = await result
                if batch is not None:
                    return batch.finish(result)
                if isinstance(result, AsyncGenerator):
                    return [await self._split_async(deliveries[0], result)]
                return [self._outcome(deliveries[0], result)]
        except BaseException as error:
            if limit.expired():
                failure = Failure(Verdict.RETRY, timeout_error(self.spec), kind="timeout")
                outcome = Outcome([], failure=failure)
            else:
                outcome = self._failed(error)
                is_shared = self.spec.concurrency > 1 and not deliveries[0].alone
                if is_shared and outcome.failure and type(error) is asyncio.CancelledError:
                    outcome.failure.verdict = (
                        Verdict.CULPRIT_UNKNOWN
                    )  # Another call may have done it.
            return [outcome] if batch is None else batch.fail(outcome)

    async def _split_async(self, delivery: Delivery, values: AsyncGenerator[Any, Any]) -> Outcome:
        split = _Split(self._router, delivery.envelope)
        try:
            async for value in values:
                split.add(value)
        finally:
            await values.aclose()
        forks.end_if_forked_from(self._pid)
        return split.outcome()

    def _arguments(self, delivery: Delivery) -> tuple[Any, ...]:
        signature = self._signature
        if self.spec.of is None:
            return (self._value(signature.input, delivery.envelope, delivery),)
        if delivery.parts is None:
            raise Refused(
                "The message reached a join with no group: its group was discarded, or it did not "
                f"come of a message in {self.spec.of!r}. Send the original there."
            )
        parts = [self._value(signature.input, part, delivery) for part in delivery.parts]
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
            split = _Split(self._router, source)
            for value in result:
                split.add(value)
            forks.end_if_forked_from(self._pid)
            return split.outcome()
        if forks.is_child:
            forks.end_if_forked_from(self._pid)
        outputs: list[Outgoing] = []
        if result is not None:
            _route(self._router, source, result, outputs)
        return Outcome(self._router.seal(source, outputs))

    def _failed(self, error: BaseException) -> Outcome:
        forks.end_if_forked_from(self._pid, error)
        if issubclass(type(error), self.interrupts):
            raise error
        return Outcome([], failure=failure_of(error))


def _route(router: Router, source: Envelope, value: Any, outputs: list[Outgoing]) -> None:
    if type(value) is CoroutineType:
        value.close()
        raise Refused("One of the filter's outputs is a coroutine. Await it first.")
    try:
        router.add(source, value, outputs)
    except UsageError as error:
        raise Refused(error) from None


class _Split:
    """The outputs of a generator, which must end before they exhaust the memory."""

    def __init__(self, router: Router, source: Envelope) -> None:
        self._router = router
        self._source = source
        self._outputs: list[Outgoing] = []
        self._bytes = 0

    def add(self, value: Any) -> None:
        before = len(self._outputs)
        _route(self._router, self._source, value, self._outputs)
        self._bytes += sum(len(output.envelope.body) for output in self._outputs[before:])
        if len(self._outputs) > MAX_OUTPUTS or self._bytes > MAX_OUTPUT_BYTES:
            raise Refused(_too_much())

    def outcome(self) -> Outcome:
        return Outcome(self._router.seal(self._source, self._outputs))


class _Batch:
    """A batch call's messages. One that does not fit the annotation fails without the others."""

    def __init__(self, hop: Hop, deliveries: list[Delivery]) -> None:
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
        failure = outcome.failure
        if failure and len(self._passed) > 1 and failure.verdict is not Verdict.DEFER:
            failure.verdict = Verdict.CULPRIT_UNKNOWN
        self._outcomes |= dict.fromkeys(self._passed, outcome)
        return self._in_order()

    def _in_order(self) -> list[Outcome]:
        return [outcome for _, outcome in sorted(self._outcomes.items())]
