"""Noticing that two processes have imported different versions of the user's code."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(os.__file__).parent), "<frozen")


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages" in file


def of_imported_files() -> dict[str, str]:
    """A digest of each, by its path. Installed libraries are left out."""
    versions = {}
    for module in list(sys.modules.values()):
        with suppress(Exception):  # A lazy module may raise anything.
            file: str = vars(module)["__file__"]
            if file.endswith(".py") and not is_library(file) and file.isprintable():
                digest = blake2b(Path(file).read_bytes(), digest_size=8).hexdigest()
                versions[str(Path(file).absolute())] = digest
    return versions


class CodeVersions:
    """What a runner's processes have imported."""

    def __init__(self) -> None:
        self.edited: list[str] = []
        """The files of which they have imported more than one version."""
        self._first = of_imported_files()

    def add(self, versions: Mapping[str, str]) -> list[str]:
        """Gives the files that are newly found to differ."""
        differing = [
            f for f, digest in versions.items() if self._first.setdefault(f, digest) != digest
        ]
        new = [file for file in differing if file not in self.edited]
        self.edited += new
        return new
