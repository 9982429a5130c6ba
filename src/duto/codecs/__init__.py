"""Bodies to bytes and back."""

from duto.codecs.decoding import BodyError, Decoder, decode
from duto.codecs.encoding import FORMATS, Encoder, Raw

__all__ = ["FORMATS", "BodyError", "Decoder", "Encoder", "Raw", "decode"]
