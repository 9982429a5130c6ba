"""Where blobs are kept: a folder, or an fsspec URL."""

from os import PathLike
from pathlib import Path

from duto.errors import UsageError


def location_of(blobs: str | PathLike[str] | None) -> str | None:
    if blobs is None or (isinstance(blobs, str) and "://" in blobs):
        return blobs
    if not isinstance(blobs, str | PathLike) or not blobs:
        raise UsageError(f"blobs must be a folder or an fsspec URL, not {blobs!r:.100}.")
    return f"file://{Path(blobs).expanduser().absolute().as_posix()}"
