"""Fitting a table's row to a record type: its names first, and then its cells."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, Self

import msgspec
from msgspec import inspect as types

from duto.codecs.cells import Dialect
from duto.codecs.columns import MISSING, Column, Misfit, annotation_of, msgspec_check
from duto.codecs.pydantic_columns import columns_of, is_left_to_pydantic, reads_whole_row

RECORDS = (types.DataclassType, types.StructType, types.TypedDictType)
_MOST_HEADERS = 64

Row = dict[Any, Any]


def alternatives(info: types.Type) -> list[types.Type]:
    """The types that an annotation allows, other than `None`."""
    if isinstance(info, types.Metadata):
        return alternatives(info.type)
    if isinstance(info, types.UnionType):
        return [choice for member in info.types for choice in alternatives(member)]
    return [] if isinstance(info, types.NoneType) else [info]


def folded(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _quoted(text: object) -> str:
    return repr(text[:60] + "..." if isinstance(text, str) and len(text) > 60 else text)


def _getter(names: list[Any]) -> Callable[[Row], Sequence[Any]]:
    """`itemgetter` gives no tuple for fewer than two names."""
    return itemgetter(*names) if len(names) > 1 else lambda row: [row[name] for name in names]


def _column(keys: tuple[str, ...], info: types.Type, is_required: bool, is_of_dict: bool) -> Column:
    return Column(keys, annotation_of(info), is_required, msgspec_check, is_of_dict=is_of_dict)


def _fault(name: Any, key: Any, cell: str, misfit: Misfit) -> str:
    field = "" if name == key else f" (`{key}`)"
    return f"column {_quoted(name)}{field} has {_quoted(cell)}{misfit}"


class _Header:
    """What is worked out once for all the rows that have the same columns."""

    def __init__(self, keys: dict[Any, Any], columns: dict[Any, Column], dialect: Dialect) -> None:
        self.dialect = dialect
        self.keys = None if all(name is key for name, key in keys.items()) else [*keys.values()]
        """The fields' names for the columns, if any differs."""
        self.columns = []
        self.blanks = []
        """What an empty cell gives, in the columns that may have one."""
        self.limited = []
        patterns = []
        for name, column in columns.items():
            if column.is_text and not dialect.separator:
                continue
            pattern = '(?!=")[^\0]*+' if column.is_text else column.plain(dialect)
            is_plain = re.compile("(?!)" if column.has_limits else pattern, re.ASCII).fullmatch
            self.columns.append((name, keys[name], column, is_plain))
            if column.has_limits and not column.has_parser:
                self.limited.append((name, column))
            if not column.is_text:
                with suppress(Misfit):
                    self.blanks.append((name, keys[name], column.read("", dialect)))
                    pattern = f"(?:{pattern}|)"
            patterns.append(pattern)
        self.cells_of = _getter([name for name, *_ in self.columns])
        self.are_plain = re.compile("\0".join(patterns), re.ASCII).fullmatch
        """Takes the cells joined by NULs. One match costs far less than one for each."""


