"""Large bodies, which travel by reference."""

from duto.blobs.location import location_of
from duto.blobs.store import BlobStore, MissingBlob, Writer, blob_store_of, names_in, with_body

__all__ = [
    "BlobStore",
    "MissingBlob",
    "Writer",
    "blob_store_of",
    "location_of",
    "names_in",
    "with_body",
]
