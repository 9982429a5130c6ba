"""What a trial call gave: its outputs as data, and the rest as remarks."""

from duto.blobs import blob_store_of, with_body
from duto.cli.bodies import shown
from duto.cli.terminal import emit, say
from duto.model.bundle import one_by_one
from duto.model.envelope import BYTES, Envelope, Outgoing
from duto.model.plan import FilterSpec, Plan
from duto.model.text import counted, one_line
from duto.worker.results import Outcome


def show_outcomes(plan: Plan, spec: FilterSpec, outcomes: list[Outcome]) -> None:
    given = [output for outcome in outcomes for output in one_by_one(outcome.outputs)]
    ticks = sum(output.pipe == spec.pipe for output in given) if spec.source else 0
    # A split also sends its original to wait for the join.
    outputs = [o for o in given if o.pipe in spec.to and o.envelope.original is None]
    for output in outputs:
        emit(f"{output.pipe}: ".encode() + _body(plan, output))
    if not outputs and not any(outcome.failure for outcome in outcomes):
        say(f"{spec.name} succeeded, with no outputs.")
    if cursor := outcomes[0].cursor:
        value = shown(Envelope("", "", cursor.body, cursor.content_type, hint=cursor.hint), None)
        if not (spec.source and spec.source.watch):
            say(f"The cursor would become {one_line(value.data.decode(errors='replace'))}.")
    if ticks:
        say(f"{counted(ticks, 'more call')} would follow at once.")


def _body(plan: Plan, output: Outgoing) -> bytes:
    pipe, options = output.pipe, plan.pipes[output.pipe]
    envelope = with_body(output.envelope, blob_store_of(pipe, plan.url_of(pipe), options))
    body = shown(envelope, options.format)
    return f"<{counted(len(body.data), 'byte')}>".encode() if body.kind == BYTES else body.data
