"""Reading a map's inputs, and making a job of each, or finding that of an earlier try."""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from duto.api.sending import CHUNK_MESSAGES, Submitter
from duto.errors import UsageError
from duto.model.envelope import MIB, Envelope, Outgoing, pack
from duto.model.jobs import JobRecord, group_of
from duto.model.records import CLAIM_BYTES
from duto.system import clock

READ_SECONDS = 0.05
"""A slow input's items go as they come."""
MOST_RUNNING_BYTES = 256 * MIB
LEAST_RUNNING = 16
"""However large they are."""
_TRACING_HEADERS = ("traceparent", "tracestate", "baggage")


class MapInputs:
    """They are read in the caller's thread, as a database's cursor requires."""

    def __init__(self, submitter: Submitter, inputs: Iterator[Any], name: str | None) -> None:
        self.is_quick = False
        """Whether the last items came with no wait."""
        self._submitter = submitter
        self._inputs: Iterator[Any] | None = inputs
        self._prefix = name and blake2b(ascii(name).encode(), digest_size=6).hexdigest()
        self._position = self._bytes_each = 0
        self._error: Exception | None = None
        self._unsent: list[Outgoing] = []
        self._unreported: dict[str, int] = {}

    @property
    def is_over(self) -> bool:
        return self._inputs is None and not self._unreported

    @property
    def unconfirmed(self) -> list[str]:
        """Jobs that an interrupted call may have stored."""
        return list(self._unreported)

    def submit(self, room: int, running: int) -> dict[str, int]:
        """Up to `room` more, or those that a full pipe kept waiting. Gives positions, by job."""
        most = max(LEAST_RUNNING, MOST_RUNNING_BYTES // max(self._bytes_each, 1))
        if not self._unreported:
            self._read(min(room, most - running, CHUNK_MESSAGES))
        if self._unsent:
            self._submitter.offer(self._unsent)
        waiting = {output.envelope.id for output in self._unsent}
        stored = {}
        for id, position in self._unreported.items():
            if id in waiting:
                break
            stored[id] = position
        self._unreported = {id: at for id, at in self._unreported.items() if id not in stored}
        return stored

    def raise_its_error(self) -> None:
        """It waits until the results of the inputs before it have been given."""
        if self._error is not None:
            raise self._error

    def _read(self, most: int) -> None:
        outputs: list[Outgoing] = []
        began, size = clock.now(), 0
        while self._inputs and len(outputs) < most and size < CLAIM_BYTES:
            try:
                outputs.append(self._prepare(next(self._inputs), self._position + len(outputs)))
            except Exception as error:
                self._inputs, self._error = None, None if type(error) is StopIteration else error
                break
            size += len(outputs[-1].envelope.body)
            if clock.now() - began > READ_SECONDS:
                break
        if outputs:
            self.is_quick = clock.now() - began < READ_SECONDS * 2 and len(outputs) > 1
            self._bytes_each = size // len(outputs)
            self._unsent = self._without_known(outputs) if self._prefix else [*outputs]
            self._unreported = {o.envelope.id: at for at, o in enumerate(outputs, self._position)}
            self._position += len(outputs)

    def _prepare(self, item: Any, position: int) -> Outgoing:
        try:
            output = self._submitter.prepare(item)
            if output.envelope.dedupe is not None:
                raise UsageError("map takes no dedupe key. To redo no input, give the map a name=.")
        except UsageError as error:
            raise UsageError(
                f"Input {position:,} of the map (counting from 0) cannot be sent: {error}"
            ) from None
        if self._prefix:
            digest = _digest(output.envelope)
            self._submitter.set_id(output, f"{self._prefix}{position:09x}{digest}")
        return output

    def _without_known(self, outputs: list[Outgoing]) -> list[Outgoing]:
        """A job that failed is retried. One that can never be whole gets a successor."""
        by_group = {group_of(output.envelope.id): output for output in outputs}
        known = self._submitter.jobs.call(lambda store: store.jobs(list(by_group)))
        if failed := [
            by_group[group].envelope.id for group, job in known.items() if _is_revivable(job)
        ]:
            self._submitter.jobs.retry(failed)
        spoilt = [by_group[group] for group, job in known.items() if job.fault]
        for output in spoilt:
            id = output.envelope.id
            self._submitter.set_id(output, id[:-16] + _hash(id))
        new = {output.envelope.id for output in (self._without_known(spoilt) if spoilt else ())}
        return [o for group, o in by_group.items() if group not in known or o.envelope.id in new]


def _is_revivable(job: JobRecord) -> bool:
    return job.death is not None and not job.fault


def _digest(envelope: Envelope) -> str:
    """Of all that a filter can see of it, but for the headers that a tracer adds."""
    headers = {k: v for k, v in (envelope.headers or {}).items() if k not in _TRACING_HEADERS}
    facts = envelope.body, envelope.content_type, envelope.hint, envelope.key
    return _hash((*facts, sorted(headers.items())))


def _hash(value: object) -> str:
    return blake2b(pack(value), digest_size=8).hexdigest()
