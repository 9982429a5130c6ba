"""Large bodies, which travel by reference."""

from duto.blobs.location import location_of
from duto.blobs.shelf import MissingBlob, Shelf, Writer, names_in, shelf_of, with_body

__all__ = ["MissingBlob", "Shelf", "Writer", "location_of", "names_in", "shelf_of", "with_body"]
