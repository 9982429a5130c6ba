"""Bytes to the value that an annotation asks for."""

import re
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import cached_property, lru_cache
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from duto.codecs.annotations import class_of, is_typed_dict, members, mentioned, name_of, unalias
from duto.codecs.custom import NO_CODECS, Codecs
from duto.codecs.models import is_model, is_pydantic
from duto.codecs.notes import MARK, NOTE, VALUE, Vocabulary, has_notes, without_notes
from duto.model.batches import BATCH, members_of
from duto.model.envelope import BYTES, JSON, MSGPACK, TEXT

if TYPE_CHECKING:
    from duto.codecs.conversion import Converter

XML = "application/x-dotnet+xml"
"""Not application/xml: another program's document of that type is not a .NET value."""
FORMATS = {"msgpack": MSGPACK, "xml": XML}
BINARY = (bytes, bytearray, memoryview)
PARSERS: dict[str, Callable[[bytes], Any]] = {
    TEXT: bytes.decode,
    JSON: msgspec.json.decode,
    MSGPACK: msgspec.msgpack.decode,
}
_BUILT_IN = (Any, str, bytes, int, float, bool, dict, list)
_DIFFER_IN_ONE_PASS = frozenset({Decimal, msgspec.Raw, *BINARY})
"""For example, a `Decimal` would keep the digits of 1.10 that a float drops."""
_NESTED_PLACES = r" - at `\$([^`]*)` - at `\$([^`]*)`"


class BodyError(Exception):
    """A body is damaged, or does not fit the annotation."""


def is_xml(body: bytes, content_type: str, format: str | None) -> bool:
    if format != "xml" or content_type in (JSON, MSGPACK):
        return content_type == XML
    # Another program may send its XML as text.
    return content_type != TEXT or body.startswith((b"<?xml", b"\xef\xbb\xbf<?xml"))


