"""A hop whose calls are OpenTelemetry spans."""

from typing import Any

from duto.model.bundle import one_by_one
from duto.model.plan import FilterSpec, Plan
from duto.model.records import Delivery
from duto.telemetry.spans import Processing, has_context, has_provider
from duto.worker.hop import Hop, SerialCaller
from duto.worker.outputs import Split
from duto.worker.results import Outcome


class TracedHop(Hop):
    """Libraries import OpenTelemetry unasked, so a call with nothing to trace gets no span."""

    def __init__(self, plan: Plan, spec: FilterSpec, code: Any) -> None:
        super().__init__(plan, spec, code)
        self._url = plan.url_of(spec.pipe)

    def serial_caller(self) -> SerialCaller:
        if has_provider():
            return self.call_one
        traced, plain = self.call_one, super().serial_caller()
        return lambda d: traced(d) if has_context(d.envelope) else plain(d)

    def call_one(self, delivery: Delivery) -> Outcome:
        if not _is_traced([delivery]):
            return super().call_one(delivery)
        with self._span([delivery]) as span:
            return _report(span, [super().call_one(delivery)])[0]

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.spec.batch is None or self.spec.seals or not _is_traced(deliveries):
            return super().call(deliveries)
        with self._span(deliveries) as span:
            return _report(span, super().call(deliveries))

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]:
        if not _is_traced(deliveries):
            return await super().call_async(deliveries)
        with self._span(deliveries) as span:
            return _report(span, await super().call_async(deliveries))

    def _split(self, delivery: Delivery) -> Split:
        # A span marks each output after the call, so they must not be packed before.
        return Split(self._router, delivery.envelope, self.jobs, packs=not _is_traced([delivery]))

    def _span(self, deliveries: list[Delivery]) -> Processing:
        return Processing(self.spec, self._url, [d.envelope for d in deliveries])


def _is_traced(deliveries: list[Delivery]) -> bool:
    return has_provider() or any(has_context(delivery.envelope) for delivery in deliveries)


def _report(span: Processing, outcomes: list[Outcome]) -> list[Outcome]:
    for outcome in outcomes:
        for output in one_by_one(outcome.outputs):
            span.gave(output.envelope)
        if outcome.failure and outcome.failure.verdict.is_failure:
            span.failed(outcome.failure.error, outcome.failure.kind)
    return outcomes
