"""One view of classes with fields: dataclasses, named tuples, attrs, msgspec and pydantic."""

import dataclasses
import typing
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "__struct_fields__", "__pydantic_fields_set__")
_UNSET = msgspec.UNSET


class Field(NamedTuple):
    name: str
    key: str
    """What its library calls it in a body."""
    annotation: Any
    argument: str | None = None
    """What the constructor calls it, if it takes it."""
    is_required: bool = True
    is_excluded: bool = False
    """Its owner has asked that it is never written."""


def is_pydantic(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "model_validate")


def is_pydantic_dataclass(cls: Any) -> bool:
    return dataclasses.is_dataclass(cls) and "__pydantic_fields__" in dir(cls)


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_model(cls: Any) -> bool:
    return isinstance(cls, type) and _has_fields(cls)


@lru_cache(maxsize=1024)
def _has_fields(cls: type) -> bool:
    return is_named_tuple(cls) or any(hasattr(cls, mark) for mark in _MARKS)


@lru_cache(maxsize=1024)
def fields_of(cls: Any) -> list[Field]:
    """Also of a `TypedDict`. Raises `NameError` if an annotation cannot be resolved."""
    if is_pydantic(cls):
        return [
            Field(n, f.serialization_alias or n, f.annotation, n, f.is_required(), bool(f.exclude))
            for n, f in cls.model_fields.items()
        ]
    if issubclass(cls, msgspec.Struct):
        described = msgspec.structs.fields(cls)
        return [Field(f.name, f.encode_name, f.type, f.name, f.required) for f in described]
    hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    return [
        Field(name, name, _unqualified(hints.get(name, Any)), argument, is_required)
        for name, argument, is_required in _declared(cls, hints)
    ]


def _declared(cls: Any, hints: dict[str, Any]) -> list[tuple[str, str | None, bool]]:
    if is_pydantic_dataclass(cls):
        described = cls.__pydantic_fields__.items()
        return [
            (name, None if f.init is False else f.alias or name, f.is_required())
            for name, f in described
            if not f.init_var
        ]
    if dataclasses.is_dataclass(cls):
        missing = dataclasses.MISSING
        return [
            (
                f.name,
                f.name if f.init else None,
                f.init and f.default is f.default_factory is missing,
            )
            for f in dataclasses.fields(cls)
        ]
    if hasattr(cls, "__attrs_attrs__"):
        from attr import NOTHING

        for f in cls.__attrs_attrs__:
            hints.setdefault(f.name, f.type or Any)
        return [
            (f.name, f.alias if f.init else None, f.init and f.default is NOTHING)
            for f in cls.__attrs_attrs__
        ]
    if is_named_tuple(cls):
        return [(name, name, name not in cls._field_defaults) for name in cls._fields]
    return [(name, name, name in cls.__required_keys__) for name in hints]


def _unqualified(annotation: Any) -> Any:
    qualifier = getattr(typing.get_origin(annotation), "_name", None)
    if qualifier in ("Final", "Required", "NotRequired", "ReadOnly"):
        return _unqualified(typing.get_args(annotation)[0])
    return annotation


def unlike_keys(record: Any, value: Any) -> int:
    """How many keys only the record type has, or only the plain value."""
    if not isinstance(value, dict):
        return 0
    return len({field.key for field in fields_of(record)} ^ value.keys())


def state_of(model: Any) -> dict[str, Any]:
    """The values that make two instances equal, by name."""
    cls: type = type(model)
    state = {field.name: getattr(model, field.name, _UNSET) for field in fields_of(cls)}
    if is_pydantic(cls):
        state |= model.__pydantic_extra__ or {}
        # Locks and clients are compared by identity. Each instance makes its own.
        private = (model.__pydantic_private__ or {}).items()
        state |= {n: v for n, v in private if v is None or _has_equality(type(v))}
    return {name: value for name, value in state.items() if value is not _UNSET}


def _has_equality(cls: type) -> bool:
    return any("__eq__" in vars(base) for base in cls.__mro__[:-1]) or issubclass(cls, Enum)


def construct(cls: Any, values: dict[str, Any]) -> Any:
    """Through its own constructor, which checks and converts. Not for pydantic."""
    given = [field for field in fields_of(cls) if field.name in values]
    model = cls(**{field.argument: values[field.name] for field in given if field.argument})
    return _overwrite(model, {f.name: values[f.name] for f in given if not f.argument})


def rebuild(cls: Any, state: dict[str, Any]) -> Any:
    """The reverse of `state_of`. No converter or validator changes a value a second time."""
    names = [field.name for field in fields_of(cls)]
    if lacking := [f.name for f in fields_of(cls) if f.is_required and f.name not in state]:
        raise LookupError(f"{cls.__name__} needs {lacking[0]!r}")
    values = {name: state[name] for name in names if name in state}
    if is_pydantic(cls):
        model = cls.model_construct(**values)
        vars(model).update(values)
        for name in state.keys() - values.keys():
            is_private = name in cls.__private_attributes__
            if (
                rest := model.__pydantic_private__ if is_private else model.model_extra
            ) is not None:
                rest[name] = state[name]
        return model
    if is_named_tuple(cls):
        return cls(**values)
    with suppress(Exception):  # The constructor may set more than the fields, so it comes first.
        return _overwrite(construct(cls, values), values)
    return _overwrite(object.__new__(cls), values)


def _overwrite(model: Any, values: dict[str, Any]) -> Any:
    force = (
        msgspec.structs.force_setattr if isinstance(model, msgspec.Struct) else object.__setattr__
    )
    for name, value in values.items():
        force(model, name, value)
    return model
