"""OpenTelemetry spans, in processes whose own code has imported it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from duto.envelope import Envelope


def are_wanted() -> bool:
    return "opentelemetry.trace" in sys.modules


def carry(envelope: Envelope) -> None:
    """Put the current span in the message's headers, as `traceparent`."""
    from opentelemetry import propagate

    headers = dict(envelope.headers or {})
    propagate.inject(headers)
    envelope.headers = headers or None


@contextmanager
def sending(pipe: str) -> Iterator[None]:
    if not are_wanted():
        yield
        return
    from opentelemetry import trace

    with trace.get_tracer("duto").start_as_current_span(
        f"send {pipe}", kind=trace.SpanKind.PRODUCER, attributes=_attributes("send", pipe)
    ):
        yield


class Processing:
    """The span of one call. A batch's span is linked to each of its messages."""

    def __init__(self, pipe: str, filter_name: str, envelopes: list[Envelope]) -> None:
        from opentelemetry import propagate, trace

        parents = [propagate.extract(envelope.headers or {}) for envelope in envelopes]
        attributes = _attributes("process", pipe) | {"duto.filter": filter_name}
        self._is_single = len(envelopes) == 1
        if self._is_single:
            attributes["messaging.message.id"] = envelopes[0].id
            attributes["duto.trace"] = envelopes[0].trace
        linked = () if self._is_single else map(trace.get_current_span, parents)
        self._scope = trace.get_tracer("duto").start_as_current_span(
            f"process {pipe}",
            context=parents[0] if self._is_single else None,
            kind=trace.SpanKind.CONSUMER,
            attributes=attributes,
            links=[trace.Link(span.get_span_context()) for span in linked],
        )

    def __enter__(self) -> "Processing":
        self._span = self._scope.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._scope.__exit__(None, None, None)

    def gave(self, envelope: Envelope) -> None:
        if self._is_single:  # Each output of a batch stays in its own message's trace.
            carry(envelope)

    def failed(self, error: str) -> None:
        from opentelemetry import trace

        self._span.set_status(trace.StatusCode.ERROR, error)


def _attributes(operation: str, pipe: str) -> dict[str, str]:
    return {
        "messaging.system": "duto",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": pipe,
    }
