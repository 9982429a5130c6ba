"""Gathering one call's outputs, within what one commit can carry."""

from types import CoroutineType
from typing import Any

from duto.errors import UsageError
from duto.model.bundle import Bundle, Bundler
from duto.model.envelope import MIB, Envelope, Outgoing, pack, unpack
from duto.model.jobs import job_of
from duto.model.policy import Failure, Verdict
from duto.worker.failures import Refused
from duto.worker.grouping import Grouping
from duto.worker.jobs import JobLink
from duto.worker.results import Outcome
from duto.worker.routing import Router

LOOSE_OUTPUTS = 1000
MAX_OUTPUTS = 1_000_000
MAX_OUTPUT_BYTES = 512 * MIB
MAX_SETTINGS_BYTES = 180 * MIB
"""Of all but the bodies. PostgreSQL is sent ids and keys as JSON, of at most 256 MiB."""


def within_limits(outcome: Outcome) -> bytes:
    """The outcome, packed. A hop is one commit, so one that no commit could carry is refused."""
    if len(packed := pack(outcome)) <= MAX_SETTINGS_BYTES:
        return packed
    buffers = sum(
        len(o.packed if isinstance(o, Bundle) else o.envelope.body) for o in outcome.outputs
    )
    if len(packed) <= min(MAX_OUTPUT_BYTES, buffers + MAX_SETTINGS_BYTES):
        return packed
    return pack(Outcome([], outcome.took, Failure(Verdict.REJECT, _too_much())))


def _too_much(remedy: str = Router.too_many_remedy) -> str:
    return (
        f"One call gave over {MAX_OUTPUTS:,} messages, {MAX_OUTPUT_BYTES // MIB:,} MiB in all, or "
        f"{MAX_SETTINGS_BYTES // MIB:,} MiB of ids, keys and headers. {remedy}"
    )


def route(
    router: Router, source: Envelope, value: Any, outputs: list[Outgoing], before: int = 0
) -> None:
    if type(value) is CoroutineType:
        value.close()
        raise Refused("One of the filter's outputs is a coroutine. Await it first.")
    try:
        router.add(source, value, outputs, before)
    except UsageError as error:
        raise Refused(error) from None


class Split:
    """The outputs of a generator, which must end before they exhaust the memory."""

    def __init__(self, router: Router, source: Envelope, jobs: JobLink, *, packs: bool) -> None:
        self._packs = packs and router.has_bundles
        self._jobs = jobs
        self._job = job_of(source)
        self._router = router
        self._source = source
        self._outputs: list[Outgoing] = []
        self._bytes = 0
        # Past `LOOSE_OUTPUTS` they are packed as they come, which takes a third of the memory.
        self._grouping: Grouping | None = None
        self._bundler = Bundler()
        self._pipes: list[str] = []

    def add(self, value: Any) -> None:
        if self._job and self._jobs.is_cancelled(self._job):
            raise Refused("The job was cancelled")
        outputs, before = self._outputs, len(self._outputs)
        route(self._router, self._source, value, outputs, len(self._pipes))
        for output in outputs[before:]:
            self._bytes += len(output.envelope.body)
        if len(outputs) + len(self._pipes) > MAX_OUTPUTS or self._bytes > MAX_OUTPUT_BYTES:
            raise Refused(_too_much(self._router.too_many_remedy))
        if len(outputs) >= LOOSE_OUTPUTS and self._packs:
            self._pack(is_last=False)

    def _pack(self, *, is_last: bool) -> None:
        outputs, self._outputs = self._outputs, []
        self._pipes += [output.pipe for output in outputs]
        self._grouping = self._grouping or self._router.grouping(self._source)
        self._grouping.place(outputs, is_last=is_last)
        for output in outputs:
            if output.envelope.headers or output.envelope.key is not None:
                unpack(pack(output.envelope))  # The runner checks the types only of single ones.
            self._bundler.add(output)

    def outcome(self) -> Outcome:
        if not self._pipes:
            return self._router.seal(self._source, self._outputs)
        self._pack(is_last=True)
        outputs = self._router.with_blobs(self._bundler.finish())
        return self._router.finish(Outcome(outputs, pipes=pack(self._pipes)))
