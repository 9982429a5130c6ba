"""Writing lists, dicts and models as JSON or MessagePack, and reading them back to be sure."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import GenericAlias, MemberDescriptorType
from typing import TYPE_CHECKING, Any

import msgspec

from duto.codecs.annotations import name_of
from duto.codecs.comparing import MISSING, SEQUENCES, difference, step
from duto.codecs.custom import Codec, Codecs
from duto.codecs.decoding import PARSERS, Decoder, shared_decoder
from duto.codecs.models import fields_of, is_model, is_pydantic_dataclass, unlike_keys
from duto.codecs.notes import MARK, NOTE, VALUE
from duto.codecs.refusals import Lossy, Unfit, cannot_travel, changed, encode_with, not_finite
from duto.codecs.scalars import NATIVE, PLAIN, simplify
from duto.model.envelope import JSON, MAX_HINT_BYTES, MAX_NESTING, MSGPACK

if TYPE_CHECKING:
    from duto.codecs.describing import Describer

Encoded = tuple[bytes, str, str | None]
"""A body, its content type and its hint."""
Objects = dict[type, list[Any]]

_SCALAR, _CONTAINER, _OBJECT = range(3)
_NEVER_LOST = PLAIN - {float}
_MOST_FLAT = 256
_Fields = tuple[Callable[[Any], tuple[Any, ...]], tuple[type, ...]]


class StructureWriter:
    """Most values take the quick way: written whole, and read back whole. Others gain notes."""

    def __init__(self, format: str | None, codecs: Codecs, is_read_typed: bool | None) -> None:
        self._format, self._codecs, self._is_read_typed = format, codecs, is_read_typed
        self._is_json = format is None
        self._content_type = JSON if self._is_json else MSGPACK
        library: Any = msgspec.json if self._is_json else msgspec.msgpack
        self._dump: Callable[[Any], bytes] = library.Encoder(enc_hook=self._simplified).encode
        self._dump_any: Callable[[Any], bytes] = library.Encoder(enc_hook=self._coded).encode
        self._flat_records: dict[type, tuple[*_Fields, str | None] | None] = {}
        """Once one has come back, so will any whose fields hold just what they declare."""

    def write(self, value: Any) -> Encoded:
        try:
            body = self._dump(value)
        except RecursionError:
            raise
        except Exception:
            return self._write_with_notes(value)
        cls: type = type(value)
        hint: str | None
        if flat := self._flat_records.get(cls):
            read_fields, types, hint = flat
            if tuple(map(type, read_fields(value))) == types and b"null" not in body:
                return body, self._content_type, hint
        if cls in _NEVER_LOST:
            return body, self._content_type, None
        if cls is not dict and _sort_of(cls) == _OBJECT:
            hint = _hint_of(cls)
            is_sound = has_models = self._come_back(cls, value, body, hint)
            if is_sound and cls not in self._flat_records and len(self._flat_records) < _MOST_FLAT:
                fields = _flat_fields(cls) if _reader_of(cls, self._format, self._codecs) else None
                self._flat_records[cls] = fields and (*fields, hint)
        else:
            objects = _survey(value, self._is_json and b"null" in body)
            if not objects:
                return body, self._content_type, None
            hint, has_models = _summary(*objects)
            is_sound = (
                float not in objects
                and not (self._codecs.by_class and any(map(self._codecs.of, objects)))
                and (not has_models or self._all_come_back(value, body, objects, hint))
            )
        if not is_sound:
            return self._write_with_notes(value)
        if has_models and len(body) > 2 * MAX_NESTING:
            self._check_depth(body)
        return body, self._content_type, hint

    def write_coded(self, codec: Codec, content: Any) -> Encoded:
        return self._dump(self._wrapped(codec, content, "")), self._content_type, MARK

    def write_as(self, value: Any, reader: Decoder) -> Encoded | None:
        """With one note for the whole value, if it is of the reader's type."""
        with suppress(Lossy):
            self._describer(reader).check_type(value, reader.annotation, "")
            noted = self._noted(value, self._shown(value), reader, "", is_required=True)
            return self._dump(noted), self._content_type, MARK
        return None

    # The quick way

    def _simplified(self, value: Any) -> Any:
        if self._codecs.of(type(value)):
            raise TypeError("a codec needs a note")
        if hasattr(value, "model_dump"):
            return value.model_dump(mode="python", by_alias=True)
        return simplify(value)

    def _all_come_back(self, value: Any, body: bytes, objects: Objects, hint: str | None) -> bool:
        for cls, each in objects.items():
            if _sort_of(cls) == _OBJECT:
                is_whole = type(value) is list and len(value) == len(each)
                is_whole = is_whole and all(map(operator.is_, value, each))
                written = body if is_whole else self._dump(each)
                if not self._come_back(GenericAlias(list, cls), each, written, hint):
                    return False
        return not self._lookalikes(objects)

    def _lookalikes(self, objects: Objects) -> set[type]:
        """Models that a union of those in this body could take for one another."""
        if len(objects) < 2:
            return set()
        models = [c for c in objects if is_model(c) and _reader_of(c, self._format, self._codecs)]
        return {
            cls
            for cls in (models if len(models) > 1 else ())
            for shown in map(self._shown, objects[cls])
            if any(unlike_keys(o, shown) <= unlike_keys(cls, shown) for o in models if o is not cls)
        }

    def _come_back(self, annotation: Any, value: Any, body: bytes, hint: str | None) -> bool:
        reader = _reader_of(annotation, self._format, self._codecs)
        if reader is None:
            return b"null" not in body and not self._codecs.by_class
        try:
            read = reader(body, self._content_type, hint)
        except Exception:
            return False
        return not reader.overrides_library and difference(value, read, self._codecs) is None

    def _check_depth(self, body: bytes) -> None:
        if self._is_json and body.count(b"[") + body.count(b"{") > MAX_NESTING:
            _survey(msgspec.json.decode(body), False)

    # With notes

    def _write_with_notes(self, value: Any) -> Encoded:
        objects = _survey(value, False)
        hint = f"{MARK} {_hint_of(*objects) or ''}"
        plain = self._plain(value, "", hint, self._lookalikes(objects))
        return self._dump(plain), self._content_type, hint

    def _plain(self, value: Any, path: str, hint: str, lookalikes: set[type]) -> Any:
        cls: type = type(value)
        if cls is float and self._is_json and not math.isfinite(value):
            raise not_finite(path, value)
        if codec := self._codecs.of(cls):
            return self._wrapped(codec, encode_with(codec, value, path), path)
        if _sort_of(cls) == _SCALAR:
            return self._writable(value, path, "cannot be written")
        if _sort_of(cls) == _OBJECT:
            return self._object(value, path, hint, must_name=cls in lookalikes)
        if not isinstance(value, dict):
            return [self._plain(v, path + step(n), hint, lookalikes) for n, v in enumerate(value)]
        if NOTE in value:
            raise Unfit(path, f"has the key {NOTE!r}, which Duto needs for this body. Rename it")
        self._writable(dict.fromkeys(value), path, "has a key that cannot be written")
        return {k: self._plain(v, path + step(k), hint, lookalikes) for k, v in value.items()}

    def _writable(self, value: Any, path: str, problem: str) -> Any:
        try:
            self._dump(value)
        except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
            raise Unfit(path, f"{problem} ({error}). Convert it to text") from None
        return value

    def _object(self, value: Any, path: str, hint: str, *, must_name: bool) -> Any:
        cls: type = type(value)
        shown = self._shown(value)
        reader = _reader_of(cls, self._format, self._codecs)
        if reader is None:  # No filter can be annotated with its class.
            if shown is MISSING:
                raise cannot_travel(path, value)
            if float in _survey(msgspec.to_builtins(value, enc_hook=self._coded), self._is_json):
                raise not_finite(path, math.nan)
            return shown
        if shown is not MISSING and not (must_name or reader.overrides_library):
            with suppress(Exception):
                # In a list, since a reader matches names loosely only at the top of a body.
                many: Any = _reader_of(GenericAlias(list, cls), self._format, self._codecs)
                if difference([value], many.from_plain([shown], hint), self._codecs) is None:
                    return shown
        is_required = shown is MISSING or self._is_read_typed is not False
        return self._noted(value, shown, reader, path, is_required=is_required)

    def _noted(
        self, value: Any, shown: Any, reader: Decoder, path: str, *, is_required: bool
    ) -> Any:
        best = shown
        try:
            describer = self._describer(reader)
            note = describer.note(value, shown, path)
            is_object = isinstance(shown, dict) and shown and NOTE not in shown
            best = {**shown} if is_object else {} if shown is MISSING else {VALUE: shown}
            best[NOTE] = note
            try:
                read = describer.read_back(self._reread(best))
            except Exception as error:
                raise Lossy(path, f"would not be read back ({error}). {_REMEDY}") from None
            if found := difference(value, read, self._codecs, path):
                raise changed(found, _REMEDY)
        except Lossy:
            if is_required:
                raise
        return best

    def _describer(self, reader: Decoder) -> "Describer":
        from duto.codecs.describing import Describer

        return Describer(self._codecs, reader.vocabulary, self._reread)

    def _shown(self, value: Any) -> Any:
        """As its library writes it, if it can."""
        try:
            return self._reread(value)
        except RecursionError:
            raise
        except Exception:
            with suppress(Exception):  # Its serializers may be for JSON only.
                return value.model_dump(mode="json", by_alias=True)
            return MISSING

    def _reread(self, value: Any) -> Any:
        return PARSERS[self._content_type](self._dump_any(value))

    def _coded(self, value: Any) -> Any:
        codec = self._codecs.of(type(value))
        if codec is None:
            return self._simplified(value)
        return self._wrapped(codec, encode_with(codec, value, ""), "")

    def _wrapped(self, codec: Codec, content: Any, path: str) -> dict[str, Any]:
        if type(content) is bytes:
            return {NOTE: [codec.name, ["bytes"]], VALUE: content}
        shown = self._shown(content)
        reader = shared_decoder(Any, self._format, self._codecs)
        note = [codec.name, self._describer(reader).note(content, shown, path)]
        return {NOTE: note} if shown is MISSING else {NOTE: note, VALUE: shown}


