"""Values as .NET's XmlSerializer writes them. It matches every element by its exact name."""

import dataclasses
import math
import re
import typing
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any
from uuid import UUID

import msgspec

from duto.model.envelope import MAX_NESTING

XSI = "http://www.w3.org/2001/XMLSchema-instance"
ARRAY = "ArrayOf"
RECORD = "Record"
"""What a dict is called, as it has no class to name it."""
INTEGERS = (
    *("int", "long", "short", "byte"),
    *("unsignedInt", "unsignedLong", "unsignedShort", "unsignedByte"),
)

_ANY = "anyType"
_NAMESPACES = f' xmlns:xsd="http://www.w3.org/2001/XMLSchema" xmlns:xsi="{XSI}"'
_NUMBERS = (*INTEGERS, "float", "double", "decimal")
_WIDENING = ("int", "long", "decimal", "double")
_SCALARS: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "int",
    float: "double",
    Decimal: "decimal",
    date: "dateTime",
    UUID: "guid",
    **dict.fromkeys((bytes, bytearray, memoryview), "base64Binary"),
}
_LISTS = (list, tuple, set, frozenset)
_SPECIAL = re.compile("[&<>\x00-\x08\x0b-\x1f\ufffe\uffff]")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# XML allows more letters than these, but every parser knows these.
_LETTERS = "A-Za-z\xc0-\xd6\xd8-\xf6\xf8-\u0131\u0410-\u044f\u3041-\u3094\u4e00-\u9fa5"
_NOT_IN_NAMES = re.compile(rf"^[0-9.-]|_(?=x[0-9A-Fa-f]{{4}})|[^{_LETTERS}0-9_.-]")


def write(value: object) -> bytes:
    """Raises `TypeError`, `ValueError` or `RecursionError` for a value that cannot travel."""
    kind = _kind(value)
    is_plain = kind in _NUMBERS or kind in _SCALARS.values() or isinstance(value, Enum)
    root = _element(kind, value, kind, 0, "" if is_plain else _NAMESPACES)
    return f'<?xml version="1.0"?>\n{root}'.encode()


def _element(tag: str, value: Any, declared: str | None, depth: int, attributes: str = "") -> str:
    """`declared` is the type that the reader expects here, if that is known."""
    if depth > MAX_NESTING:
        raise RecursionError
    tag = _name(tag)
    if value is None:
        return f'<{tag}{attributes} xsi:nil="true" />'
    kind = declared
    if declared in (None, _ANY) or isinstance(value, _LISTS) != str(declared).startswith(ARRAY):
        kind = _kind(value, depth)
    if declared == _ANY:
        attributes += _type_attribute(str(kind))
    if isinstance(value, _LISTS):
        item = _item_kind(str(kind))
        content = "".join([_element(item, one, item, depth + 1) for one in value])
    elif (text := _text(value)) is not None:
        content = _SPECIAL.sub(lambda m: _ENTITIES.get(m[0]) or f"&#x{ord(m[0]):X};", text)
        if text.isspace():
            attributes += ' xml:space="preserve"'
    else:
        if declared not in (None, _ANY, own := _kind(value)) and own != RECORD:
            attributes += _type_attribute(own)  # A subclass.
        content = "".join([_element(*member, depth + 1) for member in _members(value)])
    return f"<{tag}{attributes}>{content}</{tag}>" if content else f"<{tag}{attributes} />"


def _name(name: str) -> str:
    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"_x{code:04X}_" if code <= 0xFFFF else f"_x{code:08X}_"

    return _NOT_IN_NAMES.sub(escape, name)


def _type_attribute(kind: str) -> str:
    if kind == "guid":
        return ' xmlns:ms="http://microsoft.com/wsdl/types/" xsi:type="ms:guid"'
    prefix = "xsd:" if kind in _NUMBERS or kind in _SCALARS.values() else ""
    return f' xsi:type="{prefix}{_name(kind)}"'


def _text(value: object) -> str | None:
    """`None` for what is not a single value."""
    match value:
        case Enum():
            if value.name not in type(value).__members__:
                raise ValueError(f"{value!r} is not one member of its enum")
            return value.name
        case bool():
            return "true" if value else "false"
        case float() if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "INF" if value > 0 else "-INF"
        case str() | int() | float() | UUID():
            return str(value)
        case Decimal():
            if not value.is_finite() or value.copy_abs() >= 2**96:
                raise ValueError(f".NET's decimal cannot hold {value}")
            return f"{value:f}"
        case datetime():
            if (value.utcoffset() or timedelta()) % timedelta(minutes=1):
                raise ValueError(".NET's time zones are whole minutes")
            return value.isoformat().replace("+00:00", "Z")
        case date():
            return datetime.combine(value, time()).isoformat()
        case bytes() | bytearray() | memoryview():
            return b64encode(value).decode()
    return str(value) if type(value).__module__.startswith("pydantic") else None


