"""The messages of a trial call, as a runner would deliver them."""

import time

import msgspec
from msgspec.structs import replace

from duto.brokers.interface import Queue
from duto.cli.options import connect
from duto.cli.send import json_body
from duto.cli.stores import is_missing_store
from duto.codecs import BodyTypes, Raw
from duto.control import sources
from duto.control.locator import Location
from duto.errors import UsageError
from duto.model import batches
from duto.model.envelope import JSON, Envelope, new_id
from duto.model.plan import FilterSpec, Plan
from duto.model.records import Delivery
from duto.model.sources import Cursor, LastTick, SourceState, TickBody


class _Group(msgspec.Struct, forbid_unknown_fields=True):
    parts: list[msgspec.Raw]
    original: msgspec.Raw = msgspec.Raw(b"null")


def inputs(
    plan: Plan, spec: FilterSpec, body: str | None, as_json: bool, dead: str | None
) -> list[Delivery]:
    if spec.source and body is not None:
        raise UsageError(f"{spec.name} is a source, so it takes no BODY. Leave that out.")
    if spec.source:
        return [_tick(plan, spec, dead)]
    if spec.of:
        return [_group(plan, spec, body, dead)]
    if dead is not None and body is None:
        envelopes = [_dead_letter(plan, spec, dead)]
    elif body is None or dead is not None:
        raise UsageError(f"Give {spec.name} either a BODY or --dead ID.")
    elif spec.collects or (spec.batch and as_json and body.lstrip().startswith("[")):
        envelopes = [_sent(plan, spec.declared_pipe, item) for item in _members(spec, body)]
    else:
        envelopes = [_sent(plan, spec.pipe, json_body(body) if as_json else body)]
    if spec.collects and envelopes[0].content_type != batches.BATCH:
        envelopes = [batches.seal(envelopes, spec.pipe)]
    return [Delivery(number, envelope) for number, envelope in enumerate(envelopes)]


def _sent(plan: Plan, pipe: str, body: str | Raw | msgspec.Raw) -> Envelope:
    """As `duto send` would, which knows nothing of the code's types."""
    options, id = plan.pipes[pipe], new_id()
    limit = plan.traits[plan.url_of(pipe)].body_limit(options)
    encode = BodyTypes().encoder(pipe, options.format, limit, None)
    data, content_type, hint = encode(
        Raw(bytes(body), JSON) if isinstance(body, msgspec.Raw) else body
    )
    return Envelope(id, id, data, content_type, time.time(), hint=hint)


def _members(spec: FilterSpec, body: str) -> list[msgspec.Raw]:
    try:
        if members := msgspec.json.decode(body, type=list[msgspec.Raw]):
            return members
        cause = "it is empty"
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        cause = str(error)
    raise UsageError(
        f"{spec.name} takes several messages, and {body!r:.100} is not a JSON list of them "
        f"({cause}). Give one such as [1, 2]."
    )


def _group(plan: Plan, spec: FilterSpec, body: str | None, dead: str | None) -> Delivery:
    assert spec.of is not None
    if body is None and dead is not None:
        raise UsageError(
            f"{spec.name} is a join, whose dead letter shows only the original. "
            "Give its parts as well, as a JSON list."
        )
    try:
        given = msgspec.json.decode(body or "", type=list[msgspec.Raw] | _Group)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise UsageError(
            f"{spec.name} is a join. Give BODY as a JSON list of its parts, or as "
            '{"parts": [...], "original": ...} if it takes the original too.'
        ) from None
    group = _Group(given) if isinstance(given, list) else given
    caller = (
        _sent(plan, spec.of, group.original) if dead is None else _dead_letter(plan, spec, dead)
    )
    caller.original = caller.original or caller.id
    return Delivery(0, caller, parts=[_sent(plan, spec.pipe, part) for part in group.parts])


def _tick(plan: Plan, spec: FilterSpec, dead: str | None) -> Delivery:
    if dead is None:
        envelope = TickBody(None, "request").addressed_to(spec.pipe).envelope
        envelope.sent_at = time.time()
    else:
        envelope = _dead_letter(plan, spec, dead)
    cursors: dict[str, Cursor] = {}
    try:
        cursors = _locate(plan, spec.pipe).call(lambda b: sources.read_cursors(b, [spec.pipe]))
    except UsageError as error:
        if not is_missing_store(error):
            raise
    return Delivery(0, envelope, source=SourceState(cursors.get(spec.pipe, Cursor()), LastTick()))


def _dead_letter(plan: Plan, spec: FilterSpec, id: str) -> Envelope:
    """It belongs to no job or group here, so that every output is shown in its own pipe."""
    for pipe in dict.fromkeys([spec.pipe, spec.declared_pipe]):

        def find(broker: Queue, pipe: str = pipe) -> Envelope | None:
            return next(
                (d.envelope for d in broker.dead_letters(pipe) if d.envelope.id == id), None
            )

        location = _locate(plan, pipe)
        if envelope := location.call(find):
            return replace(location.with_body(envelope), groups=None, blob=None)
    raise UsageError(
        f"{spec.name} has no dead letter {id!r:.100}. "
        f"`duto dead list {spec.declared_pipe}` shows their ids."
    )


def _locate(plan: Plan, pipe: str) -> Location:
    """Through connections that create no store, unlike the pipeline's own."""
    return Location(pipe, plan.url_of(pipe), plan.pipes[pipe], connect(plan.url).connections)
