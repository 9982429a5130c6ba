"""Bodies to bytes and back."""

from duto.codecs.decoding import BodyError, Decoder, decode, is_xml
from duto.codecs.encoding import FORMATS, XML, Encoder, Raw

__all__ = ["FORMATS", "XML", "BodyError", "Decoder", "Encoder", "Raw", "decode", "is_xml"]
