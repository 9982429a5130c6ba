"""Which Python files are the project's own, and when they change."""

from collections.abc import Generator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import watchfiles

from duto.cli.apps import file_of, split_target
from duto.errors import DutoError

_TURN_MS = 100
_GATHER_MS = 400
"""The longest that edits are gathered, which the store's own writes would otherwise prolong."""
_NOT_OWN = ("site-packages", "dist-packages", "node_modules", "__pycache__")


def project_folders(target: str) -> list[Path]:
    """The working folder and, if the pipeline's code is elsewhere, its folder or its package's."""
    source, _ = split_target(target)
    here, homes = Path.cwd().resolve(), []
    if file := file_of(source):
        home = file.resolve().parent
        while (home.parent / "__init__.py").exists() and home != home.parent:
            home = home.parent
        homes.append(home)
    else:
        with suppress(ImportError, ValueError):
            # Only the top name, since finding a submodule would import its package.
            if (spec := find_spec(source.partition(".")[0])) and spec.has_location:
                homes.append(Path(str(spec.origin)).resolve().parent)
    if here == here.parent and homes:  # As in a container with no WORKDIR.
        return homes
    homes = [home for home in homes if not set(home.parts) & set(_NOT_OWN)]
    return [here, *(h for h in homes if not (h.is_relative_to(here) and _is_own(h / "_.py", here)))]


def edits(folders: list[Path]) -> Generator[set[Path], None, None]:
    """Several times a second, the files that have changed. The watch has begun by the first."""
    try:
        for changes in watchfiles.watch(
            *folders,
            watch_filter=None,  # It would yield nothing for as long as other files kept changing.
            debounce=_GATHER_MS,
            rust_timeout=_TURN_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            files = {Path(name) for _, name in changes if name.endswith(".py")}
            yield {file for file in files if any(_is_own(file, folder) for folder in folders)}
    except (OSError, RuntimeError) as error:
        raise DutoError(
            f"--reload cannot watch {folders[0]}: {error}. Run it from the project's own folder, "
            "or set WATCHFILES_FORCE_POLLING=1."
        ) from None


def _is_own(file: Path, folder: Path) -> bool:
    if not file.is_relative_to(folder):
        return False
    inner = file.relative_to(folder)
    if any(part.startswith(".") or part in _NOT_OWN for part in inner.parts):
        return False
    return not any(_is_environment(folder / parent) for parent in inner.parents[:-1])


def _is_environment(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return False
