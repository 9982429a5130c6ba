"""Sending a copy of each of a filter's dead letters to its `dead_to`."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from duto.model.envelope import MAX_ERROR_CHARACTERS, Outgoing, new_id
from duto.model.plan import FilterSpec, Plan
from duto.model.policy import copy_of_dead
from duto.model.records import Death, ForwardedHop, Lease
from duto.runner.blob_sweeper import BlobSweeper
from duto.runner.rounds import RoundBuilder


class DeadLetterCopier:
    def __init__(
        self, plan: Plan, spec: FilterSpec, rounds: Mapping[str, RoundBuilder], sweeper: BlobSweeper
    ) -> None:
        assert spec.dead_to is not None
        self._pipe, self._to = spec.pipe, spec.dead_to
        self._source = rounds[plan.url_of(spec.pipe)]
        self._destination = rounds[plan.url_of(spec.dead_to)]
        self._most_bytes = plan.traits[plan.url_of(spec.dead_to)].max_body_bytes
        self._sweeper = sweeper

    def copy(self, death: Death, bury: Callable[[], None]) -> None:
        """`bury` is called for the same commit or, across two brokers, for a later one."""
        copy = copy_of_dead(death, self._to)
        send = partial(self._send, bury, self._source.lease)
        needs_blob = copy.envelope.blob is not None or len(copy.envelope.body) > self._most_bytes
        if needs_blob and self._sweeper.keeps(self._to):  # A blob belongs to one message.
            self._sweeper.copy(self._pipe, copy, partial(_send_copied, send, copy))
        else:
            send(_without_body(copy, "it is too large for this broker") if needs_blob else copy)

    def _send(self, bury: Callable[[], None], lease: Lease, copy: Outgoing) -> None:
        def bury_if_held() -> None:
            if lease is self._source.lease:
                bury()

        if lease is not self._source.lease:
            return
        if self._destination is self._source:
            self._source.add_outputs([copy])
            bury()
        else:  # The letter may be retried and die again, so its id cannot name the receipt.
            hop = ForwardedHop(self._pipe, new_id(), [copy])
            self._destination.forward(self._pipe, [hop], bury_if_held)


def _send_copied(send: Callable[[Outgoing], None], copy: Outgoing, blob: str | None) -> None:
    if blob is None:
        send(_without_body(copy, "its blob could not be copied"))
    else:
        send(replace(copy, envelope=replace(copy.envelope, body=b"", blob=blob)))


def _without_body(copy: Outgoing, why: str) -> Outgoing:
    remark = f" (The body is left out of this copy: {why}.)"
    error = (copy.envelope.error or "")[: MAX_ERROR_CHARACTERS - len(remark)] + remark
    return replace(copy, envelope=replace(copy.envelope, body=b"", blob=None, error=error))
