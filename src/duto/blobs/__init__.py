"""Large bodies, which travel by reference."""

from duto.blobs.shelf import MissingBlob, Shelf, Writer, names_in, shelf_of, with_body

__all__ = ["MissingBlob", "Shelf", "Writer", "names_in", "shelf_of", "with_body"]
