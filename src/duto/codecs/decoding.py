"""Bytes to the value that a filter's annotation asks for."""

from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect as types

from duto.codecs.encoding import FORMATS, XML
from duto.codecs.rows import RowFitter, alternatives
from duto.envelope import JSON, MSGPACK, TEXT

_BINARY = (types.BytesType, types.ByteArrayType, types.MemoryViewType)
_STRUCTURES = (
    *(types.CollectionType, types.TupleType, types.DictType, types.NamedTupleType),
    *(types.TypedDictType, types.DataclassType, types.StructType, types.CustomType),
)
_PARSERS: dict[str, Callable[[bytes], Any]] = {
    TEXT: bytes.decode,
    JSON: msgspec.json.decode,
    MSGPACK: msgspec.msgpack.decode,
}


class BodyError(Exception):
    """A body is damaged, or does not fit the annotation."""


def _build(kind: type, value: Any) -> Any:
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    raise TypeError(f"Duto cannot build a {kind.__name__}")


def is_xml(body: bytes, content_type: str, format: str | None) -> bool:
    if format != "xml" or content_type in (JSON, MSGPACK):
        return content_type == XML
    # Another program may send its XML as text.
    return content_type != TEXT or body.startswith((b"<?xml", b"\xef\xbb\xbf<?xml"))


class Decoder:
    """Reads the bodies of one pipe. Raises `TypeError` for an annotation that none could fit."""

    def __init__(self, annotation: Any = Any, format: str | None = None) -> None:
        self._annotation = Any if annotation is object else annotation
        self._raw_is = FORMATS[format] if format else None
        self._format = format
        self._info = types.type_info(self._annotation)
        choices = alternatives(self._info)
        for choice in choices:
            if isinstance(choice, types.CustomType) and not hasattr(choice.cls, "model_validate"):
                raise TypeError(f"Duto cannot build a {choice.cls.__name__}")
        self._is_untyped = any(isinstance(choice, types.AnyType) for choice in choices)
        self._takes_text = self._is_untyped or annotation is str
        self._takes_bytes = any(isinstance(choice, _BINARY) for choice in choices)
        self._is_structure = all(isinstance(choice, _STRUCTURES) for choice in choices)
        self._fit = RowFitter.of(choices)

    def __call__(self, body: bytes, content_type: str, hint: str | None = None) -> Any:
        try:
            if is_xml(body, content_type, self._format):
                return self._decode_xml(body)
            if content_type == TEXT and self._takes_text:
                return body.decode()
            return self._decode(body, content_type, hint)
        except msgspec.ValidationError as error:
            wanted = getattr(self._annotation, "__name__", self._annotation)
            raise BodyError(f"The body does not fit {wanted}: {error}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError) as error:
            raise BodyError(f"The body cannot be read ({content_type}): {error}") from None

    def _decode_xml(self, body: bytes) -> Any:
        from duto.codecs.xml_reading import read

        value = read(body, self._info)
        if self._is_untyped:
            return value
        if isinstance(value, str):
            return self._decode(value.encode(), TEXT)
        return msgspec.convert(value, self._annotation, strict=False, dec_hook=_build)

    def _decode(self, body: bytes, content_type: str, hint: str | None = None) -> Any:
        if content_type not in _PARSERS:
            if self._raw_is is None and self._is_untyped:
                return body
            content_type = self._raw_is or TEXT
        if content_type == TEXT:
            if self._takes_bytes:
                return msgspec.convert(body, self._annotation)
            if self._is_structure and body.lstrip().startswith((b"{", b"[")):
                content_type = JSON
        value = _PARSERS[content_type](body)
        if self._is_untyped:
            return value
        if self._fit is not None and isinstance(value, dict):
            value = self._fit(value, hint)
        return msgspec.convert(value, self._annotation, strict=False, dec_hook=_build)


@cache
def _untyped(format: str | None) -> Decoder:
    return Decoder(Any, format)


def decode(body: bytes, content_type: str, format: str | None = None) -> Any:
    """A body as plain values, or its bytes if it is damaged."""
    try:
        return _untyped(format)(body, content_type)
    except BodyError:
        return body
