"""Opens a book, finds its chapters and takes pages out of it."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import pikepdf
from lettering import missing_glyphs, tidy

import duto

PAGES_PER_PART = 20
"""How a book without an outline is split."""


def open_book(path: str) -> pikepdf.Pdf:
    if not Path(path).is_file():
        raise duto.Reject(f"The book {path!r} does not exist (looked from {Path.cwd()}).")
    encrypted = duto.Reject(f"The book {path!r} is encrypted. Order a copy with no password.")
    try:
        book = pikepdf.open(path)
    except pikepdf.PasswordError:
        raise encrypted from None
    except pikepdf.PdfError as error:
        raise duto.Reject(f"The book {path!r} is not a readable PDF: {error}") from None
    # One that opens with no password still has restrictions, which a copy would shed.
    if book.is_encrypted:
        book.close()
        raise encrypted
    return book


def title_of(book: pikepdf.Pdf) -> str:
    """The recorded title, else the file's name, whichever the font can print."""
    for title in (str(book.docinfo.get("/Title", "")), Path(book.filename).stem):
        if (title := tidy(title)) and not missing_glyphs(title):
            return title
    return "Your book"


def chapters_of(book: pikepdf.Pdf, pages: list[int]) -> Iterator[tuple[str, list[int]]]:
    """Cuts `pages` wherever the chapter changes, and gives each run with its chapter's title."""
    titles = {1: "Front matter"} | (_outline_starts(book) or _even_starts(len(book.pages)))
    starts = sorted(titles)
    for start, run in groupby(pages, lambda page: starts[bisect_right(starts, page) - 1]):
        yield titles[start], list(run)


def _outline_starts(book: pikepdf.Pdf) -> dict[int, str]:
    items = book.open_outline().root
    while len(items) == 1:  # A lone entry is the book's title, with the chapters under it.
        items = items[0].children
    numbers = {page.obj.objgen: number for number, page in enumerate(book.pages, 1)}
    starts: dict[int, str] = {}
    for item in items:
        if item.action is not None and item.action.get("/S") == "/GoTo":
            item.destination = item.action.get("/D")
        page = getattr(item.resolved_destination(book), "page", None)
        if isinstance(page, pikepdf.Dictionary) and page.objgen in numbers:
            starts.setdefault(numbers[page.objgen], item.title)
    return starts


def _even_starts(page_count: int) -> dict[int, str]:
    return {page: f"From page {page}" for page in range(1, page_count + 1, PAGES_PER_PART)}


def extract_pages(book: pikepdf.Pdf, pages: list[int]) -> bytes:
    with pikepdf.new() as extract:
        extract.add_pages_from(book, [page - 1 for page in pages])
        # Pages may share one list of images, which would bring along those of unsold pages.
        extract.remove_unreferenced_resources()
        return to_bytes(extract, book.pdf_version)


def visible_box(page: pikepdf.Page) -> pikepdf.Rectangle:
    return pikepdf.Rectangle(page.cropbox) & pikepdf.Rectangle(page.mediabox)


def visible_size(page: pikepdf.Page) -> tuple[float, float]:
    """Width and height as a reader sees them: cropped, then rotated."""
    box = visible_box(page)
    return (box.height, box.width) if page.rotation % 180 else (box.width, box.height)


def to_bytes(pdf: pikepdf.Pdf, version: str) -> bytes:
    saved = io.BytesIO()
    pdf.save(saved, min_version=version)
    return saved.getvalue()
