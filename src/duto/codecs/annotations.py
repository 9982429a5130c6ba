"""Reading type annotations, however a Python version spells them."""

import re
import typing
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin

from duto.codecs.models import fields_of, is_model


def is_alias(annotation: Any) -> bool:
    """Made by a `type` statement, or by its backport."""
    return type(get_origin(annotation) or annotation).__name__ == "TypeAliasType"


def substitute(annotation: Any, arguments: dict[Any, Any]) -> Any:
    """With its type variables filled in."""
    if isinstance(annotation, typing.TypeVar):
        return arguments.get(annotation, annotation)
    if get_origin(annotation) and (variables := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(arguments.get(variable, variable) for variable in variables)]
    return annotation


def unalias(annotation: Any) -> Any:
    """What a `type` alias or a `NewType` stands for."""
    if is_alias(annotation):
        alias = get_origin(annotation) or annotation
        arguments = dict(zip(alias.__type_params__, get_args(annotation), strict=False))
        return unalias(substitute(alias.__value__, arguments))
    if isinstance(annotation, typing.NewType):
        return unalias(annotation.__supertype__)
    return Any if annotation is object else NoneType if annotation is None else annotation


def bare(annotation: Any) -> Any:
    """Without aliases and `Annotated`."""
    annotation = unalias(annotation)
    return bare(annotation.__origin__) if get_origin(annotation) is Annotated else annotation


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, UnionType)


def members(annotation: Any) -> list[Any]:
    """The members of a union, or else the annotation alone."""
    if not is_union(union := bare(annotation)):
        return [annotation]
    return [member for argument in get_args(union) for member in members(argument)]


def class_of(annotation: Any) -> Any:
    """`list` for `list[int]`."""
    annotation = bare(annotation)
    return get_origin(annotation) or annotation


def name_of(cls: Any) -> str:
    """What hints and notes call a class."""
    if isinstance(cls, type) and issubclass(cls, Path):
        return "Path"
    return str(getattr(cls, "__qualname__", "")).partition("[")[0].rpartition("<locals>.")[2]


def field_types(annotation: Any) -> dict[str, Any]:
    """The annotation of each field of a model or `TypedDict`, which may be generic."""
    cls, given = class_of(annotation), get_args(bare(annotation))
    arguments = dict(zip(getattr(cls, "__parameters__", ()), given, strict=False))
    return {field.name: substitute(field.annotation, arguments) for field in fields_of(cls)}


def mentioned(annotation: Any) -> Iterator[Any]:
    """Every class and type variable that a value of this type may hold, fields included."""
    seen: list[Any] = []
    pending = [annotation]
    while pending:
        if (each := bare(pending.pop())) in seen:
            continue
        seen.append(each)
        if get_origin(each) is Literal:
            pending += map(type, get_args(each))
            continue
        pending += get_args(each)
        if isinstance(cls := class_of(each), type | typing.TypeVar) and not is_union(each):
            yield cls
        if is_model(cls) or is_typed_dict(cls):
            with suppress(NameError):  # Nothing can be annotated with such a class.
                pending += field_types(each).values()


def shape_of(annotation: Any) -> str:
    """Differs between annotations that may take different bodies, and not between processes."""
    described = [repr(annotation)]
    for cls in mentioned(annotation):
        if is_model(cls) or is_typed_dict(cls):
            with suppress(NameError):
                described.append(repr(getattr(cls, "model_fields", None) or fields_of(cls)))
        described += getattr(cls, "__members__", ())
    # A script's classes are in `__main__` or not, as it was run or imported.
    return re.sub(r"\b(?:[A-Za-z_]\w*\.)+| at 0x\w+", "", " ".join(described))


def is_typed_dict(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__required_keys__")
