"""What .NET's XmlSerializer wrote, as plain values.

The XML does not say whether a member is text, a number, a list or a class, so the annotation does.
"""

import re
from base64 import b64decode
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID
from xml.etree.ElementTree import Element

from msgspec import ValidationError
from msgspec import inspect as types

from duto.codecs.rows import RECORDS, alternatives, folded
from duto.codecs.xml_parsing import parse
from duto.codecs.xml_writing import ARRAY, INTEGERS, RECORD, XSI

_ANY = types.AnyType()
_ESCAPE = re.compile(r"_x((?![Dd][89A-Fa-f])[0-9A-Fa-f]{4}|00(?:0[1-9A-F]|10)[0-9A-F]{4})_")
_SEQUENCES = (types.CollectionType, types.TupleType, types.NamedTupleType)


def _day(text: str) -> date | datetime:
    moment = datetime.fromisoformat(text)
    return moment.date() if moment.time() == time() else moment


_SCALARS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(INTEGERS, int),
    "string": str,
    "char": lambda text: chr(int(text)).encode().decode(),
    "boolean": {"true": True, "1": True, "false": False, "0": False}.__getitem__,
    "double": float,
    "float": float,
    "decimal": Decimal,
    # Cuts the seventh decimal. Rounding it would take DateTime.MaxValue out of range.
    "dateTime": datetime.fromisoformat,
    "date": _day,
    "guid": UUID,
    "base64Binary": lambda text: b64decode("".join(text.split()), validate=True),
}
_ANNOTATED: dict[type[types.Type], str] = {
    types.IntType: "long",
    types.BoolType: "boolean",
    types.FloatType: "double",
    types.DecimalType: "decimal",
    types.DateTimeType: "dateTime",
    types.DateType: "date",
    types.UUIDType: "guid",
    types.BytesType: "base64Binary",
    types.ByteArrayType: "base64Binary",
}


class _Member(NamedTuple):
    name: str
    type: types.Type


def read(body: bytes, wanted: types.Type = _ANY) -> Any:
    """Raises `DecodeError` or `ValidationError`. The result has yet to be converted to `wanted`."""
    root = parse(body)
    return _value(root, wanted, root.tag)


def _value(element: Element, wanted: types.Type, kind: str = "") -> Any:
    """`kind` is the .NET type, which the tag gives for a root or an item but not for a member."""
    if element.get(f"{{{XSI}}}nil") in ("true", "1"):
        return None
    kind = element.get(f"{{{XSI}}}type", kind).rpartition(":")[2]
    choices = alternatives(wanted)
    if kind in _SCALARS and not len(element):
        return _scalar(element, choices, kind)
    has_text = not len(element) and bool((element.text or "").strip())
    is_list = kind.startswith(ARRAY) or (kind != RECORD and _looks_like_list(element))
    sequences = [choice for choice in choices if isinstance(choice, _SEQUENCES)]
    records = [choice for choice in choices if _is_record(choice)]
    if has_text:
        return _scalar(element, choices)
    if sequences and (is_list or not (records or kind)):
        return _items(element, sequences[0])
    if records and not kind.startswith(ARRAY):
        named = [one for one in records if hasattr(one, "cls") and one.cls.__name__ == kind]
        return _record(element, (named or records)[0])
    if is_list:
        return _items(element, _ANY)
    if kind or _children(element):
        return _record(element, _ANY)
    return _scalar(element, choices)


def _is_record(choice: types.Type) -> bool:
    return isinstance(choice, (*RECORDS, types.DictType, types.CustomType))


def _looks_like_list(element: Element) -> bool:
    tags = {child.tag for child in element}
    if len(tags) != 1:
        return False
    [tag] = tags
    is_item = tag in _SCALARS or tag == "anyType" or tag.startswith(ARRAY)
    return len(element) > 1 or is_item or element.tag.endswith(f"{tag}s")


def _scalar(element: Element, choices: list[types.Type], kind: str = "") -> Any:
    text = element.text or ""
    only = choices[0] if len(choices) == 1 else _ANY
    if isinstance(only, types.EnumType):
        member = only.cls.__members__.get(text.strip())
        return text if member is None else member.value
    if isinstance(only, types.StrType) and kind not in ("base64Binary", "char"):
        return text
    if not kind or (kind, type(only)) in (
        ("dateTime", types.DateType),
        ("decimal", types.FloatType),
    ):
        kind = _ANNOTATED.get(type(only), "string")
    try:
        return text if kind == "string" else _SCALARS[kind](text.strip())
    except (ValueError, KeyError, ArithmeticError):
        raise ValidationError(f"<{element.tag}> holds {text[:40]!r}, not a {kind}") from None


def _items(element: Element, wanted: types.Type) -> list[Any]:
    by_place = dict(enumerate(getattr(wanted, "item_types", ())))
    item_type = getattr(wanted, "item_type", _ANY)
    return [_value(item, by_place.get(n, item_type), item.tag) for n, item in enumerate(element)]


def _children(element: Element) -> list[Element]:
    """Its members, including those marked [XmlAttribute]."""
    children = list(element)
    for name, text in element.items():
        if not name.startswith("{"):
            children.append(Element(name))
            children[-1].text = text
    return children


def _record(element: Element, wanted: types.Type) -> Any:
    members = _members(wanted)
    exact = {member.name: member for member in members}
    loose = {folded(member.name): member for member in members}
    found: dict[str, list[Any]] = {}
    for child in _children(element):
        name = _ESCAPE.sub(lambda match: chr(int(match[1], 16)), child.tag)
        other = _Member(name, getattr(wanted, "value_type", _ANY))
        member = exact.get(name) or loose.get(folded(name), other)
        found.setdefault(member.name, []).append(_value(child, member.type))
    record = {name: values[0] if len(values) == 1 else values for name, values in found.items()}
    for member in members:
        if getattr(member.type, "includes_none", False):
            record.setdefault(member.name, None)  # .NET leaves a null member out.
    if isinstance(wanted, types.StructType) and wanted.tag_field is not None:
        record.setdefault(wanted.tag_field, wanted.tag)
    return record


def _members(wanted: types.Type) -> list[_Member]:
    if isinstance(wanted, types.CustomType):
        return _pydantic_members(wanted.cls)
    return [_Member(field.encode_name, field.type) for field in getattr(wanted, "fields", ())]


@cache
def _pydantic_members(model: type) -> list[_Member]:
    members = []
    for name, field in getattr(model, "model_fields", {}).items():
        try:
            info = types.type_info(field.annotation)
        except TypeError:
            info = _ANY
        alias = field.validation_alias
        members.append(_Member(alias if isinstance(alias, str) else name, info))
    return members