class RowFitter:
    def __init__(
        self, columns: list[Column], model: Any = None, others: Column | None = None
    ) -> None:
        """`model` is given for pydantic's types, and `others` reads the columns of a mapping."""
        self._columns = columns
        self._exact = {key: column for column in columns for key in column.keys}
        self._loose = {folded(key): key for column in columns for key in reversed(column.keys)}
        self._model = model
        self._others = others
        self._may_fill_in = model is not None and reads_whole_row(model)
        self._headers: dict[tuple[Any, ...], _Header] = {}

    @classmethod
    def of(cls, choices: list[types.Type]) -> Self | None:
        """A fitter, if the annotation is one record type, or a mapping to numbers or the like."""
        record = choices[0] if len(choices) == 1 else None
        model = getattr(record, "cls", None)
        if isinstance(record, types.CustomType) or hasattr(model, "__pydantic_fields__"):
            return cls(columns_of(model), model)
        if isinstance(record, RECORDS):
            is_dict = isinstance(record, types.TypedDictType)
            return cls(
                [_column((f.encode_name,), f.type, f.required, is_dict) for f in record.fields]
            )
        if isinstance(record, types.DictType):
            others = _column((), record.value_type, True, True)
            return cls([], others=others) if others.reads_cells else None
        return None

    def names(self, row: Row) -> Row:
        """The row with its columns named as the fields are. It may be the same dict."""
        if row.keys() <= self._exact.keys():
            return row
        keys = (self._headers.get((None, *row)) or self._study(row, None)).keys
        return row if keys is None else dict(zip(keys, row.values(), strict=True))

    def __call__(self, row: Row, hint: str | None) -> Row:
        """The row with its names matched and its cells read. It may be the same dict."""
        header = self._headers.get((hint, *row)) or self._study(row, hint)
        fitted = row if header.keys is None else dict(zip(header.keys, row.values()))  # noqa: B905
        if header.dialect.separator:
            try:
                if header.are_plain("\0".join(header.cells_of(row))):
                    for name, column in header.limited:
                        if row[name] or column.is_text:
                            column.checked(row[name])
                    for name, key, value in header.blanks:
                        if not row[name]:
                            fitted = fitted.copy() if fitted is row else fitted
                            if value is MISSING:
                                del fitted[key]
                            else:
                                fitted[key] = value
                    return fitted
            except (TypeError, Misfit):
                pass  # A value is not text, or is beyond its limits.
        else:
            for name, _, _, is_plain in header.columns:
                if type(cell := row[name]) is str and not is_plain(cell):
                    break
            else:
                return fitted
        return self._read_cells(row, fitted.copy() if fitted is row else fitted, header)

    def _read_cells(self, row: Row, fitted: Row, header: _Header) -> Row:
        faults, parsed = [], []
        for name, key, column, is_plain in header.columns:
            cell = row[name]
            if type(cell) is not str or is_plain(cell):
                continue
            try:
                value = column.read(cell, header.dialect)
            except Misfit as misfit:
                if not self._may_fill_in:
                    faults.append(_fault(name, key, cell, misfit))
                value = MISSING
            if value is MISSING:
                del fitted[key]
            else:
                fitted[key] = value
                if column.has_parser and column.is_whole_number and value:
                    parsed.append((name, key, column))
        for name, key, column in parsed:
            try:
                column.interpreted(fitted[key], header.dialect)
            except Misfit as misfit:
                if is_left_to_pydantic(self._model, fitted, key):
                    faults.append(_fault(name, key, row[name], misfit))
        if faults:
            raise msgspec.ValidationError(" And ".join(faults[:10]))
        return fitted

    def _study(self, row: Row, hint: str | None) -> _Header:
        dialect, keys = Dialect.of(hint), self._keys(row)
        columns = {
            name: column
            for name, key in keys.items()
            if (column := self._exact.get(key, self._others))
        }
        if dialect.separator and not self._may_fill_in:
            self._refuse_missing(keys)
        if len(self._headers) >= _MOST_HEADERS:
            self._headers.clear()
        header = self._headers[hint, *row] = _Header(keys, columns, dialect)
        return header

    def _keys(self, row: Row) -> dict[Any, Any]:
        keys = {}
        claimed: dict[str, Any] = {}
        for name in row:
            key = None if name in self._exact else self._loose.get(folded(str(name)))
            if key is None or any(other in row for other in self._exact[key].keys):
                keys[name] = name
            elif (rival := claimed.setdefault(key, name)) != name:
                raise msgspec.ValidationError(
                    f"both {rival!r} and {name!r} could be `{key}`; rename one"
                )
            else:
                keys[name] = key
        return keys

    def _refuse_missing(self, keys: dict[Any, Any]) -> None:
        given = set(keys.values())
        missing = [
            f"{column.keys[0]!r} ({column.form})"
            for column in self._columns
            if column.is_required and column.keys and given.isdisjoint(column.keys)
        ]
        if missing:
            names = ", ".join(map(_quoted, list(keys)[:20])) + (", ..." if len(keys) > 20 else "")
            raise msgspec.ValidationError(
                f"the row is missing the column {' and '.join(missing)}. Its columns are {names}."
            )
