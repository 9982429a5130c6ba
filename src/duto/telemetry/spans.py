"""OpenTelemetry spans, in processes whose own code has imported it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Protocol
from urllib.parse import urlsplit

from duto.brokers import redact
from duto.model.envelope import Envelope
from duto.model.plan import FilterSpec

Attributes = dict[str, str | int]

_SCHEMES_WITH_HOSTS = ("postgres", "redis", "amqp")


class Sender(Protocol):
    url: str
    sent: int
    last_id: str


def are_wanted() -> bool:
    return "opentelemetry.trace" in sys.modules


def has_provider() -> bool:
    from opentelemetry import trace

    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def has_context(envelope: Envelope) -> bool:
    """Whether it carries a span, which a filter can pass on even with no provider."""
    if not envelope.headers:
        return False
    from opentelemetry import propagate

    return not propagate.get_global_textmap().fields.isdisjoint(envelope.headers)


def carry(envelope: Envelope) -> None:
    """Put the current span in the message's headers, as `traceparent`."""
    from opentelemetry import propagate

    headers = dict(envelope.headers or {})
    propagate.inject(headers)
    envelope.headers = headers or None


@contextmanager
def sending(pipe: str, sender: Sender | None = None, *, is_batch: bool = False) -> Iterator[None]:
    """The span of a send, which ends with what the sender has stored by then."""
    if not are_wanted():
        yield
        return
    from opentelemetry import trace

    attributes = _attributes("send", pipe) | (_server(sender.url) if sender else {})
    with trace.get_tracer("duto").start_as_current_span(
        f"send {pipe}", kind=trace.SpanKind.PRODUCER, attributes=attributes
    ) as span:
        try:
            yield
        except Exception as error:
            kind = f"{type(error).__module__}.{type(error).__qualname__}"
            span.set_attribute("error.type", kind.removeprefix("builtins."))
            raise
        finally:
            if sender and is_batch:
                span.set_attribute("messaging.batch.message_count", sender.sent)
            elif sender and sender.last_id:
                span.set_attribute("messaging.message.id", sender.last_id)


class Processing:
    """The span of one call, linked to each of its messages. A lone message is its parent too."""

    def __init__(self, spec: FilterSpec, url: str, envelopes: list[Envelope]) -> None:
        from opentelemetry import propagate, trace

        parents = [propagate.extract(envelope.headers or {}) for envelope in envelopes]
        attributes = _attributes("process", spec.pipe) | _server(url) | {"duto.filter": spec.name}
        self._is_single = len(envelopes) == 1
        if spec.batch is None:
            attributes["messaging.message.id"] = envelopes[0].id
        else:
            attributes["messaging.batch.message_count"] = len(envelopes)
        if self._is_single:
            attributes["duto.trace"] = envelopes[0].trace
        self._scope = trace.get_tracer("duto").start_as_current_span(
            f"process {spec.pipe}",
            context=parents[0] if self._is_single else None,
            kind=trace.SpanKind.CONSUMER,
            attributes=attributes,
            links=[
                trace.Link(origin, {"messaging.message.id": envelope.id})
                for envelope, parent in zip(envelopes, parents, strict=True)
                if (origin := trace.get_current_span(parent).get_span_context()).is_valid
            ],
        )

    def __enter__(self) -> "Processing":
        self._span = self._scope.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._scope.__exit__(None, None, None)

    def gave(self, envelope: Envelope) -> None:
        if self._is_single:  # Each output of a batch stays in its own message's trace.
            carry(envelope)

    def failed(self, error: str, kind: str) -> None:
        from opentelemetry import trace

        self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.set_attribute("error.type", kind or "_OTHER")


def _attributes(operation: str, pipe: str) -> Attributes:
    return {
        "messaging.system": "duto",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": pipe,
    }


@cache
def _server(url: str) -> Attributes:
    with suppress(ValueError):
        parts = urlsplit(redact(url))
        # With a list of hosts, only the client library knows which one answered.
        if url.startswith(_SCHEMES_WITH_HOSTS) and parts.hostname and "," not in parts.netloc:
            port: Attributes = {"server.port": parts.port} if parts.port else {}
            return {"server.address": parts.hostname, **port}
    return {}