_REMEDY = "Do not exclude it or change it after it is read, or give its class an app.codec"


@lru_cache(maxsize=1024)
def _reader_of(annotation: Any, format: str | None, codecs: Codecs) -> Decoder | None:
    try:
        return Decoder(annotation, format, codecs)
    except (TypeError, NameError):
        return None


@lru_cache(maxsize=1024)
def _sort_of(cls: type) -> int:
    """Scalars and containers are read back by any annotation that names them. Objects may not."""
    if cls in PLAIN or cls in NATIVE:
        return _SCALAR
    return _CONTAINER if issubclass(cls, (dict, *SEQUENCES)) and not is_model(cls) else _OBJECT


def _survey(value: Any, may_hide_nan: bool) -> Objects:
    """What is not plain among nested containers, by class. `float` has numbers that JSON lost."""
    objects: Objects = {}
    plain = _NEVER_LOST if may_hide_nan else PLAIN
    level, depth = [value], 0
    while True:
        below: list[Any] = []
        for item in level:
            cls: type = type(item)
            if cls in plain:
                continue
            if cls is dict:
                below += item.values()
            elif cls is list:
                below += item
            elif cls is not float or not math.isfinite(item):
                objects.setdefault(cls, []).append(item)
                if _sort_of(cls) == _CONTAINER:
                    below += item.values() if isinstance(item, dict) else item
        if not below:
            return objects
        if (depth := depth + 1) > MAX_NESTING:
            raise RecursionError
        if len(below) > 8 and plain.issuperset(map(type, below)):
            return objects
        # A list that holds itself twice would double each level.
        level = below if depth < 8 else list({id(item): item for item in below}.values())


@lru_cache(maxsize=1024)
def _summary(*classes: type) -> tuple[str | None, bool]:
    """The hint, and whether any of the classes must be read back."""
    return _hint_of(*classes), _OBJECT in map(_sort_of, classes)


@lru_cache(maxsize=1024)
def _hint_of(*classes: type) -> str | None:
    names = " ".join(sorted(map(name_of, classes)))
    return names.encode()[: MAX_HINT_BYTES - 2].decode(errors="ignore") or None


def _flat_fields(cls: Any) -> _Fields | None:
    """Their reader and their types, for a plain dataclass of numbers and texts."""
    has_own_code = hasattr(cls, "__post_init__") or is_pydantic_dataclass(cls)
    if has_own_code or not hasattr(cls, "__dataclass_fields__"):
        return None
    fields = fields_of(cls)
    are_plain = all(
        field.annotation in (int, float, str, bool)
        and not field.name.startswith("_")
        and type(getattr(cls, field.name, None)) in (*PLAIN, MemberDescriptorType)
        for field in fields
    )
    if len(fields) < 2 or not are_plain:  # For one name, `attrgetter` gives no tuple.
        return None
    return operator.attrgetter(*(f.name for f in fields)), tuple(f.annotation for f in fields)
