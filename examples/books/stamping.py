"""Puts the buyer's name at the foot of every page."""

import io

import pikepdf
from book import to_bytes, visible_box, visible_size
from lettering import FONT
from reportlab.pdfgen.canvas import Canvas


def stamp_pages(pdf: bytes, buyer: str) -> bytes:
    with pikepdf.open(io.BytesIO(pdf)) as document:
        sizes = list(dict.fromkeys(map(visible_size, document.pages)))
        with pikepdf.open(_draw_stamps(f"Prepared for {buyer}", sizes)) as stamps:
            forms = [document.copy_foreign(stamp.as_form_xobject()) for stamp in stamps.pages]
            for page in document.pages:
                # pikepdf turns the overlay so that it reads upright on a rotated page.
                page.add_overlay(forms[sizes.index(visible_size(page))], visible_box(page))
            return to_bytes(document, document.pdf_version)


def _draw_stamps(text: str, sizes: list[tuple[float, float]]) -> io.BytesIO:
    """A PDF with one page for each size, empty but for the text."""
    drawn = io.BytesIO()
    canvas = Canvas(drawn, initialFontName=FONT.fontName)
    for width, height in sizes:
        points = min(max(9, width / 70), 0.9 * width / FONT.stringWidth(text, 1))
        label = FONT.stringWidth(text, points) + points
        canvas.setPageSize((width, height))
        canvas.setFillGray(1, alpha=0.8)  # A pale label keeps the name legible on a dark page.
        canvas.rect((width - label) / 2, points, label, 1.7 * points, stroke=0, fill=1)
        canvas.setFillGray(0.2, alpha=1)
        canvas.setFont(FONT.fontName, points)
        canvas.drawCentredString(width / 2, 1.5 * points, text)
        canvas.showPage()
    canvas.save()
    return drawn
