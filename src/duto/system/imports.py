"""Keeping the standard library within reach when a user's file is named like one of its modules."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_INSTALLED = {"site-packages", "dist-packages"}
_HOME = Path(getattr(os, "__file__", sys.prefix)).parent


def _is_standard(path: str) -> bool:
    parts = Path(path).parts
    is_inside = Path(path).is_relative_to(_HOME) or not {"lib-dynload", "DLLs"}.isdisjoint(parts)
    return is_inside and _INSTALLED.isdisjoint(parts)


_STANDARD_PATH = [entry for entry in map(str, sys.path) if _is_standard(entry)]

reserved: set[str] = set()
"""Names that mean the standard module to everyone, since the user's file was given another."""


class _StandardFinder:
    """Gives Duto and other libraries the standard module. Users' code follows `sys.path`."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in sys.stdlib_module_names and (name in reserved or _is_library_importing()):
            return PathFinder.find_spec(name, _STANDARD_PATH)
        return None


def _is_library_importing() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
        ("importlib._bootstrap", "_frozen_importlib")
    ):
        frame = frame.f_back
    module, file = str(frame.f_globals.get("__name__")), str(frame.f_globals.get("__file__"))
    if module == "importlib":  # `import_module`, which is given the names of users' modules.
        return False
    is_installed = not _INSTALLED.isdisjoint(Path(file).parts)
    return is_installed or module.startswith("duto.") or _is_standard(file)


def protect_standard_modules() -> None:
    if PathFinder in sys.meta_path and _StandardFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _StandardFinder)


@contextmanager
def standard_modules() -> Iterator[None]:
    """Import libraries while the user's modules that have taken standard names are set aside."""
    taken = {
        name: sys.modules.pop(name)
        for name in sys.stdlib_module_names & sys.modules.keys()
        if (spec := getattr(sys.modules[name], "__spec__", None))
        and spec.has_location
        and not spec.origin.startswith(tuple(_STANDARD_PATH))
        and PathFinder.find_spec(name, _STANDARD_PATH)
    }
    try:
        yield
    finally:
        sys.modules.update(taken)


def name_clash(error: str) -> str:
    """A line to add to an error that quotes a standard module's name, if a user's file has it."""
    folders = [entry for entry in map(str, sys.path) if not _is_standard(entry)]
    for name in re.findall(r"'(\w+)", error.rpartition("\n")[2]):
        if name in sys.stdlib_module_names:
            spec = PathFinder.find_spec(name, folders)
            if spec and spec.origin:
                return f"\n{spec.origin} has the name of Python's own module {name!r}. Rename it."
    return ""
