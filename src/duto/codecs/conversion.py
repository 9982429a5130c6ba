"""Plain values to an annotated type. Each library builds its own types; msgspec does the rest.

msgspec refuses some annotations, such as a union of two dataclasses. Those parts are replaced by
stand-in classes, which msgspec hands back to a function of ours.
"""

import operator
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, EnumType
from functools import cache, lru_cache, partial, reduce
from types import GenericAlias, NoneType
from typing import Annotated, Any, Literal, NotRequired, TypedDict, TypeVar, get_args, get_origin

import msgspec
from msgspec import UNSET, ValidationError
from msgspec import inspect as types

from duto.codecs import annotations, models
from duto.codecs.annotations import (
    bare,
    class_of,
    is_typed_dict,
    is_union,
    members,
    mentioned,
    name_of,
    unalias,
)
from duto.codecs.comparing import SEQUENCES
from duto.codecs.custom import Codecs
from duto.codecs.models import (
    fields_of,
    is_model,
    is_named_tuple,
    is_pydantic,
    is_pydantic_dataclass,
    unlike_keys,
)
from duto.codecs.scalars import base_of

Build = Callable[[Any, str | None], Any]
"""Takes a plain value and its body's hint."""


def is_from_python(hint: str | None) -> bool:
    return hint is not None and not hint.startswith("sep=")


