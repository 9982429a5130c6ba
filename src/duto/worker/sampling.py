"""Sampling the stacks of a worker's calls, while its runner asks for that."""

import _thread
import gc
import linecache
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from duto.loading.versions import is_library
from duto.model.profiles import Frame, Stack
from duto.system import clock
from duto.worker.loop import EventLoop
from duto.worker.results import Progress

CHECK_SECONDS = 0.25
SAMPLE_SECONDS = 0.01
REST_RATIO = 100
"""Samples are at least this many times as far apart as they take."""
REPORT_SECONDS = 0.25
SWITCH_SECONDS = 0.0001
"""With Python's usual 5 ms, a sample would mostly fall on the next line that frees the GIL."""
MOST_FRAMES = 200

_HOP = str(Path(__file__).with_name("hop.py"))
_start_thread = _thread.start_new_thread  # Before gevent can replace it.
_own_thread = _thread.get_ident
_exponential = random.Random().expovariate

Place = tuple[str, int, str]


class Sampler:
    """A thread of its own, since a call may be too long to wait for."""

    def __init__(
        self, progress: Progress, loop: EventLoop, report: Callable[[list[Stack]], object]
    ) -> None:
        self._progress = progress
        self._loop = loop
        self._report = report
        self._services = {thread.ident for thread in threading.enumerate() if thread.daemon}
        """What the user's file started as it loaded is no part of a call."""
        _start_thread(self._serve, ())

    def _serve(self) -> None:
        self._services.add(_own_thread())
        while True:
            clock.sleep(CHECK_SECONDS)
            if self._progress.is_sampled:
                self._sample_while_asked()

    def _sample_while_asked(self) -> None:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        while self._progress.is_sampled:
            with suppress(Exception):  # It reads what other threads are changing.
                self._report(self._sample_for(REPORT_SECONDS))
        sys.setswitchinterval(usual)

    def _sample_for(self, seconds: float) -> list[Stack]:
        totals: dict[tuple[Place, ...], float] = defaultdict(float)
        began = last = clock.now()
        rest = SAMPLE_SECONDS
        while last - began < seconds and self._progress.is_sampled:
            # Exponential, so that samples never fall in step with a repeating call.
            clock.sleep(gap := min(rest * _exponential(1), 4 * rest))
            before, last = last, clock.now()
            # A sample stands for the mean gap, and for its wait while a call held the GIL.
            for places in self._stacks():
                totals[places] += rest + max(0.0, last - before - gap)
            rest = min(max(SAMPLE_SECONDS, REST_RATIO * (clock.now() - last)), 1.0)
        return [_stack(places, seconds) for places, seconds in totals.items()]

    def _stacks(self) -> list[tuple[Place, ...]]:
        threads = sys._current_frames().items()
        stacks = [_of_thread(frame) for id, frame in threads if id not in self._services]
        if self._loop.exists:
            tasks = sys.modules["asyncio"].all_tasks(self._loop.get())
            stacks += [list(_of_awaited(task.get_coro())) for task in tasks]
        in_calls = [stack for stack in stacks if any(place[0] == _HOP for place in stack)]
        # Threads and tasks that a call has started count too.
        others = [s for s in stacks if s not in in_calls and not all(is_library(p[0]) for p in s)]
        return [*map(_from_the_filter, in_calls), *map(tuple, others)] if in_calls else []


def _place(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_qualname


def _of_thread(frame: FrameType | None) -> list[Place]:
    places = []
    while frame is not None:
        places.append(_place(frame))
        frame = frame.f_back
    return places[::-1]


def _of_awaited(awaited: Any) -> Iterator[Place]:
    """Nothing for the task that is running, which its thread shows."""
    while awaited is not None and not getattr(awaited, "cr_running", False):
        if type(awaited).__name__ == "async_generator_asend":
            awaited = gc.get_referents(awaited)[0]
        kind = next((k for k in ("cr", "ag", "gi") if hasattr(awaited, f"{k}_frame")), None)
        if kind is None or (frame := getattr(awaited, f"{kind}_frame")) is None:
            return
        yield _place(frame)
        awaited = getattr(awaited, "gi_yieldfrom" if kind == "gi" else f"{kind}_await")


def _from_the_filter(stack: list[Place]) -> tuple[Place, ...]:
    last = max(index for index, place in enumerate(stack) if place[0] == _HOP)
    return tuple(stack[last + 1 :] or stack[last:])


def _stack(places: tuple[Place, ...], seconds: float) -> Stack:
    frames = [Frame(*place) for place in places[-MOST_FRAMES:]]
    own = [frame for frame in frames if not is_library(frame.file)]
    blamed = (own or frames)[-1]
    return Stack(frames, blamed, linecache.getline(blamed.file, blamed.line).strip()[:200], seconds)
