"""A hop whose calls are OpenTelemetry spans."""

from typing import Any

from duto.model.bundle import one_by_one
from duto.model.plan import FilterSpec, Plan
from duto.model.policy import Verdict
from duto.model.records import Delivery
from duto.telemetry.spans import Processing
from duto.worker.hop import Hop
from duto.worker.results import Outcome


class TracedHop(Hop):
    def __init__(self, plan: Plan, spec: FilterSpec, code: Any) -> None:
        super().__init__(
            plan, spec, code, bundles=False
        )  # A span marks each output after the call.
        self._url = plan.url_of(spec.pipe)

    def call_one(self, delivery: Delivery) -> Outcome:
        with self._span([delivery]) as span:
            return _report(span, [super().call_one(delivery)])[0]

    def call(self, deliveries: list[Delivery]) -> list[Outcome]:
        if self.spec.batch is None:
            return super().call(deliveries)
        with self._span(deliveries) as span:
            return _report(span, super().call(deliveries))

    async def call_async(self, deliveries: list[Delivery]) -> list[Outcome]:
        with self._span(deliveries) as span:
            return _report(span, await super().call_async(deliveries))

    def _span(self, deliveries: list[Delivery]) -> Processing:
        return Processing(self.spec, self._url, [d.envelope for d in deliveries])


def _report(span: Processing, outcomes: list[Outcome]) -> list[Outcome]:
    for outcome in outcomes:
        for output in one_by_one(outcome.outputs):
            span.gave(output.envelope)
        if outcome.failure and outcome.failure.verdict is not Verdict.DEFER:
            span.failed(outcome.failure.error, outcome.failure.kind)
    return outcomes
