"""Checking what `app.source` and `app.watch` are given, and naming what they declare."""

import codecs
import glob
import os
import re
from hashlib import blake2b
from pathlib import Path, PurePath

from duto.errors import UsageError
from duto.model.checks import check_number
from duto.model.schedules import Schedule
from duto.model.sources import PIPE_PREFIX, SourceSpec, WatchSpec
from duto.model.text import listed

RESCAN_SECONDS = 5.0
"""A network share tells of no change that another machine makes."""


def pipe_of_source(name: str) -> str:
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:60]
    digest = "" if plain == name else f"-{blake2b(name.encode(), digest_size=4).hexdigest()}"
    return PIPE_PREFIX + plain + digest


def watch_source(
    pattern: str | os.PathLike[str],
    settle: float,
    rows: bool,
    file_format: str | None,
    encoding: str,
) -> tuple[str, SourceSpec]:
    """Also gives a name, which stays as it is when wildcards are edited."""
    from duto.codecs.files import FileFormat

    if not isinstance(pattern, str | os.PathLike) or not os.fspath(pattern):
        raise UsageError(f'watch takes a pattern such as "inbox/*.pdf", not {pattern!r:.100}.')
    check_number("settle", settle, zero=True)
    if not rows and (file_format is not None or encoding != "utf-8"):
        raise UsageError("file_format and encoding have no effect without rows=True.")
    if file_format not in (None, *FileFormat):
        raise UsageError(f"file_format must be one of {listed(map(str, FileFormat))}.")
    try:
        codecs.lookup(encoding)
    except (LookupError, TypeError):
        raise UsageError(f'{encoding!r:.100} is not an encoding such as "cp1252".') from None
    path = Path(pattern).expanduser()
    parts = list(path.parts)
    if not glob.has_magic(str(path)) and (path.is_dir() or not path.suffix):
        parts.append("*")  # It names a folder.
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    folder, within = Path(*parts[:fixed]), PurePath(*parts[fixed:])
    words = re.findall(r"[^\W_]+", f"{folder.name if path.is_absolute() else folder} {within}")
    watch = WatchSpec(
        str(folder.absolute()), str(within), settle, bool(rows), file_format, encoding
    )
    return "_".join(["watch", *words]), SourceSpec(Schedule(RESCAN_SECONDS), watch)
