"""Where a filter's calls spend their time.

`duto profile` asks in the named value `profile/PIPE/ID`, which holds the seconds. Each runner
answers in `profiled/ID/RUNNER`, as MessagePack. Both expire within minutes.
"""

from collections.abc import Iterable

from msgspec import Struct

REQUEST_PREFIX = "profile/"
ANSWER_PREFIX = "profiled/"
MOST_STACKS = 5000


class Frame(Struct, array_like=True, frozen=True):
    file: str
    line: int
    function: str


class Stack(Struct, array_like=True):
    frames: list[Frame]
    """Outermost first."""
    blamed: Frame
    """The innermost of the user's own code or, if there is none, of all."""
    text: str
    """Of that line."""
    seconds: float


def merged(stacks: Iterable[Stack]) -> list[Stack]:
    """The longest first."""
    found: dict[tuple[Frame, ...], Stack] = {}
    for stack in stacks:
        empty = Stack(stack.frames, stack.blamed, stack.text, 0.0)
        found.setdefault(tuple(stack.frames), empty).seconds += stack.seconds
    return sorted(found.values(), key=lambda stack: -stack.seconds)
