"""Reads files, as people save them, into message bodies."""

from duto.codecs.files.fields import field_of
from duto.codecs.files.formats import FileFormat
from duto.codecs.files.record import Record
from duto.codecs.files.source import Source

__all__ = ["FileFormat", "Record", "Source", "field_of"]
