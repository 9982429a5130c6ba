"""Turning what a filter gave into messages for its output pipes."""

import logging
from dataclasses import replace
from typing import Any

from duto.blobs import Writer, blob_store_of, with_body
from duto.errors import UsageError
from duto.loading import body_types as type_loading
from duto.model.batches import is_shared
from duto.model.bundle import Bundle
from duto.model.envelope import (
    Envelope,
    Outgoing,
    derived_id,
    fingerprint,
    qualified_id,
)
from duto.model.jobs import GROUP_SUFFIX, is_job, job_leaves_store, job_of
from duto.model.message import Message, apply_settings, check_debounce
from duto.model.plan import FilterSpec, Plan
from duto.model.text import listed
from duto.model.topology import Topology
from duto.worker.failures import Refused
from duto.worker.grouping import Grouping
from duto.worker.results import Outcome

log = logging.getLogger("duto")


Encoded = tuple[bytes, str, str | None]


class Router:
    too_many_remedy = "Split the work in two stages."

    def __init__(self, plan: Plan, spec: FilterSpec) -> None:
        self._spec = spec
        self._brokers = {to: plan.traits[plan.url_of(to)] for to in spec.to}
        types = type_loading.load(plan.bodies)
        self.encoders = {
            to: types.encoder(
                to,
                plan.pipes[to].format,
                self._brokers[to].body_limit(plan.pipes[to]),
                to in plan.bodies.read_typed,
            ).__call__
            for to in spec.to
        }
        topology = Topology(plan.filters)
        self._regions = {join.pipe: topology.region(join) for join in topology.joins}
        # Outer joins first, since an inner join's call is one of their parts.
        self._opens = sorted(
            (join.pipe for join in topology.joins if join.of == spec.pipe),
            key=lambda pipe: -len(self._regions[pipe]),
        )
        self._read_here = {pipe for pipe in (*spec.to, *self._opens) if pipe in topology.readers}
        self.read_elsewhere: list[str] = []
        self._has_warned = False
        self._reads_store = plan.reads_store(spec)
        self._blob_stores = {
            pipe: blob_store
            for pipe in (spec.pipe, *spec.to, *self._opens)
            if (blob_store := blob_store_of(pipe, plan.url_of(pipe), plan.pipes[pipe]))
        }
        self._is_one_broker = is_one_broker = plan.output_url(spec) == plan.url_of(spec.pipe)
        self._writer = Writer.HOP if is_one_broker else Writer.SENDER
        self.has_bundles = is_one_broker and self._reads_store
        self.has_plain_outputs = self.has_bundles and len(spec.to) <= 1 and not self._opens

    def with_body(self, envelope: Envelope) -> Envelope:
        return with_body(envelope, self._blob_stores.get(self._spec.pipe))

    def add(self, source: Envelope, value: Any, outputs: list[Outgoing], before: int) -> None:
        """Encode a value now, since a generator may change it before it yields again."""
        pipes, message = self._spec.to, None
        if isinstance(value, Message):
            message, value = value, value.body
            if message.id:
                replace(message, id="")  # Checks a changed copy of a delivered message.
            if message.to is not None:
                pipes = self._chosen([message.to] if isinstance(message.to, str) else [*message.to])
        if not self._spec.to and not self._has_warned:
            self._has_warned = True
            log.warning(
                '%s has no `to`, so the value it returned is discarded. Add to="PIPE" to keep it.',
                self._spec.name,
            )
        for pipe in pipes:
            encoded = self.encoders[pipe](value)
            output = Outgoing(pipe, self._envelope(source, before + len(outputs), pipe, encoded))
            if message is not None:
                self._brokers[pipe].check(message, pipe)
                apply_settings(message, output)
                if message.headers and source.headers:
                    Message(None, headers=output.envelope.headers or {})  # Checks their sum.
                if output.debounce:
                    check_debounce(output)
            outputs.append(output)

    def _envelope(self, source: Envelope, position: int, pipe: str, encoded: Encoded) -> Envelope:
        id = derived_id(source.id, source.trace, position, pipe)
        envelope = Envelope(id, source.trace, encoded[0], encoded[1], 0.0, source.priority)
        envelope.key, envelope.headers, envelope.hint = source.key, source.headers, encoded[2]
        return envelope

    def seal(self, source: Envelope, outputs: list[Outgoing]) -> Outcome:
        """Finish the outputs of a call that succeeded."""
        if not self._reads_store and (body := fingerprint(source)):
            parent = qualified_id(source.id, body)
            for position, output in enumerate(outputs):
                output.envelope.id = derived_id(parent, source.trace, position, output.pipe)
        if source.groups or self._opens:
            self.grouping(source).place(outputs, is_last=True)
            if not self._is_one_broker and source.groups:
                _refuse_to_carry_job(outputs)
        return self.finish(Outcome(self.with_blobs([*outputs])))

    def finish(self, outcome: Outcome) -> Outcome:
        """Add what the call has left besides its outputs."""
        return outcome

    def with_blobs(self, outputs: list[Outgoing | Bundle]) -> list[Outgoing | Bundle]:
        for output in outputs if self._blob_stores else ():
            if isinstance(output, Outgoing):
                blob_store, envelope = self._blob_stores[output.pipe], output.envelope
                if len(envelope.body) <= blob_store.threshold:
                    continue
                if job_of(envelope) and envelope.groups and envelope.groups[0].join == output.pipe:
                    job_id = envelope.groups[0].group.removesuffix(GROUP_SUFFIX)
                    envelope.blob = blob_store.put_reply(envelope.body, job_id)
                else:
                    envelope.blob = blob_store.put(envelope.body, self._writer)
                envelope.body = b""
        return outputs

    def grouping(self, source: Envelope) -> Grouping:
        callers = [Outgoing(join, self._caller(source, join)) for join in self._opens]
        groups, regions = source.groups or [], self._regions
        if replies := {
            member.join for member in groups if is_job(member.group) or is_shared(member)
        }:
            read = {*self._read_here, *self.read_elsewhere}
            regions = {**regions, **{reply: {*read, reply} for reply in replies}}
        return Grouping(groups, callers, regions)

    def _caller(self, source: Envelope, join: str) -> Envelope:
        return Envelope(
            derived_id(source.id, source.trace, -1, join),
            source.trace,
            self.with_body(source).body,
            source.content_type,
            priority=source.priority,
            key=source.key,
            headers=source.headers,
            original=source.id,
            hint=source.hint,
        )

    def _chosen(self, names: list[str]) -> tuple[str, ...]:
        for name in names:
            if name not in self._spec.to:
                raise UsageError(
                    f"{self._spec.name} sent a message to {name!r}, which it does not declare "
                    f"(declared: {listed(self._spec.to)}). Add it to the filter's `to`."
                )
        return tuple(pipe for pipe in self._spec.to if pipe in names)


def _refuse_to_carry_job(outputs: list[Outgoing]) -> None:
    for output in outputs:
        if any(is_job(member.group) for member in output.envelope.groups or ()):
            raise Refused(str(job_leaves_store(output.pipe)))
