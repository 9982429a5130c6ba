"""Reads files, as people save them, into message bodies."""

from duto.files.fields import field_of
from duto.files.record import Record
from duto.files.source import FileFormat, Source

__all__ = ["FileFormat", "Record", "Source", "field_of"]
