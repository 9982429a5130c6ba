"""Asking a filter's live workers, on every machine, where they spend their time."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
from msgspec import Struct

from duto.brokers import traits_of
from duto.control.catalog import Catalog, live_runners
from duto.control.locator import Locator
from duto.errors import DutoError, UsageError
from duto.model.checks import check_number
from duto.model.envelope import new_id
from duto.model.profiles import ANSWER_PREFIX, REQUEST_PREFIX, Frame, Stack, merged
from duto.model.records import Write
from duto.system import clock

MOST_SECONDS = 3600
REQUEST_SECONDS = 5.0
"""For how long runners can take up a request, and for how long a late answer is waited for."""


class Line(Struct):
    file: str
    line: int
    function: str
    share: float
    """Of the time in calls, waiting included. What libraries take counts for the line above."""
    text: str


class Profile(NamedTuple):
    stacks: list[Stack]
    runners: int
    silent: int
    """The runners that serve the filter, and did not answer."""

    def lines(self) -> list[Line]:
        """The largest share first."""
        seconds: dict[tuple[Frame, str], float] = defaultdict(float)
        for stack in self.stacks:
            seconds[stack.blamed, stack.text] += stack.seconds
        total = sum(seconds.values())
        lines = [Line(f.file, f.line, f.function, s / total, t) for (f, t), s in seconds.items()]
        return sorted(lines, key=lambda line: -line.share)


def take_profile(locator: Locator, name: str, seconds: float) -> Profile:
    check_number("--seconds", seconds, zero=False)
    if seconds > MOST_SECONDS:
        raise UsageError(f"A profile may take up to {MOST_SECONDS:,} seconds.")
    if not (traits := traits_of(locator.url)).is_store:
        raise UsageError(
            f"{traits.title} cannot reach runners, so a profile needs a store: SQLite, PostgreSQL "
            "or Redis. Put the pipeline there, with only its edge pipes on this broker."
        )
    pipe, id = locator.call(Catalog).pipe_of(name), new_id()
    if not (serving := sum(pipe in runner.workers for runner in locator.call(live_runners))):
        raise DutoError(f"No runner serves {name}, and only live workers can be sampled.")
    request = Write(f"{REQUEST_PREFIX}{pipe}/{id}", msgspec.json.encode(seconds))
    request.keep = REQUEST_SECONDS
    locator.call(lambda broker: broker.write([request]))
    clock.sleep(seconds)
    deadline = clock.now() + REQUEST_SECONDS
    while True:
        answers = locator.call(lambda broker: broker.values([f"{ANSWER_PREFIX}{id}/"])).values()
        if len(answers) >= serving or clock.now() > deadline:
            break
        clock.sleep(0.1)
    stacks = (msgspec.msgpack.decode(answer.data, type=list[Stack]) for answer in answers)
    silent = max(0, serving - len(answers))
    return Profile(merged(stack for each in stacks for stack in each), len(answers), silent)
