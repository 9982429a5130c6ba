"""What every reader gives: a record, or a fault at a line."""

from collections.abc import Callable

import msgspec

from duto.model.envelope import MAX_BODY_BYTES, MIB

Notify = Callable[[str], None]
"""Takes a notice about something that was passed over."""


class Record(msgspec.Struct, gc=False):
    """One message's body, and the line of the file on which it starts."""

    line: int
    body: bytes
    content_type: str
    hint: str | None = None


class Fault(Exception):
    """A cause and its remedy. `Source` adds the file's name."""

    def __init__(self, line: int, explanation: str) -> None:
        super().__init__(f"line {line}: {explanation}")
        self.line = line


def too_large(line: int, other_remedy: str = "") -> Fault:
    return Fault(
        line,
        f"this message is over the limit of {MAX_BODY_BYTES // MIB} MiB. "
        f"Split it, or send the path of a file that holds it.{other_remedy}",
    )


def quoted(text: str) -> str:
    """The user's text, made short and safe for one line of a terminal."""
    return repr(text if len(text) <= 40 else text[:40] + "...")
