"""What a field of a record asks of the cells in its column."""

import enum
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin
from uuid import UUID

import msgspec
from msgspec import inspect as types

from duto.codecs import cells
from duto.codecs.annotations import is_union, unalias
from duto.codecs.cells import Dialect, Doubt, Reader

MISSING: Any = object()
"""The reading of an empty cell whose field has a default."""


class Misfit(Exception):
    """What is wrong with a cell, as the end of a sentence that names it."""


class _Kind(NamedTuple):
    form: str
    read: Reader | None = None
    plain: str | None = None
    """Matches only cells that need no reading and that the libraries will take."""


_WHOLE = r"-?+(?!0\d)[0-9]{1,18}+"
_DATE = r"[1-9]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30))"
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,6})?(?:Z|[-+][01]\d:[0-5]\d)?"
_NUMBER = _Kind("a number such as 1234.5", cells.read_number, _WHOLE + r"(?:\.[0-9]++|)")
_KINDS: dict[Any, _Kind] = {
    bool: _Kind("yes or no", cells.read_flag, "true|false|TRUE|FALSE|True|False|1|0"),
    int: _Kind("a whole number such as 1234", cells.read_whole_number, _WHOLE),
    float: _NUMBER,
    Decimal: _NUMBER,
    datetime: _Kind(
        "a date and time such as 2026-03-14 09:30", cells.read_datetime, f"{_DATE}[T ]{_TIME}"
    ),
    date: _Kind("a date such as 2026-03-14", cells.read_date, _DATE),
    time: _Kind("a time such as 09:30", cells.read_time, _TIME),
    timedelta: _Kind("a duration such as 1:30:00", cells.read_duration),
    UUID: _Kind("a UUID", cells.read_uuid, r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"),
}
_SCALARS: dict[type[types.Type], Any] = {
    types.AnyType: Any,
    types.NoneType: type(None),
    types.StrType: str,
    types.BytesType: bytes,
    types.ByteArrayType: bytearray,
    types.BoolType: bool,
    types.IntType: int,
    types.FloatType: float,
    types.DecimalType: Decimal,
    types.DateTimeType: datetime,
    types.DateType: date,
    types.TimeType: time,
    types.TimeDeltaType: timedelta,
    types.UUIDType: UUID,
}
_PYDANTIC_STANDS_FOR = {
    **dict.fromkeys(["AwareDatetime", "NaiveDatetime", "PastDatetime", "FutureDatetime"], datetime),
    **dict.fromkeys(["PastDate", "FutureDate"], date),
    **dict.fromkeys(["SecretStr", "SecretBytes", "Secret"], bytes),
}


def annotation_of(info: types.Type) -> Any:
    """Enough of an annotation to judge a cell by. Every kind of container becomes `list`."""
    if isinstance(info, types.Metadata):
        return annotation_of(info.type)
    if isinstance(info, types.UnionType):
        return Union[tuple(map(annotation_of, info.types))]  # noqa: UP007
    if isinstance(info, types.LiteralType):
        return Literal[info.values]
    if isinstance(info, types.EnumType | types.CustomType):
        return info.cls
    if isinstance(info, types.RawType):
        return Any
    if type(info) not in _SCALARS:
        return list
    limits = {
        name: limit for name, limit in msgspec.structs.asdict(info).items() if limit is not None
    }
    scalar = _SCALARS[type(info)]
    return Annotated[scalar, msgspec.Meta(**limits)] if limits else scalar


def parts_of(annotation: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each type that an annotation allows, with what `Annotated` adds to it."""
    arguments = get_args(annotation := unalias(annotation))
    if get_origin(annotation) is Annotated:
        for part, extras in parts_of(arguments[0]):
            yield part, (*extras, *arguments[1:])
    elif is_union(annotation):
        for argument in arguments:
            yield from parts_of(argument)
    else:
        yield annotation, ()


def _class_of(part: Any) -> type:
    cls = get_origin(part) or part
    if not isinstance(cls, type):
        return object
    if cls.__module__.startswith("pydantic"):
        return _PYDANTIC_STANDS_FOR.get(cls.__name__, cls)
    return cls


def _choices(part: Any) -> list[Any]:
    if get_origin(part) is Literal:
        return [value for value in get_args(part) if value is not None]
    is_enum = isinstance(part, type) and issubclass(part, enum.Enum)
    return [member.value for member in part] if is_enum else []


def _kind(part: Any) -> _Kind | None:
    values = _choices(part)
    if not values:
        return next((_KINDS[base] for base in _class_of(part).__mro__ if base in _KINDS), None)
    form = "one of " + ", ".join(map(repr, values[:12])) + (", ..." if values[12:] else "")
    members = getattr(part, "__members__", {})
    # Pydantic takes a number as text for an enum of numbers, but not for a literal.
    as_text = (str, int) if members and issubclass(part, int) else (str,)
    spellings = [str(value) for value in values if type(value) in as_text]
    plain = "|".join(re.escape(text) for text in spellings if text and text == text.strip())
    if members and part._missing_.__module__ != "enum":
        return _Kind(form, None, plain or None)  # It has its own way with other spellings.
    names = {name: member.value for name, member in members.items()}
    return _Kind(form, cells.choice_reader(values, names), plain or None)


@dataclass
class Column:
    keys: tuple[str, ...]
    """The names by which a row may give the field."""
    annotation: Any
    is_required: bool
    make_check: Callable[[Any], Callable[[Any], object] | None]
    """Given the annotation, gives what raises for a value that its library will refuse."""
    has_parser: bool = False
    """The user's own code reads the cell's text."""
    is_of_dict: bool = False
    """The record is a plain dict, which Python sends with no hint."""

    def __post_init__(self) -> None:
        parts = list(parts_of(self.annotation))
        allowed = [part for part, _ in parts if part is not type(None)]
        classes = [_class_of(part) for part in allowed if not _choices(part)]
        self.is_text = any(part in (str, Any) for part in allowed)
        self.has_limits = any(extras for _, extras in parts)
        self.allows_none = len(allowed) < len(parts) or any(
            get_origin(part) is Literal and None in get_args(part) for part in allowed
        )
        self._may_be_left_out = self.allows_none or not self.is_required
        self.is_whole_number = int in classes
        self._is_like_text = any(issubclass(cls, str | bytes | bytearray) for cls in classes)
        self._choices = {v for part in allowed for v in _choices(part) if isinstance(v, str)}
        self._kinds = [] if self.is_text else list(filter(None, map(_kind, allowed)))

    @cached_property
    def check(self) -> Callable[[Any], object] | None:
        return self.make_check(self.annotation)

    @property
    def form(self) -> str:
        forms = " or ".join(dict.fromkeys(kind.form for kind in self._kinds))
        return forms or ("text" if self.is_text or self._is_like_text else "a value")

    @property
    def reads_cells(self) -> bool:
        return bool(self._kinds)

    def plain(self, dialect: Dialect) -> str:
        """A pattern for the cells that `read` would leave as they are, limits aside."""
        pattern = "|".join(kind.plain for kind in self._kinds if kind.plain) or "(?!)"
        if dialect.decimal_mark == "." or _NUMBER not in self._kinds:
            return f"(?:{pattern})"
        return rf"(?:(?!-?[1-9]\d?\d?\.\d{{3}}\b)(?:{pattern}))"

    def read(self, cell: str, dialect: Dialect) -> Any:
        """The value to give the library, or `MISSING`. Raises `Misfit`."""
        text = cell.strip()
        if dialect.separator is None:
            return self._outside_table(cell, text, dialect)
        if cell in self._choices:
            return cell
        if self.is_text or (self._is_like_text and (text or not self._may_be_left_out)):
            return cell if self.has_parser else self.checked(cells.unwrapped(cell))
        if not text:
            return self._blank()
        if self.has_parser or text in self._choices:
            return text
        return self.interpreted(text, dialect) if self._kinds else self.checked(text)

    def _outside_table(self, cell: str, text: str, dialect: Dialect) -> Any:
        """The body may have been stored by any version, so what the library takes must stand."""
        is_choice = cell in self._choices
        if self.is_text or (is_choice and self.is_of_dict):
            return cell
        if not text:
            is_value = (is_choice or self._is_like_text) and not self._may_be_left_out
            return cell if is_value else self._blank()
        if self.has_parser or not self._kinds:
            return text
        if _NUMBER in self._kinds or not (self.is_whole_number and cells.doubt_of_zeros(text)):
            with suppress(Misfit):
                return self.checked(text)
        return cell if is_choice else self.interpreted(text, dialect)

    def interpreted(self, text: str, dialect: Dialect) -> Any:
        tidy, doubt = cells.tidied(text), None
        if not tidy:
            return self._blank()
        for kind in self._kinds:
            try:
                value = kind.read(tidy, dialect) if kind.read else None
            except Doubt as error:
                doubt = doubt or error
            else:
                if value is not None:
                    return self.checked(value)
        if doubt:
            raise Misfit(f", which {doubt}. Expected {self.form}.")
        try:
            return self.checked(text, is_understood=False)
        except Misfit:
            if self.allows_none and tidy.lower() in cells.NO_VALUE:
                return None
            raise

    def checked(self, value: Any, *, is_understood: bool = True) -> Any:
        try:
            if self.check is not None:
                self.check(value)
        except (ValueError, msgspec.ValidationError) as error:
            if not is_understood:
                raise Misfit(f". Expected {self.form}.") from None
            reason = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
            raise Misfit(f". {reason}.") from None
        return value

    def _blank(self) -> Any:
        if self.is_required and self.allows_none:
            return None
        if self.is_required:
            raise Misfit(f", which is empty. Expected {self.form}.")
        return MISSING


def msgspec_check(annotation: Any) -> Callable[[Any], object] | None:
    parts = [part for part, _ in parts_of(annotation)]
    if not all(part is list or part in _SCALARS.values() or _choices(part) for part in parts):
        return None
    # A decoder, unlike `msgspec.convert`, studies the annotation only once.
    decode = msgspec.json.Decoder(annotation, strict=False).decode
    return lambda value: decode(msgspec.json.encode(value))