class Decoder:
    """Reads the bodies of one pipe. Raises `TypeError` for an annotation that none could fit."""

    def __init__(
        self,
        annotation: Any = Any,
        format: str | None = None,
        codecs: Codecs = NO_CODECS,
        *,
        is_checked: bool = False,
    ) -> None:
        self.vocabulary = Vocabulary(annotation, codecs)
        self.annotation = annotation
        self._raw_is = FORMATS[format] if format else None
        self._format, self._codecs, self._is_checked = format, codecs, is_checked
        kinds = [kind for kind in map(_kind, members(annotation)) if kind is not NoneType]
        self._is_untyped = Any in kinds
        self._takes_text = self._is_untyped or unalias(annotation) is str
        self._takes_bytes = any(_is_a(kind, BINARY) for kind in kinds)
        self._prefers_text = not all(
            _is_a(kind, (int, float, *BINARY)) or _is_structure(kind) for kind in kinds
        )
        self._has_codec = any(map(codecs.of, kinds))
        self._is_structure = all(map(_is_structure, kinds))
        self._keeps_bytes = format is None and annotation in (Any, bytes)
        self._keeps_text = format is None and self._takes_text
        self._own_hint = name_of(annotation) if is_model(annotation) else False
        self._read_json = self._one_pass_reader()
        self._fits_as_written = annotation in _BUILT_IN or (
            self._convert.is_native
            and not any(is_model(kind) or is_typed_dict(kind) for kind in kinds)
            and _DIFFER_IN_ONE_PASS.isdisjoint(self._convert.classes)
        )
        """Any JSON may be tried in one pass. A record's may not: its names are matched loosely."""

    def _one_pass_reader(self) -> Callable[[bytes], Any] | None:
        if self.annotation in _BUILT_IN or self._convert.is_native:
            return msgspec.json.Decoder(self.annotation).decode
        return None if self._has_codec else getattr(self.annotation, "model_validate_json", None)

    @cached_property
    def _convert(self) -> "Converter":
        from duto.codecs.conversion import Converter

        return Converter(self.annotation, self._codecs, is_checked=self._is_checked)

    @cached_property
    def overrides_library(self) -> bool:
        """It has a codec for a class that msgspec would write by itself."""
        from duto.codecs.conversion import is_custom

        return any(self._codecs.of(c) and not is_custom(c) for c in mentioned(self.annotation))

    @property
    def wants_model(self) -> bool:
        return any(map(is_model, mentioned(self.annotation)))

    def __str__(self) -> str:
        is_class = isinstance(self.annotation, type)
        return self.annotation.__name__ if is_class else str(self.annotation)

    def __call__(self, body: bytes, content_type: str, hint: str | None = None) -> Any:
        if content_type == TEXT and self._keeps_text:
            try:
                return body.decode()
            except UnicodeError:
                pass  # Explained below.
        elif content_type == JSON:
            is_as_written = hint == self._own_hint or (
                self._fits_as_written and (hint is None or not hint.startswith((MARK, "sep=")))
            )
            if is_as_written and self._read_json:
                try:
                    return self._read_json(body)
                except (ValueError, msgspec.DecodeError, RecursionError, TypeError, LookupError):
                    pass  # It may still fit, as "3" fits `int`.
        elif self._keeps_bytes and content_type == BYTES and hint is None:
            return body
        try:
            if is_xml(body, content_type, self._format):
                return self._decode_xml(body)
            if content_type == TEXT and self._takes_text:
                return body.decode()
            return self._decode(body, content_type, hint)
        except msgspec.ValidationError as error:
            raise BodyError(f"The body does not fit {self}: {with_one_place(error)}") from None
        except (msgspec.DecodeError, ValueError, RecursionError, TypeError, LookupError) as error:
            raise BodyError(f"The body cannot be read ({content_type}): {error}") from None

    def from_plain(self, value: Any, hint: str | None) -> Any:
        if hint is None or not has_notes(hint):
            return value if self._is_untyped else self._convert(value, hint)
        value = self.vocabulary.restore(value)
        return (
            value if self._is_untyped else self.vocabulary.converter(self.annotation)(value, hint)
        )

    def _decode_xml(self, body: bytes) -> Any:
        from duto.codecs.xml_reading import read

        value = read(body, self._convert.info)
        if self._is_untyped:
            return value
        if isinstance(value, str):
            return self._decode(value.encode(), TEXT, None)
        return self._convert.as_given(value)

    def _decode(self, body: bytes, content_type: str, hint: str | None) -> Any:
        if content_type == BATCH:
            values = [decode(e.body, e.content_type, None, e.hint) for e in members_of(body)]
            return self.from_plain(values, None)
        is_raw = content_type not in PARSERS
        if is_raw:
            if hint is not None and has_notes(hint):
                return self.from_plain({NOTE: [hint.removeprefix(MARK), None], VALUE: body}, hint)
            if self._raw_is is None and (self._is_untyped or self._has_codec):
                return self.from_plain(body, hint)
            content_type = self._raw_is or TEXT
        if content_type == TEXT:
            if self._takes_bytes and (is_raw or not self._prefers_text):
                return self._convert(body, hint)
            if self._is_structure and body.lstrip().startswith((b"{", b"[")):
                content_type = JSON
        return self.from_plain(PARSERS[content_type](body), hint)


def _kind(annotation: Any) -> Any:
    kind = class_of(annotation)
    return (
        Any if isinstance(kind, TypeVar) and not (kind.__bound__ or kind.__constraints__) else kind
    )


def _is_a(kind: Any, bases: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, bases)


def _is_structure(kind: Any) -> bool:
    is_container = _is_a(kind, Collection) and not _is_a(kind, (str, *BINARY))
    return is_container or is_model(kind) or is_pydantic(kind)


def with_one_place(error: Exception) -> str:
    """msgspec's text, with the places that nested conversions each added joined into one path."""
    text = str(error)
    while (joined := re.sub(_NESTED_PLACES, r" - at `$\2\1`", text, count=1)) != text:
        text = joined
    return text


@lru_cache(maxsize=1024)
def shared_decoder(annotation: Any, format: str | None, codecs: Codecs) -> Decoder:
    return Decoder(annotation, format, codecs)


def decode(
    body: bytes, content_type: str, format: str | None = None, hint: str | None = None
) -> Any:
    """A body as plain values, for showing, or its bytes if it is damaged."""
    try:
        value = shared_decoder(Any, format, NO_CODECS)(body, content_type)
        return without_notes(value) if has_notes(hint) else value
    except (BodyError, RecursionError):
        return body
