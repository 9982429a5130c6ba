"""What a store remembers of hops. An entry is a MessagePack list of batches; fields only grow."""

import struct
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain, repeat

from msgspec import Struct

from duto.model.envelope import MIB

JOURNAL = "history"
KEEP_SECONDS = 7 * 24 * 3600
KEEP_BYTES = 32 * MIB
ERROR_CHARACTERS = 300
GAPS_JOURNAL = "history_gaps"
"""An entry maps pipes to the time of their latest hop that a runner could not record."""


class Ending(StrEnum):
    DONE = "done"
    DROPPED = "dropped"
    FAILED = "failed"
    DEFERRED = "deferred"
    DEAD = "dead"


class Step(Struct, array_like=True, omit_defaults=True, gc=False):
    """One try at one message."""

    id: str
    sent_at: float
    took: float
    outputs: list[str]
    """The pipe of each, from which its id follows."""
    attempt: int = 1
    dedupe: str | None = None
    original: str | None = None
    ending: Ending = Ending.DONE
    error: str = ""
    fingerprint: str = ""
    """Its body's, if the ids of its outputs follow from that too."""


class PlainSteps(Struct, array_like=True, gc=False):
    """First tries that succeeded with one output, or none, as columns."""

    ids: list[str]
    sent_at: list[float]
    counts: list[int]
    """How many in a row have each of those times."""
    took: bytes
    """Big-endian floats of four bytes."""
    pipe: str | None
    gave: bytes | None
    """If some gave no output: a zero for each of those, and a one for each other."""

    def steps(self) -> Iterator[Step]:
        sent_at = chain.from_iterable(map(repeat, self.sent_at, self.counts))
        took = struct.unpack(f">{len(self.ids)}f", self.took)
        for id, at, seconds, gave in zip(
            self.ids, sent_at, took, self.gave or repeat(1), strict=False
        ):
            yield Step(id, at, seconds, [self.pipe] if self.pipe and gave else [])


class StepBatch(Struct, array_like=True, gc=False):
    """Steps that one worker reported together."""

    pipe: str
    filter: str
    ended_at: float
    is_serial: bool
    """They ran one after another, not in one call."""
    has_outputs: bool
    """The filter is no sink, so a step with no output was a drop."""
    steps: list[Step]
    plain: PlainSteps | None = None
    sealed_into: str | None = None
    """The id of the batch that these messages became."""

    def all_steps(self) -> list[Step]:
        return [*self.steps, *(self.plain.steps() if self.plain else ())]