def _members(value: Any) -> list[tuple[str, Any, str | None]]:
    if isinstance(value, Mapping):
        if not all(isinstance(name, str) and name for name in value):
            raise TypeError("in XML the keys of a dict must be text, and not empty")
        return [(name, one, None if type(one) is str else _ANY) for name, one in value.items()]
    cls: type = type(value)
    members = [(tag, getattr(value, name), kind) for name, tag, kind in _fields(cls)]
    # .NET would read a nil string as empty, so null members are left out.
    return [member for member in members if member[1] not in (None, msgspec.UNSET)]


@cache
def _fields(cls: Any) -> list[tuple[str, str, str | None]]:
    """Each field's name, tag and declared type."""
    if hasattr(cls, "model_fields"):
        return [
            (name, field.serialization_alias or name, _declared(field.annotation))
            for name, field in cls.model_fields.items()
            if not field.exclude
        ]
    if issubclass(cls, msgspec.Struct):
        names = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
    elif dataclasses.is_dataclass(cls):
        names = {field.name: field.name for field in dataclasses.fields(cls)}
    elif hasattr(cls, "__attrs_attrs__"):
        names = {field.name: field.name for field in cls.__attrs_attrs__}
    else:
        raise TypeError(f".NET's XML has no {cls.__name__}")
    hints = {}
    with suppress(NameError):  # The values then name their own types.
        hints = typing.get_type_hints(cls, include_extras=True)
    return [(name, tag, _declared(hints.get(name))) for name, tag in names.items()]


def _declared(hint: Any) -> str | None:
    """The .NET type that an annotation stands for, unless that depends on the value."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return next((mark for mark in arguments[1:] if mark in _NUMBERS), _declared(arguments[0]))
    inner = {_declared(one) for one in arguments if one not in (NoneType, ...)}
    only = next(iter(inner)) if len(inner) == 1 else None
    if origin in (typing.Union, UnionType):
        return only
    if origin in _LISTS:
        return only and _array_of(only)
    if hint in (Any, object):
        return _ANY
    if hint is int or not isinstance(hint, type) or issubclass(hint, (*_LISTS, dict)):
        return None
    return _class_kind(hint)


def _kind(value: Any, depth: int = 0) -> str:
    cls = type(value)
    if depth > MAX_NESTING:
        raise RecursionError
    if value is None:
        return _ANY
    if cls is int and not -(2**31) <= value < 2**31:
        if abs(value) >= 2**96:
            raise ValueError(".NET's XML has no integer this large")
        return "long" if -(2**63) <= value < 2**63 else "decimal"
    if not isinstance(value, _LISTS):
        return RECORD if isinstance(value, Mapping) else _class_kind(cls)
    if cls.__name__.startswith(ARRAY):
        return cls.__name__
    kinds = {_kind(one, depth + 1) for one in value if one is not None}
    if all(kind.startswith(ARRAY) for kind in kinds):
        # An empty list among lists takes their type.
        kinds = {_kind(one, depth + 1) for one in value if one and len(kinds) > 1} or kinds
    is_rounded = "double" in kinds and (
        "decimal" in kinds or any(type(one) is int and float(one) != one for one in value)
    )
    if kinds and kinds <= set(_WIDENING) and not is_rounded:
        return _array_of(max(kinds, key=_WIDENING.index))
    return _array_of(kinds.pop() if len(kinds) == 1 else _ANY)


def _class_kind(cls: type) -> str:
    if issubclass(cls, Enum) or (cls is not float and cls.__name__ in _NUMBERS):
        return cls.__name__
    if cls.__module__.startswith("pydantic"):
        return "string"  # URLs and the like.
    return next((kind for base, kind in _SCALARS.items() if issubclass(cls, base)), cls.__name__)


def _array_of(kind: str) -> str:
    return ARRAY + kind[:1].upper() + kind[1:]


def _item_kind(array: str) -> str:
    item = array.removeprefix(ARRAY)
    lowered = item[:1].lower() + item[1:]
    return lowered if lowered in (*_NUMBERS, *_SCALARS.values(), _ANY) else item
