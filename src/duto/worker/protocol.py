"""What a runner and its worker say to each other."""

import os
import sys

import msgspec
from msgspec import Struct

from duto.model.plan import Plan
from duto.model.profiles import Stack
from duto.model.records import Claimed
from duto.worker.results import Finished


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
    messages: Claimed
    deadline: float
    """On the monotonic clock. After it, a serial worker starts no further call of this chunk."""
    max_outputs: int = 0
    """Nor once the chunk has given this many, unless that is 0. It is no less than its messages."""
    read_elsewhere: list[str] = []
    """The filter's output pipes that another pipeline reads. Jobs go on in those."""


class Switch(Struct, tag=True):
    """To an idle worker that filters share. It answers as it did its assignment."""

    filter: str


class Stop(Struct, tag=True):
    pass


class Ready(Struct, tag=True):
    code: dict[str, str] = {}
    """A digest of each of the user's files that it has imported."""


class StartFailed(Struct, tag=True):
    error: str
    is_usage: bool


class JobProgress(Struct, tag=True):
    by_job: dict[str, str]


class Sampled(Struct, tag=True):
    stacks: list[Stack]


ToWorker = Assignment | Chunk | Switch | Stop
ToRunner = Ready | StartFailed | Finished | JobProgress | Sampled
