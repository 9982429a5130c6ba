"""Writes finished books. A filter can run twice after a crash, so a repeat must do no harm."""

import hashlib
import os
import re
from pathlib import Path


def file_name(buyer: str, book: str, pages: list[int]) -> str:
    """The same for the same order. The digest parts orders whose readable halves are alike."""
    digest = hashlib.sha256(repr((buyer, book, pages)).encode()).hexdigest()[:12]
    return f"{_slug(buyer)}_{_slug(Path(book).stem)}_{digest}.pdf"


def _slug(text: str) -> str:
    return "-".join(re.findall(r"\w+", text))[:28] or "unnamed"


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the whole file or none, and it is on disk before Duto forgets the message."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # Only there can a folder's new entry be flushed.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
