"""Turning what a filter gave into messages for its output pipes."""

import logging
from dataclasses import replace
from typing import Any

from duto.blobs import Writer, blob_store_of, with_body
from duto.errors import UsageError
from duto.loading import body_types as type_loading
from duto.model.envelope import (
    Envelope,
    Membership,
    Outgoing,
    derived_id,
    fingerprint,
    qualified_id,
)
from duto.model.message import Message, apply_settings
from duto.model.plan import FilterSpec, Plan
from duto.model.text import listed
from duto.model.topology import Topology

log = logging.getLogger("duto")


class Router:
    def __init__(self, plan: Plan, spec: FilterSpec) -> None:
        self._spec = spec
        self._brokers = {to: plan.traits[plan.url_of(to)] for to in spec.to}
        types = type_loading.load(plan.bodies)
        self._encoders = {
            to: types.encoder(
                to,
                plan.pipes[to].format,
                self._brokers[to].body_limit(plan.pipes[to]),
                to in plan.bodies.read_typed,
            )
            for to in spec.to
        }
        topology = Topology(plan.filters)
        self._regions = {join.pipe: topology.region(join) for join in topology.joins}
        # Outer joins first, since an inner join's call is one of their parts.
        self._opens = sorted(
            (join.pipe for join in topology.joins if join.of == spec.pipe),
            key=lambda pipe: -len(self._regions[pipe]),
        )
        self._has_warned = False
        self._reads_store = plan.reads_store(spec)
        self._blob_stores = {
            pipe: blob_store
            for pipe in (spec.pipe, *spec.to, *self._opens)
            if (blob_store := blob_store_of(pipe, plan.url_of(pipe), plan.pipes[pipe]))
        }
        is_one_broker = plan.output_url(spec) == plan.url_of(spec.pipe)
        self._writer = Writer.HOP if is_one_broker else Writer.SENDER

    def with_body(self, envelope: Envelope) -> Envelope:
        return with_body(envelope, self._blob_stores.get(self._spec.pipe))

    def add(self, source: Envelope, value: Any, outputs: list[Outgoing]) -> None:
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
            body, content_type, hint = self._encoders[pipe](value)
            id = derived_id(source.id, source.trace, len(outputs), pipe)
            output = Outgoing(
                pipe,
                Envelope(
                    id, source.trace, body, content_type, 0.0,
                    source.priority, source.key, source.headers,
                ),
            )  # fmt: skip
            output.envelope.hint = hint
            if message is not None:
                self._brokers[pipe].check(message, pipe)
                apply_settings(message, output)
                if message.headers and source.headers:
                    Message(None, headers=output.envelope.headers or {})  # Checks their sum.
            outputs.append(output)

    def seal(self, source: Envelope, outputs: list[Outgoing]) -> list[Outgoing]:
        """Finish the outputs of a call that succeeded."""
        if not self._reads_store and (body := fingerprint(source)):
            parent = qualified_id(source.id, body)
            for position, output in enumerate(outputs):
                output.envelope.id = derived_id(parent, source.trace, position, output.pipe)
        if source.groups or self._opens:
            self._group(source, outputs)
        for output in outputs if self._blob_stores else ():
            blob_store, envelope = self._blob_stores[output.pipe], output.envelope
            if len(envelope.body) > blob_store.threshold:
                envelope.body, envelope.blob = b"", blob_store.put(envelope.body, self._writer)
        return outputs

    def _group(self, source: Envelope, outputs: list[Outgoing]) -> None:
        """Open this hop's groups, and give each output its place in those it can reach."""
        memberships = list(source.groups or ())
        for join in self._opens:
            caller = self._caller(source, join)
            region = self._regions[join]
            first_part = next((i for i, o in enumerate(outputs) if o.pipe in region), len(outputs))
            outputs.insert(first_part, Outgoing(join, caller))
            memberships.append(Membership(join, caller.id, b""))
        for member in memberships:
            self._add_members(member, outputs)
        for output in outputs:
            groups = output.envelope.groups or ()
            if arrived := [member for member in groups if member.join == output.pipe]:
                output.envelope.groups = arrived

    def _add_members(self, member: Membership, outputs: list[Outgoing]) -> None:
        region = self._regions.get(member.join, ())
        parts = [o.envelope for o in outputs if o.pipe in region and o.envelope.id != member.group]
        for position, part in enumerate(parts):
            # A lone part keeps its path, so that a cycle does not lengthen it.
            path = member.path + position.to_bytes(4) if len(parts) > 1 else member.path
            part.groups = [*(part.groups or ()), Membership(member.join, member.group, path)]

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
