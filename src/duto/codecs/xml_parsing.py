"""Parsing XML as .NET does: it keeps carriage returns, and allows any character by reference."""

import codecs
import re
from contextlib import suppress
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser
from msgspec import DecodeError

from duto.model.envelope import MAX_NESTING

_REFERENCE = re.compile(rb"<!\[CDATA\[.*?(?:]]>|\Z)|&#(?:x([0-9a-fA-F]{1,8})|([0-9]{1,8}));", re.S)
_LINE_END = re.compile(rb"\r\n?")
_CHARACTER = "duto-character"


def parse(body: bytes) -> Element:
    """The root, with no namespace in any tag. Raises `DecodeError`."""
    try:
        if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            body = body.decode("utf-16").encode()
        return _Builder(_REFERENCE.sub(_smuggle, body)).build()
    except DefusedXmlException:
        raise DecodeError("it has a DOCTYPE, which is never read") from None
    except (ParseError, ValueError, LookupError) as error:
        raise DecodeError(str(error)) from None


def _smuggle(match: re.Match[bytes]) -> bytes:
    """Pass a character that XML 1.0 forbids through the parser, as an instruction."""
    if match[1] or match[2]:
        code = int(match[1], 16) if match[1] else int(match[2])
        if (code < 0x20 and chr(code) not in "\t\n\r") or code in (0xFFFE, 0xFFFF):
            return f"<?{_CHARACTER} {code}?>".encode()
    return match[0]


class _Builder:
    def __init__(self, source: bytes) -> None:
        self._source = source
        self._tree = TreeBuilder()
        self._depth = 0
        encoding = None
        with suppress(UnicodeDecodeError):
            source.decode()
            encoding = "utf-8"  # Text that came from a StringWriter still declares UTF-16.
        self._parser = DefusedXMLParser(target=self, encoding=encoding, forbid_dtd=True)
        self._expat = self._parser.parser
        self._expat.buffer_text = False  # So that each line end is reported alone.

    def build(self) -> Element:
        try:
            self._parser.feed(self._source)
            self._parser.close()
        finally:
            del self._parser, self._expat  # A cycle would keep large bodies alive.
        return self._tree.close()

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if self._depth > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        self._depth += 1
        self._tree.start(tag.rpartition("}")[2], attributes)

    def end(self, tag: str) -> None:
        self._depth -= 1
        self._tree.end(tag.rpartition("}")[2])

    def data(self, text: str) -> None:
        if text == "\n" and (
            written := _LINE_END.match(self._source, self._expat.CurrentByteIndex)
        ):
            text = written[0].decode()
        self._tree.data(text)

    def pi(self, target: str, text: str) -> None:
        if target == _CHARACTER and text.isdecimal() and int(text) <= 0xFFFF:
            self._tree.data(chr(int(text)).encode().decode())
