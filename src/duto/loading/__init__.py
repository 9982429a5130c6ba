"""Importing users' code, in the runner's process and again in each worker's."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from duto.errors import DutoError, UsageError, descriptor_shortage
from duto.model.plan import CodeRef
from duto.model.text import storable
from duto.system import forks, imports

MAX_FAILURE_CHARACTERS = 100_000

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_importing: list[str] = []

url_overrides: dict[tuple[str, str | None], str] = {}
"""The URL that the running pipeline really uses, by its name and the URL in its code."""

imports.protect_standard_modules()


class CodeError(DutoError):
    """Users' code failed to load. The text ends with their traceback."""


def refuse_while_importing(call: str) -> None:
    if _importing:
        raise UsageError(
            f"{_importing[-1]} calls {call} when it is imported, and every worker imports it. "
            'Move the call under `if __name__ == "__main__":`.'
        )


@contextmanager
def _guarded(what: str) -> Iterator[None]:
    _importing.append(what)
    try:
        with forks.ending_children():
            yield
    finally:
        _importing.pop()


def import_path() -> list[str]:
    """This process's, for another to use."""
    return [str(Path(entry).absolute()) for entry in sys.path]


def import_file(path: Path) -> ModuleType:
    """Import a script as Python would run it: with its neighbours importable."""
    path = path.absolute()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    if (path.parent / "__init__.py").exists() and path.stem.isidentifier():
        return _import_from_package(path)
    name = path.stem.replace(".", "_")
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    if name in sys.modules or name in sys.stdlib_module_names:
        imports.reserved.add(name)
        name = f"_duto_{name}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file. Give file.py or module[:name].")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _guarded(path.name):
        spec.loader.exec_module(module)
    return module


def _import_from_package(path: Path) -> ModuleType:
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return import_module(".".join(path.relative_to(root).with_suffix("").parts))


def import_module(name: str) -> ModuleType:
    with _guarded(name):
        return importlib.import_module(name)


def import_referred(ref: CodeRef) -> ModuleType:
    return import_file(Path(ref.file)) if ref.file else import_module(ref.module)


def load(ref: CodeRef, filter_name: str) -> Any:
    module = import_referred(ref)
    try:
        found = reduce(getattr, ref.attribute.split("."), module)
        return vars(found)["_declared"].code[filter_name] if ref.through_pipeline else found
    except (AttributeError, KeyError):
        raise not_importable(filter_name) from None


def locate(code: Any, pipeline: object, filter_name: str) -> CodeRef:
    """How a new process can find a filter: by its own name, or through its pipeline's."""
    home = sys.modules.get(getattr(code, "__module__", ""))
    path = getattr(code, "__qualname__", "")
    if home and _attribute(home, path) is code:
        return _reference(home, path, filter_name, through_pipeline=False)
    # A script comes last, since it may have only imported the pipeline.
    for module in sorted(sys.modules.values(), key=lambda m: m is sys.modules.get("__main__")):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is pipeline:
                return _reference(module, name, filter_name, through_pipeline=True)
    raise not_importable(filter_name)


def _attribute(owner: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        owner = getattr(owner, name, None)
    return owner


def locate_module(module: ModuleType) -> CodeRef:
    return _reference(module, "", module.__name__, through_pipeline=False)


def _reference(module: ModuleType, path: str, filter_name: str, through_pipeline: bool) -> CodeRef:
    name = module.__spec__.name if module.__spec__ else module.__name__
    file = getattr(module, "__file__", None)
    if "." in name or hasattr(module, "__path__") or name in sys.builtin_module_names:
        return CodeRef(name, None, path, through_pipeline)
    if file is None or not Path(file).is_file():
        raise not_importable(filter_name)
    is_library = name in sys.stdlib_module_names or not file.endswith(".py")
    return CodeRef(name, None if is_library else file, path, through_pipeline)


def not_importable(filter_name: str) -> UsageError:
    return UsageError(
        f"Filter {filter_name!r} cannot be imported by a worker process. Define it at the top "
        'level of a .py file, outside functions and `if __name__ == "__main__":`.'
    )


def class_name(error: BaseException) -> str:
    """With its module, and read past any metaclass."""
    module, name = (vars(type)[key].__get__(type(error)) for key in ("__module__", "__qualname__"))
    return f"{module}.{name}" if type(module) is str and module != "builtins" else str(name)


def portable_name(cls: type) -> str:
    """What a class is called in a worker too, where a script is imported and not run."""
    module = cls.__module__.removeprefix("_duto_")
    if module == "__main__" and (file := getattr(sys.modules[module], "__file__", None)):
        module = Path(file).stem.replace(".", "_")
    return f"{module}.{cls.__qualname__}"


def is_among_classes(error: BaseException, names: Collection[str]) -> bool:
    """`names` are portable ones. A script may be imported as part of its package."""
    endings = tuple(f".{name}" for name in names)
    return any(f".{portable_name(cls)}".endswith(endings) for cls in type(error).__mro__)


def user_traceback(error: BaseException) -> str:
    """A traceback that starts at the user's own code. It never raises."""
    frames = vars(BaseException)["__traceback__"].__get__(error)
    while frames and frames.tb_frame.f_code.co_filename.startswith(
        (_PACKAGE, "<frozen importlib", importlib.__file__)
    ):
        frames = frames.tb_next
    with suppress(BaseException):
        return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    with suppress(BaseException):
        stack = "".join(traceback.format_tb(frames))
        return f"Traceback (most recent call last):\n{stack}{class_name(error)}"
    return class_name(error)


def load_failure(error: BaseException) -> str:
    """The traceback of code that failed to load, and any cause of it that Duto can see."""
    text = storable(user_traceback(error), MAX_FAILURE_CHARACTERS)
    if shortage := descriptor_shortage(error):
        return f"{text}\n{shortage}"
    return text + imports.name_clash(text)
