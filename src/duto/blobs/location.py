"""Where blobs are kept: a folder, or an fsspec URL."""

import re
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from duto.errors import DutoError, UsageError

_FOLDER = "file://"
# A chain's outer layers, as in simplecache::s3://bucket, and its last link if that is local.
_LOCAL = re.compile(r"(?s)((?:\w+::)*)(?:file://|local://)?((?:(?!://).)*)")
# Greedy, because people leave @ and / in passwords unescaped. Over HTTP a lone name is a token.
_CREDENTIALS = re.compile(r"(?s)(?<=://)[^/:]*:(?!:\w+(?:://|::)).*@|(?<=http://|ttps://)[^/]*@")
_SECRET_OPTION = re.compile(r"(?i)([?&;]\w*(?:password|secret|token|sig)\w*=)[^&]*")


class Place(NamedTuple):
    files: Any
    """An fsspec file system."""
    root: str
    is_local: bool


def location_of(blobs: str | PathLike[str] | None) -> str | None:
    """A URL that means the same in every process, whatever its working folder."""
    if blobs is None:
        return None
    if not isinstance(blobs, str | PathLike) or not blobs:
        raise UsageError(f"blobs must be a folder or an fsspec URL, not {blobs!r:.100}.")
    layers, folder = "", blobs
    if isinstance(blobs, str):
        if not (local := _LOCAL.fullmatch(blobs)) or local[0].startswith(f"{_FOLDER}/"):
            return blobs
        layers, folder = local[1], local[2]
    return f"{layers}{_FOLDER}{Path(folder).expanduser().absolute().as_posix()}"


def without_secrets(location: str) -> str:
    """Fit for logs and records, yet still the same place: an @ may name a container or a user."""
    if _LOCAL.fullmatch(location):
        return location
    return _SECRET_OPTION.sub(r"\1***", _CREDENTIALS.sub("", location))


def open_place(location: str) -> Place:
    try:
        import fsspec
        from fsspec.implementations.cached import CachingFileSystem
        from fsspec.implementations.local import LocalFileSystem
    except ImportError:
        raise UsageError(
            'blobs= needs Duto\'s blobs extra. In your clone of Duto, run: pip install ".[blobs]"'
        ) from None
    shown = without_secrets(location)
    try:
        if location.startswith(_FOLDER):  # fsspec would take a :: in its name for a chain.
            return Place(LocalFileSystem(), fsspec.core.strip_protocol(location), is_local=True)
        files, root = fsspec.url_to_fs(location)
    except (ImportError, ValueError, TypeError) as error:
        raise UsageError(
            f"blobs={shown!r} cannot be used: {error}. Give a folder or an fsspec URL."
        ) from None
    except Exception as error:
        raise DutoError(f"Cannot open {shown}: {error}. Check blobs=.") from None
    # A blob is read once, and a cache would keep its copy for ever.
    while isinstance(files, CachingFileSystem):
        files = files.fs
    return Place(files, root, isinstance(files, LocalFileSystem))
