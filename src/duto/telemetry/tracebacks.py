"""An exception that stands in for a worker's, made from its printed traceback.

Error trackers read types and frames, not text. The user's own class is never imported or called.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, FunctionType, TracebackType
from typing import NamedTuple

_MOST_LINKS = 20
_LINK = re.compile(
    r"\n\n(?:The above exception was the direct cause of the following exception"
    r"|During handling of the above exception, another exception occurred):\n\n"
)
_NEXT_MEMBER = re.compile(r"(?m)^ +\+-[-+]*(?: \S+ -+)?$\n?")
_MARGIN = re.compile(r"(?m)^ +[|+] ?")
_FRAME = re.compile(r'(?m)^  File "(.+)", line (\d{1,9}), in (.+)$')
# What follows an ellipsis is the rest of a line that was cut.
_SUMMARY = re.compile(r"(?m)(?<!^…\n)^([^\W\d][\w.<>]*)(?:: |$)")


class Printed(NamedTuple):
    type: str
    frames: tuple[tuple[str, str, str], ...]
    """The file, line and function of each."""
    message: str


def parse(traceback: str) -> list[Printed]:
    """Each exception after its cause. A group's first member counts as its cause."""
    chain: list[Printed] = []
    for text in _LINK.split(traceback)[-_MOST_LINKS:]:
        if text.startswith("  + Exception Group"):
            chain += reversed(list(_group(text)))
        else:
            chain += _exception(text)
    return chain


def _group(text: str) -> Iterator[Printed]:
    for member in _NEXT_MEMBER.split(text)[:_MOST_LINKS]:
        member = _LINK.split(_MARGIN.sub("", member).rstrip())[-1]
        yield from _exception(member)
        if not member.startswith("Exception Group"):
            return


def _exception(text: str) -> Iterator[Printed]:
    if summary := _SUMMARY.search(text):
        frames = _FRAME.findall(text, 0, summary.start())
        yield Printed(summary[1], tuple(frames), text[summary.end() :])


def rebuild(chain: list[Printed]) -> Exception | None:
    cause = None
    for printed in chain:
        module, name = _split_type(printed.type)
        names = {"__module__": module or "builtins", "__qualname__": name}
        error: Exception = type(name.rpartition(".")[2], (Exception,), names)(printed.message)
        frames = None
        for file, line, function in reversed(printed.frames):
            frames = TracebackType(frames, _frame(file, int(line), function), -1, int(line))
        error.__cause__ = cause
        cause = error.with_traceback(frames)
    return cause


def _split_type(dotted: str) -> tuple[str, str]:
    outer, is_local, inner = dotted.partition(".<locals>")
    module, _, name = outer.rpartition(".")
    return module, name + is_local + inner


def _never_run() -> Iterator[None]:
    yield


def _frame(file: str, line: int, function: str) -> FrameType:
    """A generator's frame has no caller and no variables, so it shows nothing of the runner."""
    code = _never_run.__code__.replace(
        co_filename=file, co_name=function, co_qualname=function, co_firstlineno=line
    )
    frame: FrameType = FunctionType(code, {"__name__": _module_of(Path(file))})().gi_frame
    return frame


def _module_of(file: Path) -> str:
    """Trackers group by it, and tell the user's code from a library's."""
    roots = [root for root in sys.path if isinstance(root, str) and file.is_relative_to(root)]
    folders = file.relative_to(max(roots, key=len)).parts[:-1] if roots else ()
    return ".".join([*folders, file.stem]).removesuffix(".__init__")
