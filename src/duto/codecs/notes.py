"""Notes in a body, which say what its plain values leave out.

A body is written as its library writes it, for any program to read. Where that would not be read
back equal, the object gains the key `$duto`, and the envelope's hint starts with `$`. A value that
is no object is put under `$value` beside it. A note is one of:

- `null`: the value is as shown.
- `[name]` or `[name, plain]`: a single value of that class, as shown or as given.
- `[name, notes]`: a sequence; a dict, with a pair of notes for each entry; or a model, by field.
- `[name, note]`: an enum, a secret or a codec's type, around the value that it holds.

A name is looked up only among codecs, a few built-in types and the reader's own annotation.
"""

import pathlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from inspect import signature
from itertools import chain, repeat
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeVar

from duto.codecs.annotations import mentioned, name_of
from duto.codecs.comparing import MISSING, SEQUENCES
from duto.codecs.custom import Codecs, is_codec_name
from duto.codecs.models import fields_of, is_model, rebuild
from duto.codecs.scalars import NATIVE, is_secret

if TYPE_CHECKING:
    from duto.codecs.conversion import Converter

MARK, NOTE, VALUE, AS_GIVEN = "$", "$duto", "$value", "="

_BUILT_IN = (
    *(*NATIVE, *SEQUENCES, dict, OrderedDict, Counter, defaultdict, float, complex),
    *(pathlib.Path, pathlib.PurePosixPath, pathlib.PureWindowsPath),
)


class UnknownName(LookupError):
    pass


def has_notes(hint: str | None) -> bool:
    return hint is not None and hint.startswith(MARK)


def without_notes(value: Any) -> Any:
    """A body as its library wrote it."""
    if isinstance(value, list):
        return list(map(without_notes, value))
    if not isinstance(value, dict):
        return value
    if NOTE in value and VALUE in value:
        return without_notes(value[VALUE])
    return {key: without_notes(item) for key, item in value.items() if key != NOTE}


def shown_items(shown: Any) -> Iterator[Any]:
    return chain(shown if isinstance(shown, list) else (), repeat(MISSING))


def shown_entries(shown: Any) -> Iterator[tuple[Any, Any]]:
    return chain(shown.items() if isinstance(shown, dict) else (), repeat((MISSING, MISSING)))


def shown_fields(cls: type, shown: Any) -> defaultdict[str, Any]:
    """By the name of each field."""
    fields = fields_of(cls)
    if getattr(cls, "__pydantic_root_model__", False):
        found = {"root": shown}
    elif isinstance(shown, dict):
        found = shown | {field.name: shown.get(field.key, MISSING) for field in fields}
    else:
        found = {field.name: item for field, item in zip(fields, shown_items(shown), strict=False)}
    return defaultdict(lambda: MISSING, found)


class Vocabulary:
    """The classes that a reader with this annotation may build."""

    def __init__(self, annotation: Any, codecs: Codecs) -> None:
        self._annotation = annotation
        self._codecs = codecs
        self._converters: list[tuple[Any, Converter]] = []  # Not all annotations can be hashed.

    @cached_property
    def _mentioned(self) -> list[Any]:
        return [*mentioned(self._annotation), *(c for p in self._payloads() for c in mentioned(p))]

    def _payloads(self) -> Iterator[Any]:
        for codec in self._codecs.by_class.values():
            try:
                yield next(
                    iter(signature(codec.decode, eval_str=True).parameters.values())
                ).annotation
            except (ValueError, NameError, StopIteration):
                continue

    @property
    def is_generic(self) -> bool:
        """A reader's own annotation may fill a type variable with any class."""
        return any(isinstance(each, TypeVar) for each in self._mentioned)

    @cached_property
    def _classes(self) -> dict[str, type]:
        classes = [each for each in self._mentioned if isinstance(each, type)]
        return {name_of(cls): cls for cls in (*reversed(classes), *_BUILT_IN)}

    def including(self, classes: list[type]) -> "Vocabulary":
        wider = GenericAlias(tuple, (self._annotation, *classes))
        return Vocabulary(wider, self._codecs) if classes else self

    def find(self, name: str) -> type | None:
        if name in self._classes:
            return self._classes[name]
        pending = [cls for cls in self._classes.values() if is_model(cls)]
        while pending:
            if name_of(cls := pending.pop()) == name:
                return cls
            pending += cls.__subclasses__()
        return None

    def restore(self, value: Any) -> Any:
        """A body's plain values, with each that has a note built as the note says."""
        if isinstance(value, list):
            return list(map(self.restore, value))
        if not isinstance(value, dict):
            return value
        shown = {key: self.restore(item) for key, item in value.items() if key != NOTE}
        if NOTE not in value:
            return shown
        inner = shown.get(VALUE, shown or MISSING)
        try:
            return self._build(value[NOTE], inner)
        except UnknownName:
            raise
        except LookupError:
            if inner is MISSING:
                raise
            return inner  # This reader wants another type, or none.

    def _build(self, note: Any, shown: Any) -> Any:
        if note is None:
            return shown
        name, *given = note
        content = given[0] if given else shown
        if name == AS_GIVEN:
            return content
        if is_codec_name(name):
            if (codec := self._codecs.named(name)) is None:
                short = name.partition(":")[2]
                raise UnknownName(
                    f"it holds a {short}, and this pipeline has no app.codec({short})"
                )
            return codec.read(self._build(content, shown))
        if (cls := self.find(name)) is None:
            raise LookupError(f"it holds a {name}, which the annotation does not name")
        if is_model(cls):
            fields = shown_fields(cls, shown)
            return rebuild(cls, {n: self._build(each, fields[n]) for n, each in content.items()})
        if issubclass(cls, Enum) or is_secret(cls):
            return cls(self._build(content, shown))
        if issubclass(cls, dict):
            pairs = zip(content, shown_entries(shown), strict=False)
            entries = {self._build(k, sk): self._build(v, sv) for (k, v), (sk, sv) in pairs}
            return defaultdict(None, entries) if cls is defaultdict else cls(entries)
        if issubclass(cls, SEQUENCES):
            return cls(map(self._build, content, shown_items(shown)))
        return self.converter(cls)(content)

    def converter(self, annotation: Any) -> "Converter":
        """One that lets through what is already built."""
        from duto.codecs.conversion import Converter

        for known, converter in self._converters:
            if known == annotation:
                return converter
        converter = Converter(annotation, self._codecs, is_checked=True, takes_instances=True)
        self._converters.append((annotation, converter))
        return converter
