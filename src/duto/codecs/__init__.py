"""Bodies to bytes and back."""

from duto.codecs.body_types import BodyTypes
from duto.codecs.custom import Codec
from duto.codecs.decoding import FORMATS, XML, BodyError, Decoder, decode, is_xml
from duto.codecs.encoding import Encoder, Raw
from duto.codecs.notes import has_notes

__all__ = [
    "FORMATS",
    "XML",
    "BodyError",
    "BodyTypes",
    "Codec",
    "Decoder",
    "Encoder",
    "Raw",
    "decode",
    "has_notes",
    "is_xml",
]
