"""What a runner and its worker say to each other."""

import mmap
import os
import sys

import msgspec
from msgspec import Struct

from duto.model.envelope import MIB, Outgoing, as_array
from duto.model.plan import Plan
from duto.model.policy import Failure, Verdict
from duto.model.records import Delivery

SHARED_BYTES = MIB


def own_arguments() -> list[bytes]:
    return [os.fsencode(str(argument)) for argument in sys.argv]


class Assignment(Struct, tag=True):
    plan: Plan
    filter: str
    import_path: list[str]
    log_format: str
    arguments: list[bytes] = msgspec.field(default_factory=own_arguments)
    """The runner's `sys.argv`, which the user's file may read each time that it is imported."""


class Chunk(Struct, tag=True):
    """One call's messages or, for a serial worker, a run of calls."""

    number: int
    deliveries: list[Delivery]
    deadline: float
    """On the monotonic clock. After it, a serial worker starts no further call of this chunk."""
    max_outputs: int = 0
    """Nor does it once the chunk has given this many, unless that is 0."""


class Stop(Struct, tag=True):
    pass


class Outcome(Struct, array_like=True, omit_defaults=True, gc=False):
    outputs: list[Outgoing]
    took: float = 0.0
    failure: Failure | None = None


class Ready(Struct, tag=True):
    pass


class StartFailed(Struct, tag=True):
    error: str
    is_usage: bool


class Finished(Struct, tag=True):
    """Outcomes for the chunk's leading messages. The others were not started."""

    number: int
    count: int
    packed: bytes


ToWorker = Assignment | Chunk | Stop
ToRunner = Ready | StartFailed | Finished

_decode_outcomes = msgspec.msgpack.Decoder(list[Outcome]).decode


def unpack_outcomes(count: int, packed: bytes) -> list[Outcome]:
    array = as_array(count, packed)
    try:
        return _decode_outcomes(array)
    except msgspec.ValidationError:
        return list(map(_checked, msgspec.msgpack.decode(array, type=list[msgspec.Raw])))


def _checked(packed: msgspec.Raw) -> Outcome:
    """Packing checks no types, and a filter can change a `Message` after it was checked."""
    try:
        return msgspec.msgpack.decode(packed, type=Outcome)
    except msgspec.ValidationError as error:
        text = f"An output has a setting or a header of the wrong type: {error}"
        return Outcome([], failure=Failure(Verdict.REJECT, text))


class Progress:
    """Shared memory in which a serial worker marks its call and leaves each outcome.

    The runner can read it when the worker cannot speak: dead, or in a call that holds the GIL.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        view = memoryview(memory)
        self.call_started_at = view[:8].cast("d")
        """Zero between calls."""
        self.progress = view[8:16].cast("Q")
        """Outcomes in the high half and their bytes in the low, so that both change at once."""
        self._is_async = view[16:24]
        self.outcomes = view[24:]

    @property
    def is_async(self) -> bool:
        """A filter that is not declared async has given something to await."""
        return bool(self._is_async[0])

    def mark_async(self) -> None:
        self._is_async[0] = 1

    @property
    def call_start(self) -> float:
        return self.call_started_at[0]

    def clear(self) -> None:
        self.call_started_at[0] = 0.0
        self.progress[0] = 0

    def read(self) -> tuple[int, bytes]:
        count, used = divmod(self.progress[0], 2**32)
        return count, bytes(self.outcomes[:used])

    def release(self) -> None:
        for view in (self.call_started_at, self.progress, self._is_async, self.outcomes):
            view.release()
