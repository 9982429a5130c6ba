"""Binds the cover and the chapters into one PDF."""

import io
from contextlib import ExitStack

import pikepdf
from book import to_bytes


def bind_parts(parts: list[bytes], title: str) -> bytes:
    # pikepdf reads a copied page's content only when saving, so every part stays open till then.
    with pikepdf.new() as bound, ExitStack() as open_parts:
        documents = [open_parts.enter_context(pikepdf.open(io.BytesIO(part))) for part in parts]
        for document in documents:
            bound.add_pages_from(document)
        bound.docinfo["/Title"] = title
        return to_bytes(bound, max(document.pdf_version for document in documents))
