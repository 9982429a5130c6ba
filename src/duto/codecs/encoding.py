"""Values to bytes, within a pipe's format and limits."""

from typing import Any, NamedTuple

import msgspec

from duto.codecs.annotations import name_of
from duto.codecs.comparing import difference
from duto.codecs.custom import NO_CODECS, Codecs
from duto.codecs.decoding import BINARY, XML, BodyError, Decoder, shared_decoder
from duto.codecs.models import is_model
from duto.codecs.notes import MARK
from duto.codecs.refusals import Unfit, changed, encode_with, too_deep
from duto.codecs.structures import Encoded, StructureWriter
from duto.errors import UsageError
from duto.model.envelope import BYTES, MAX_BLOB_BYTES, MAX_BODY_BYTES, MIB, TEXT


class Raw(NamedTuple):
    """A body that is already encoded."""

    body: bytes
    content_type: str
    hint: str | None = None


class Encoder:
    """Writes the bodies of one pipe. A value that would not come back as it went is refused.

    `is_read_typed` says whether the pipe's reader asks for a model, or `None` if that is unknown.
    `declared` reads the pipe's `type`, if it has one.
    """

    def __init__(
        self,
        format: str | None = None,
        max_bytes: int = MAX_BODY_BYTES,
        codecs: Codecs = NO_CODECS,
        declared: Decoder | None = None,
        is_read_typed: bool | None = None,
    ) -> None:
        self._format, self._max_bytes, self._codecs = format, max_bytes, codecs
        self._declared, self._is_read_typed = declared, is_read_typed
        self._takes_any_text = format is None and (declared is None or declared.annotation is str)
        self._structures = StructureWriter(format, codecs, is_read_typed)

    def __call__(self, value: object) -> Encoded:
        try:
            if type(value) is str and self._takes_any_text:
                encoded: Encoded = value.encode(), TEXT, None
            else:
                encoded = self._encode(value)
                if self._declared is not None:
                    encoded = self._as_declared(value, encoded, self._declared)
        except RecursionError:
            raise UsageError(f"This {type(value).__name__} cannot be sent: {too_deep()}.") from None
        except (Unfit, TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
            refusal = UsageError(f"This {type(value).__name__} cannot be sent: {error}.")
            raise refusal from error.__cause__
        if len(encoded[0]) > self._max_bytes:
            raise _too_large(len(encoded[0]), self._max_bytes)
        return encoded

    def _encode(self, value: Any) -> Encoded:
        cls = type(value)
        if cls is Raw:
            if self._format is None or value.content_type == BYTES:
                return value.body, value.content_type, value.hint
            is_text = value.content_type == TEXT
            plain = value.body.decode() if is_text else msgspec.json.decode(value.body)
            return *self._encode(plain)[:2], value.hint
        if self._format == "xml":
            return self._as_xml(value)
        if self._format is None and cls is not dict and cls is not list:
            if cls is bytes:
                return value, BYTES, None
            if codec := self._codecs.of(cls):
                content = encode_with(codec, value, "")
                if isinstance(content, BINARY):
                    return bytes(content), BYTES, MARK + codec.name
                return self._structures.write_coded(codec, content)
            if isinstance(value, str):
                return str.encode(value), TEXT, None if cls is str else name_of(cls)
            if isinstance(value, BINARY):
                return bytes(value), BYTES, name_of(cls)
        return self._structures.write(value)

    def _as_xml(self, value: Any) -> Encoded:
        from duto.codecs.xml_writing import write

        cls: type = type(value)
        body = write(value)
        # XML is mostly read by .NET, so only a known reader can be held to equality.
        if is_model(cls) and self._is_read_typed:
            try:
                read = shared_decoder(cls, "xml", self._codecs)(body, XML)
            except BodyError as error:
                raise Unfit("", f'would not be read back. {error}. Remove format="xml"') from None
            if found := difference(value, read, self._codecs):
                raise changed(found, 'Change its type, or remove format="xml"')
        return body, XML, None

    def _as_declared(self, value: Any, encoded: Encoded, reader: Decoder) -> Encoded:
        if type(value) is reader.annotation and is_model(type(value)):
            return encoded  # It has been read back already.
        try:
            found = difference(value, reader(*encoded), self._codecs, is_loose=True)
            if found is None:
                return encoded
            refusal: Unfit = changed(found, f"Send a value of the pipe's type, {reader}")
        except BodyError as error:
            refusal = Unfit("", f"is not of the pipe's type. {error}")
        if self._format != "xml" and (noted := self._structures.write_as(value, reader)):
            return noted
        raise refusal


def _too_large(size: int, limit: int) -> UsageError:
    shown = f"{limit / MIB:g} MiB" if limit >= MIB else f"{limit / 1024:g} KiB"
    remedy = "Split it" if limit == MAX_BLOB_BYTES else 'Give the pipeline blobs="FOLDER or URL"'
    return UsageError(f"A body of {size:,} bytes is over the limit of {shown}. {remedy}.")