class _StandIn(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return True


class Converter:
    """Raises `TypeError` or `NameError` for an annotation that no body could fit.

    With `is_checked`, senders have made sure that the value comes back as it went. With
    `takes_instances`, models that are already built pass, subclasses included.
    """

    def __init__(
        self,
        annotation: Any,
        codecs: Codecs,
        *,
        is_checked: bool = False,
        takes_instances: bool = False,
    ) -> None:
        self._codecs, self._takes_instances = codecs, takes_instances
        self._builders: dict[Any, Build] = {}
        self._stand_ins: list[tuple[Any, bool, _StandIn]] = []
        self._type = self._accepted(annotation, is_checked, is_whole=True)
        self.classes = list(mentioned(annotation))
        self.is_native = not self._stand_ins and not any(map(is_custom, self.classes))
        """msgspec needs no help with it."""
        self._convert = self._reader(self._type)
        for member in map(bare, members(annotation)):
            if is_custom(class_of(member)):
                self._builder(member)

    @property
    def info(self) -> types.Type:
        return types.type_info(self._type)

    def __call__(self, value: Any, hint: str | None = None) -> Any:
        """Raises `ValidationError`."""
        try:
            return self._convert(value, hint)
        except ValidationError:
            if not is_from_python(hint):
                raise
        return self._convert(value, None)  # Another type may still fit as a table's row does.

    def strictly(self, value: Any) -> Any:
        """For a value that should be of the type already."""
        return self._as(self._type, value, "")

    def as_given(self, value: Any) -> Any:
        """For a value whose names and cells need no fitting."""
        return self._as(self._type, value, None)

    def _reader(self, accepted: Any) -> Build:
        """Converts as a whole body is converted: its names and cells are fitted first."""
        fitter = cache(partial(_fitter, accepted))
        is_whole_number = {class_of(each) for each in members(accepted)} - {NoneType} == {int}

        def read(value: Any, hint: str | None) -> Any:
            if isinstance(value, dict) and (fit := fitter()) is not None:
                value = fit.names(value) if is_from_python(hint) else fit(value, hint)
            elif is_whole_number and isinstance(value, str):
                _refuse_doubt(value)
            return self._as(accepted, value, hint)

        return read

    def _as(self, accepted: Any, value: Any, hint: str | None) -> Any:
        hook = None if self.is_native else partial(self._build, hint)
        strict = hint is not None and is_from_python(hint)
        return msgspec.convert(value, accepted, strict=strict, str_keys=True, dec_hook=hook)

    def _build(self, hint: str | None, annotation: Any, value: Any) -> Any:
        try:
            return (self._builders.get(annotation) or self._builder(annotation))(value, hint)
        except (ValidationError, ArithmeticError, LookupError) as error:
            raise ValueError(error) from None  # msgspec adds the place only to these.

    # Classes that msgspec does not know

    def _builder(self, annotation: Any) -> Build:
        if annotation not in self._builders:
            self._builders[annotation] = self._new_builder(annotation)
        return self._builders[annotation]

    def _new_builder(self, annotation: Any) -> Build:
        cls = class_of(annotation)
        if cls is Any:
            return lambda value, _: value
        if codec := self._codecs.of(cls):
            # Another program sends what `encode` would give.
            return lambda value, _: value if isinstance(value, cls) else codec.read(value)
        plain = _plain_container(annotation) or base_of(cls)
        if plain and not hasattr(cls, "__get_pydantic_core_schema__"):
            source = self._accepted(plain, True)
            make = partial(defaultdict, None) if cls is defaultdict else cls
            return lambda v, hint: v if isinstance(v, cls) else make(self._as(source, v, hint))
        if is_pydantic(cls) and not is_model(cls):
            return lambda value, _: cls.model_validate(value)
        return _pydantic_builder(annotation)

    # Annotations that msgspec refuses

    def _accepted(self, annotation: Any, is_checked: bool, *, is_whole: bool = False) -> Any:
        if _is_accepted(annotation) and not any(map(self._is_ours_to_build, mentioned(annotation))):
            return annotation
        for known, was_checked, stand_in in self._stand_ins:
            if known == annotation and was_checked == is_checked:
                return stand_in  # Which also ends a type that contains itself.
        stand_in = _StandIn("StandIn", (), {})
        self._stand_ins.append((annotation, is_checked, stand_in))
        self._builders[stand_in] = self._substitute(unalias(annotation), is_checked, is_whole)
        return stand_in

    def _is_ours_to_build(self, cls: Any) -> bool:
        """Although msgspec would build it without complaint."""
        is_special = self._codecs.of(cls) or is_pydantic_dataclass(cls)
        is_built = self._takes_instances and (is_model(cls) or isinstance(cls, EnumType))
        return bool(is_special or is_built) and not is_custom(cls)

    def _substitute(self, annotation: Any, is_checked: bool, is_whole: bool) -> Build:
        cls, origin, arguments = class_of(annotation), get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            inner = self._accepted(arguments[0], is_checked, is_whole=is_whole)
            return partial(self._as, inner)
        if is_union(annotation):
            return self._union(annotation, is_checked, is_whole)
        if self._codecs.of(cls):
            return self._builder(cls)
        if isinstance(cls, EnumType) and _is_accepted(cls):
            return lambda v, hint: v if isinstance(v, cls) else self._as(cls, v, None)
        if origin is Literal or isinstance(cls, EnumType):
            return partial(_choose, list(arguments or cls))
        if (is_model(cls) or is_typed_dict(cls)) and not is_pydantic(cls):
            return self._record(annotation, is_checked)
        if isinstance(annotation, TypeVar):
            return partial(self._as, self._accepted(annotation.__bound__ or Any, is_checked))
        if arguments and not is_custom(cls):
            inner = tuple(a if a is ... else self._accepted(a, is_checked) for a in arguments)
            annotation = cls[inner]
        types.type_info(annotation)
        return self._reader(annotation)

    def _union(self, union: Any, is_checked: bool, is_whole: bool) -> Build:
        options = members(union)
        scalars = [o for o in options if not self._names_itself(o) and bare(o) is not NoneType]
        if not (is_checked or is_whole or len(scalars) < 2):
            try:
                msgspec.json.Decoder(reduce(operator.or_, map(self._outline, scalars)))
            except TypeError:
                raise TypeError(
                    f"the members of `{union}` look the same in a body. Put it in a dataclass, or "
                    "give the pipe a type="
                ) from None
        readers = [(_Option(o), self._reader(self._accepted(o, is_checked))) for o in options]

        def build(value: Any, hint: str | None) -> Any:
            errors = []
            for option, read in sorted(readers, key=lambda r: r[0].distance(value, hint)):
                try:
                    return read(value, hint)
                except ValidationError as error:
                    errors.append(f"{option.name} ({error})")
            raise ValueError(f"It is none of {', '.join(errors)}")

        return build

    def _names_itself(self, annotation: Any) -> bool:
        cls = class_of(annotation)
        return bool(self._codecs.of(cls)) or (is_model(cls) and not is_named_tuple(cls))

    def _outline(self, annotation: Any) -> Any:
        """A type that has the same form in a body."""
        cls = class_of(annotation)
        if not isinstance(cls, type) or not is_custom(cls):
            return bare(annotation) if cls is Literal else cls
        return Literal["text"] if base_of(cls) in (str, None) else base_of(cls)

    def _record(self, annotation: Any, is_checked: bool) -> Build:
        """Read as a struct with the same fields, and then built by its own constructor."""
        cls = class_of(annotation)
        is_checked |= is_model(cls)
        hints = {
            n: self._accepted(t, is_checked) for n, t in annotations.field_types(annotation).items()
        }
        fields = fields_of(cls)
        if is_typed_dict(cls):
            keys = {
                f.name: hints[f.name] if f.is_required else NotRequired[hints[f.name]]
                for f in fields
            }
            return self._reader(TypedDict(cls.__name__, keys))  # type: ignore[operator]
        config = getattr(cls, "__struct_config__", None)
        options = ("tag", "tag_field", "array_like", "forbid_unknown_fields")
        twin = msgspec.defstruct(
            cls.__name__,
            [
                (
                    f.name,
                    hints[f.name],
                    msgspec.field(
                        name=f.key, default=msgspec.NODEFAULT if f.is_required else UNSET
                    ),
                )
                for f in fields
            ],
            kw_only=True,
            **(
                {o: getattr(config, o) for o in options}
                if config
                else {"array_like": is_named_tuple(cls)}
            ),
        )
        read = self._reader(twin)

        def build(value: Any, hint: str | None) -> Any:
            if isinstance(value, cls):
                return value
            return models.construct(cls, models.state_of(read(value, hint)))

        return build


class _Option:
    """A member of a union."""

    def __init__(self, annotation: Any) -> None:
        self._cls = class_of(annotation)
        self.name = name_of(self._cls)
        is_literal = self._cls is Literal
        self._classes = set(mentioned(annotation)) if is_literal else {self._cls}
        self._names = set(map(name_of, self._classes))

    def distance(self, value: Any, hint: str | None) -> tuple[int, int]:
        """The nearest is tried first: a class that the sender named, and then the same shape."""
        if type(value) in self._classes and is_model(type(value)):
            return 0, 0
        is_named = not self._names.isdisjoint((hint or "").split())
        if is_model(self._cls) or is_typed_dict(self._cls):
            return 1 if is_named else 3, unlike_keys(self._cls, value)
        if is_named or type(value) in self._classes:
            return 1 if is_named else 2, 0
        with suppress(TypeError):  # Not every annotation is a class.
            return 3, not isinstance(value, self._cls)
        return 3, 0


def _fitter(accepted: Any) -> Any:
    from duto.codecs.rows import RowFitter, alternatives

    return RowFitter.of(alternatives(types.type_info(accepted)))


def _refuse_doubt(number: str) -> None:
    if "." in number:
        from duto.codecs.cells import doubt_of_zeros

        if doubt := doubt_of_zeros(number):
            raise ValidationError(f"{number!r} {doubt}. Expected a whole number such as 1234.")


def _is_accepted(annotation: Any) -> bool:
    try:
        msgspec.json.Decoder(annotation)
        types.type_info(annotation)
    except (TypeError, RecursionError):
        return False
    return True


@lru_cache(maxsize=1024)
def is_custom(cls: Any) -> bool:
    """msgspec hands such a class to a hook."""
    if is_model(cls) or is_typed_dict(cls):
        return is_pydantic(cls)
    return _is_accepted(cls) and isinstance(types.type_info(cls), types.CustomType)


def _plain_container(annotation: Any) -> Any:
    cls, arguments = class_of(annotation), get_args(bare(annotation))
    if issubclass(cls, dict):
        arguments = (*arguments, int) if cls is Counter else arguments
        return GenericAlias(dict, arguments) if len(arguments) == 2 else dict
    if issubclass(cls, SEQUENCES):
        return GenericAlias(list, arguments) if len(arguments) == 1 else list
    return None


def _choose(choices: list[Any], value: Any, hint: str | None) -> Any:
    for choice in choices:
        plain = choice.value if isinstance(choice, Enum) else choice
        if value is choice or value in (plain, msgspec.json.decode(msgspec.json.encode(plain))):
            return choice
    raise ValueError(f"Expected one of {', '.join(map(repr, choices))}")


def _pydantic_builder(annotation: Any) -> Build:
    name = name_of(class_of(annotation))
    unknown = TypeError(f"Duto cannot build a {name} without app.codec({name}, encode=, decode=)")
    if (pydantic := sys.modules.get("pydantic")) is None:
        raise unknown
    try:
        adapter = pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError:
        raise unknown from None
    validate = annotation.model_validate if is_pydantic(annotation) else adapter.validate_python

    def build(value: Any, hint: str | None) -> Any:
        try:
            return validate(value)
        except pydantic.ValidationError as error:
            try:  # A strict model takes a date's text only from JSON.
                return adapter.validate_json(msgspec.json.encode(value))
            except (TypeError, ValueError):
                raise error from None

    return build
