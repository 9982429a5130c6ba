"""Fitting a spreadsheet's row to a record type, whatever the header's case or spaces."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import inspect as types

RECORDS = (types.DataclassType, types.StructType, types.TypedDictType)


class _Field(NamedTuple):
    name: str
    is_text: bool
    needs_none: bool
    """It has no default, but allows `None`."""


def alternatives(info: types.Type) -> list[types.Type]:
    """The types that an annotation allows, other than `None`."""
    if isinstance(info, types.Metadata):
        return alternatives(info.type)
    if isinstance(info, types.UnionType):
        return [choice for member in info.types for choice in alternatives(member)]
    return [] if isinstance(info, types.NoneType) else [info]


def _field(name: str, info: types.Type, required: bool) -> _Field:
    is_text = any(isinstance(t, types.StrType | types.AnyType) for t in alternatives(info))
    return _Field(name, is_text, required and getattr(info, "includes_none", False))


def pydantic_fields(model: type) -> Iterator[tuple[str, types.Type, bool]]:
    """Each field's name in a body, its type, and whether it is required."""
    for name, declared in getattr(model, "model_fields", {}).items():
        try:
            info = types.type_info(declared.annotation)
        except TypeError:
            info = types.AnyType()
        alias = declared.validation_alias
        yield alias if isinstance(alias, str) else name, info, declared.is_required()


def folded(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


class RowFitter:
    def __init__(self, fields: list[_Field]) -> None:
        self._exact = {field.name: field for field in fields}
        self._loose = {folded(field.name): field for field in fields}

    @classmethod
    def of(cls, choices: list[types.Type]) -> Self | None:
        """A fitter, if the annotation is one record type."""
        record = choices[0] if len(choices) == 1 else None
        if isinstance(record, RECORDS):
            return cls([_field(f.encode_name, f.type, f.required) for f in record.fields])
        if isinstance(record, types.CustomType):
            return cls([_field(*field) for field in pydantic_fields(record.cls)])
        return None

    def names(self, row: dict[Any, Any]) -> dict[Any, Any]:
        """The row with its columns named as the fields are. It may be the same dict."""
        if row.keys() <= self._exact.keys():
            return row
        named = {}
        columns: dict[str, str] = {}
        for column, value in row.items():
            field = None if column in self._exact else self._loose.get(folded(str(column)))
            if field is None or field.name in row:
                named[column] = value
            elif (rival := columns.setdefault(field.name, column)) != column:
                raise msgspec.ValidationError(
                    f"both {rival!r} and {column!r} could be `{field.name}`; rename one"
                )
            else:
                named[field.name] = value
        return named

    def __call__(self, row: dict[Any, Any], hint: str | None) -> dict[Any, Any]:
        fitted: dict[Any, Any] = {}
        for name, value in self.names(row).items():
            field = self._exact.get(name)
            is_cell = field is not None and not field.is_text and isinstance(value, str)
            if field is not None and is_cell and not (value := value.strip()):
                if field.needs_none:
                    fitted[name] = None
            else:
                fitted[name] = value
        return fitted
