"""What became of a chunk's calls, in the form in which a worker reports it.

Most calls are plain: they succeed with one plain output, or none. For such a call a serial worker
leaves only the packed envelope and the time, so that the runner can take many as one buffer.
"""

import mmap
from array import array
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import msgspec
from msgspec import Struct

from duto.model.bundle import Bundle
from duto.model.envelope import MIB, Outgoing, as_array
from duto.model.policy import Failure, Verdict
from duto.model.sources import Cursor
from duto.system import clock
from duto.worker.jobs import CANCELLATION_BYTES

SHARED_BYTES = 2 * MIB
MAX_CHUNK = 4000
"""Well under a claim, so that a worker and the broker are busy at the same time."""
IS_OUTCOME = 1 << 31
"""Added to a result's size if it is a whole `Outcome`, and not that of a plain call."""


class Outcome(Struct, array_like=True, omit_defaults=True, gc=False):
    outputs: list[Outgoing | Bundle]
    took: float = 0.0
    failure: Failure | None = None
    pipes: bytes | None = None
    """If outputs are in bundles: the pipe of each output in the order given, as MessagePack."""
    cursor: Cursor | None = None
    """A source's, if it has changed."""


class PlainCalls(NamedTuple):
    sizes: "array[int]"
    """Of each call's output, or 0 if it gave none."""
    took: "array[float]"
    packed: bytes


class Outcomes(NamedTuple):
    each: list[Outcome]
    size: int


class Finished(Struct, tag=True):
    """Results for the chunk's leading messages. The others were not started."""

    number: int
    sizes: bytes
    took: bytes
    packed: bytes

    def __len__(self) -> int:
        return len(self.sizes) // 4

    def read(self, skip: int = 0) -> Iterator[PlainCalls | Outcomes]:
        sizes, took = array("I", self.sizes), array("f", self.took)
        start, offset = skip, sum(sizes[:skip]) % IS_OUTCOME
        for is_outcome, same in groupby(sizes[skip:], IS_OUTCOME.__le__):
            stop = start + len(list(same))
            size = sum(sizes[start:stop]) % IS_OUTCOME
            packed = self.packed[offset : offset + size]
            if is_outcome:
                yield Outcomes(_unpack_outcomes(stop - start, packed), size)
            else:
                yield PlainCalls(sizes[start:stop], took[start:stop], packed)
            start, offset = stop, offset + size


def finished(number: int, outcomes: list[bytes]) -> Finished:
    sizes = array("I", [IS_OUTCOME + len(packed) for packed in outcomes])
    return Finished(number, sizes.tobytes(), b"", b"".join(outcomes))


_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode
_decode_outcomes = msgspec.msgpack.Decoder(list[Outcome]).decode


def _unpack_outcomes(count: int, packed: bytes) -> list[Outcome]:
    if count == 1:  # Which may be a large split, and is not copied.
        return [_checked(packed)]
    packed = as_array(count, packed)
    try:
        return _decode_outcomes(packed)
    except msgspec.ValidationError:
        return list(map(_checked, msgspec.msgpack.decode(packed, type=list[msgspec.Raw])))


def _checked(packed: bytes | msgspec.Raw) -> Outcome:
    """Packing checks no types, and a filter can change a `Message` after it was checked."""
    try:
        return _decode_outcome(packed)
    except msgspec.ValidationError as error:
        text = f"An output has a setting or a header of the wrong type: {error}"
        return Outcome([], failure=Failure(Verdict.REJECT, text))


class Progress:
    """Shared memory in which a serial worker marks its call and leaves each result.

    The runner can read it when the worker cannot speak: dead, or in a call that holds the GIL.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        view, column = memoryview(memory), 4 * MAX_CHUNK
        self.call_started_at = view[:8].cast("d")
        """Zero between calls."""
        self.count = view[8:16].cast("Q")
        """Written after all else about a result."""
        self._is_async = view[16:24]
        self.sample_until = view[24:32].cast("d")
        """Set by the runner, for `duto profile`."""
        self.sizes = view[32 : 32 + column].cast("I")
        self.took = view[32 + column : 32 + 2 * column].cast("f")
        self.packed = view[32 + 2 * column : -CANCELLATION_BYTES]

    @property
    def is_sampled(self) -> bool:
        return clock.now() < self.sample_until[0]

    @property
    def is_async(self) -> bool:
        """A filter that is not declared async has given something to await."""
        return bool(self._is_async[0])

    @property
    def call_start(self) -> float:
        return self.call_started_at[0]

    def mark_async(self) -> None:
        self._is_async[0] = 1

    def unmark_async(self) -> None:
        self._is_async[0] = 0

    def clear(self) -> None:
        self.call_started_at[0] = 0.0
        self.count[0] = 0

    def read(self, number: int, last: bytes | None = None) -> Finished:
        """`last` is one more result, for which there was no room. Its size and time are here."""
        count = self.count[0]
        packed = self.packed[: sum(self.sizes[:count]) % IS_OUTCOME].tobytes()
        if last is not None:
            count, packed = count + 1, packed + last
        return Finished(number, self.sizes[:count].tobytes(), self.took[:count].tobytes(), packed)

    def release(self) -> None:
        for view in vars(self).values():
            view.release()
