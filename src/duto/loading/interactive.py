"""Carrying code from a notebook or the prompt, which no worker could import, to the workers."""

import inspect
import io
import linecache
import marshal
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from msgspec import Struct

from duto.codecs import BodyTypes
from duto.errors import UsageError
from duto.model.plan import BodyPlan
from duto.model.text import one_line

_replaced: list[ModuleType] = []


def is_interactive() -> bool:
    main = vars(sys.modules["__main__"])
    has_file = Path(main.get("__file__") or "").is_file()
    return not has_file or hasattr(sys, "ps1") or "get_ipython" in main


def is_cell(frame: FrameType) -> bool:
    """Whether its code was typed into a notebook or at the prompt."""
    return frame.f_globals.get("__name__") == "__main__" and is_interactive()


def holds(value: object) -> bool:
    """Whether a notebook or the prompt has a name for it."""
    return is_interactive() and any(
        each is value for each in vars(sys.modules["__main__"]).values()
    )


def dump(code: Mapping[str, Any], types: BodyTypes) -> bytes:
    """The filters by name, and the pipeline's types, with all that they use."""
    for name, each in code.items():
        _check(f"Filter {name!r}", each)
    _check("A codec, or the type of a pipe,", types)
    main = vars(sys.modules["__main__"])
    names: dict[str, Any] = {}
    while True:
        _, defined = _dump((code, types, names))
        # A quoted annotation is looked up by name, when the worker reads it.
        quoted = {word for each in defined for word in _words_in_annotations(each)}
        if not (more := quoted & main.keys() - names.keys()):
            break
        names |= {name: main[name] for name in more}
    files = {each.__code__.co_filename for each in defined if isinstance(each, FunctionType)}
    return _dump((code, types, names, {file: linecache.getlines(file) for file in files}))[0]


def load(bodies: BodyPlan) -> None:
    """In a worker."""
    if bodies.pickled is not None and bodies.loaded is None:
        _replaced.append(sys.modules["__main__"])
        main = sys.modules["__main__"] = ModuleType("__main__")
        bodies.pickled_code, bodies.loaded, names, sources = pickle.loads(bodies.pickled)
        vars(main).update(names)
        for file, lines in sources.items():  # For tracebacks.
            linecache.cache[file] = (0, None, lines, file)


def _dump(value: object) -> tuple[bytes, list[Any]]:
    """Also gives the functions and classes in it that were defined interactively."""
    import cloudpickle  # Most programs never need it.

    defined = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, found: Any) -> Any:
            if isinstance(found, CodeType):  # cloudpickle would drop the name of its cell.
                return marshal.loads, (marshal.dumps(found),)
            reduced = super().reducer_override(found)
            if isinstance(found, type | FunctionType) and found.__module__ == "__main__":
                defined.append(found)
                if isinstance(found, type):
                    _fit_class(found, reduced)
            return reduced

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue(), defined


def _fit_class(cls: type, reduced: tuple[Any, ...]) -> None:
    if issubclass(cls, Struct):  # It would arrive with no fields.
        raise pickle.PicklingError(
            f"{cls.__name__} is a msgspec Struct, which cannot be rebuilt there as a dataclass can"
        )
    attributes, _ = reduced[2]
    attributes.pop("__msgspec_cache__", None)


def _words_in_annotations(owner: Any) -> list[str]:
    annotations = getattr(owner, "__annotations__", {}).values()
    quoted = re.findall(r"'([^']*)'", " ".join(map(repr, annotations)))
    return re.findall(r"\w+", " ".join(quoted))


def _check(what: str, value: object) -> None:
    if (error := _failure(value)) is None:
        return
    uses = ""
    for name, used in _names_used(value, set()):
        if not isinstance(used, type | FunctionType) and _failure(used):
            uses = f" It uses {name!r}, a {type(used).__name__}."
            break
    raise UsageError(
        f"{what} cannot be sent to a worker process ({one_line(str(error))}).{uses} Create such "
        "things inside the filter, or in the __init__ of a duto.Filter class, or move the code to "
        "a .py file."
    )


def _failure(value: object) -> Exception | None:
    try:
        _dump(value)
    except Exception as error:
        return error
    return None


def _names_used(value: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    if id(value) in seen or getattr(value, "__module__", None) != "__main__":
        return
    seen.add(id(value))
    used: Mapping[str, object] = getattr(value, "__dict__", {})
    if isinstance(value, FunctionType):
        found = inspect.getclosurevars(value)
        used = {**found.globals, **found.nonlocals}
    for name, each in used.items():
        if not name.startswith(("__", "_abc_")):
            yield name, each
        yield from _names_used(each, seen)
