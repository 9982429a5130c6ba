"""Writing the notes that `notes` reads."""

import math
from collections.abc import Callable
from enum import Enum
from typing import Any

from msgspec import ValidationError

from duto.codecs.annotations import field_types, name_of
from duto.codecs.comparing import MISSING, SEQUENCES, difference, step
from duto.codecs.custom import Codecs
from duto.codecs.decoding import with_one_place
from duto.codecs.models import fields_of, is_model, is_pydantic, state_of
from duto.codecs.notes import AS_GIVEN, NOTE, Vocabulary, shown_entries, shown_fields, shown_items
from duto.codecs.refusals import Lossy, cannot_travel, encode_with, not_finite
from duto.codecs.scalars import NATIVE, PLAIN, is_numpy_number, is_secret, simplify


class Describer:
    """`reread` gives what a reader with no annotation would make of a value."""

    def __init__(
        self, codecs: Codecs, vocabulary: Vocabulary, reread: Callable[[Any], Any]
    ) -> None:
        self._codecs = codecs
        self._vocabulary = vocabulary
        self._reread = reread
        self._type_arguments: list[type] = []

    def read_back(self, noted: Any) -> Any:
        return self._vocabulary.including(self._type_arguments).restore(noted)

    def note(self, value: Any, shown: Any, path: str) -> Any:
        """What a reader needs beside `shown` to build the value."""
        cls = type(value)
        is_number = cls is float or is_numpy_number(cls)
        if is_number and not math.isfinite(value) and self._reread(value) is None:
            raise not_finite(path, value)
        if cls in PLAIN:
            return None if type(shown) is cls and shown == value else [AS_GIVEN, value]
        if codec := self._codecs.of(cls):
            if isinstance(shown, dict) and shown.get(NOTE, [None])[0] == codec.name:
                return None
            return [codec.name, self.note(encode_with(codec, value, path), MISSING, path)]
        if is_model(cls):
            return self._model(value, shown, path)
        if isinstance(value, Enum):
            return [self._name(value, path), self.note(value.value, shown, path)]
        if is_secret(cls):
            return [self._name(value, path), self.note(value.get_secret_value(), shown, path)]
        if isinstance(value, dict):
            return self._dict(value, shown, path)
        if isinstance(value, SEQUENCES):
            items = zip(value, shown_items(shown), strict=False)
            notes = [self.note(item, s, path + step(n)) for n, (item, s) in enumerate(items)]
            is_shown = cls is list and isinstance(shown, list) and len(shown) == len(value)
            return None if is_shown and not any(notes) else [self._known(cls, SEQUENCES), notes]
        return self._scalar(value, shown, path)

    def _model(self, model: Any, shown: Any, path: str) -> Any:
        cls: type = type(model)
        state = state_of(model)
        name = self._name(model, path)
        excluded = {field.name for field in fields_of(cls) if field.is_excluded}
        for field in fields_of(cls):
            if field.is_excluded and field.is_required:
                raise Lossy(f"{path}.{field.name}", "is required but excluded. Do not exclude it")
        fields = shown_fields(cls, shown)
        notes = {
            field: self.note(value, fields[field], f"{path}.{field}")
            for field, value in state.items()
            if field not in excluded
        }
        self._check_types(model, state, path)
        return [name, notes]

    def _check_types(self, model: Any, state: dict[str, Any], path: str) -> None:
        """A note is built with no checks, so it must not carry what the class would refuse."""
        if is_pydantic(type(model)):
            try:
                model.model_dump(warnings="error")
            except ValueError as error:
                problem = " ".join(str(error).split())
                raise Lossy(path, f"has a field of the wrong type. Correct it: {problem}") from None
            return
        for name, annotation in field_types(type(model)).items():
            if name in state:
                self.check_type(state[name], annotation, f"{path}.{name}")

    def check_type(self, value: Any, annotation: Any, path: str) -> None:
        remedy = "Correct the value or the annotation"
        try:
            read = self._vocabulary.converter(annotation).strictly(value)
        except ValidationError as error:
            raise Lossy(
                path, f"does not fit its annotation ({with_one_place(error)}). {remedy}"
            ) from None
        if found := difference(value, read, self._codecs, path, is_loose=True):
            kinds = type(found.sent).__name__, type(found.read).__name__
            raise Lossy(found.path, f"is of type {kinds[0]}, but annotated {kinds[1]}. {remedy}")

    def _dict(self, value: dict[Any, Any], shown: Any, path: str) -> Any:
        notes = [
            [self.note(key, shown_key, path), self.note(item, shown_item, path + step(key))]
            for (key, item), (shown_key, shown_item) in zip(
                value.items(), shown_entries(shown), strict=False
            )
        ]
        is_shown = type(value) is dict and isinstance(shown, dict) and len(shown) == len(value)
        if is_shown and not any(map(any, notes)):
            return None
        return [self._known(type(value), [dict]), notes]

    def _scalar(self, value: Any, shown: Any, path: str) -> Any:
        is_named = type(value) in NATIVE or self._vocabulary.find(name_of(type(value)))
        try:
            plain = self._reread(value)
        except TypeError:
            if shown is MISSING or not is_named:
                raise cannot_travel(path, value) from None
            plain = shown  # Only its model's library can write it.
        if not is_named and (simple := simplify(value)) == value:
            return self.note(simple, shown, path)
        name = self._name(value, path)
        return [name] if type(plain) is type(shown) and plain == shown else [name, plain]

    def _known(self, cls: type, bases: Any) -> str:
        """A container's class, or else the built-in one that it equals."""
        if self._vocabulary.find(name_of(cls)) is cls:
            return name_of(cls)
        return name_of(next(base for base in bases if issubclass(cls, base)))

    def _name(self, value: Any, path: str) -> str:
        name = name_of(type(value))
        if self._vocabulary.find(name):
            return name
        if not self._vocabulary.is_generic:
            raise Lossy(
                path,
                f"is of type {name}, which its annotation does not name, so no reader could build "
                f"it. Annotate it as {name}",
            )
        self._type_arguments.append(type(value))
        return name
