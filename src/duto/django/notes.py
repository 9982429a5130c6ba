"""Where a task's record is until the task has finished, after which it is its job's reply.

There are two named values: one from the enqueue, and one from a worker whose call lasts or fails.
The first are written many at a time. A quick task thus costs no commit beyond those of its job.
"""

import os
import threading
from contextlib import suppress

import msgspec

from duto.control.locator import Locator
from duto.django.records import Record
from duto.errors import BrokerError
from duto.model.records import Write

GATHER_SECONDS = 0.05


class _Unwritten:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.writes: list[Write] = []


_unwritten: dict[tuple[int, Locator], _Unwritten] = {}
"""By process too, since a fork has none of its parent's threads."""


def note_enqueued(locator: Locator, id: str, record: Record, keep: float) -> None:
    key = os.getpid(), locator
    unwritten = _unwritten.get(key) or _unwritten.setdefault(key, _Unwritten())
    with unwritten.lock:
        unwritten.writes.append(
            Write(f"task/{id}/enqueued", msgspec.json.encode(record), keep=keep)
        )
        is_first = len(unwritten.writes) == 1
    # A delayed message cannot be found in its pipe, should this process die first.
    if locator.sandbox or record.run_after:
        _flush(locator)
    elif is_first:
        timer = threading.Timer(GATHER_SECONDS, _flush, [locator])
        timer.daemon = False  # So that Python waits for it as it exits.
        try:
            timer.start()
        except RuntimeError:  # It is exiting already.
            _flush(locator)


def note_started(locator: Locator, id: str, record: Record, keep: float) -> None:
    _write(locator, [Write(f"task/{id}/started", msgspec.json.encode(record), keep=keep)])


def latest(locator: Locator, id: str) -> Record | None:
    _flush(locator)
    notes = locator.call(lambda broker: broker.values([f"task/{id}/"]))
    found = notes.get(f"task/{id}/started") or notes.get(f"task/{id}/enqueued")
    return None if found is None else msgspec.json.decode(found.data, type=Record)


def _flush(locator: Locator) -> None:
    if unwritten := _unwritten.get((os.getpid(), locator)):
        with unwritten.lock:
            writes, unwritten.writes = unwritten.writes, []
        if writes:
            _write(locator, writes)


def _write(locator: Locator, writes: list[Write]) -> None:
    """A task runs without its notes, so this neither waits for a broker nor fails with it."""
    for _ in range(2):  # An idle connection may have ended.
        with suppress(BrokerError), locator.connections.borrow(locator.url) as broker:
            broker.write(writes)
            return
