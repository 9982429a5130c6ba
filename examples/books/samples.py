"""Makes up a book and orders for it."""

import csv
import itertools
import random
import textwrap
from pathlib import Path

from lettering import FONT
from reportlab.lib.pagesizes import A5
from reportlab.pdfgen.canvas import Canvas

TITLE = "A Field Guide to Pipes"
CHAPTERS = ["Springs", "Aqueducts", "Filters", "Bottlenecks", "Floods", "The Sea"]
PAGES_PER_CHAPTER = 8
FIRST_NAMES = ["João", "Łukasz", "Дмитрий", "Zoë", "Ελένη", "Søren", "Amara", "İpek", "Thảo"]
LAST_NAMES = ["Silva", "Wójcik", "Шевчук", "O'Brien", "Müller", "Okafor", "Nguyễn", "Dvořák"]
PROSE = "water finds the narrow place and waits there while every pipe upstream slowly fills"


def write_book(path: Path) -> int:
    """Writes a book with an outline, and returns its number of pages."""
    chance = random.Random(0)
    canvas = Canvas(str(path), pagesize=A5)
    canvas.setTitle(TITLE)
    width, height = A5
    pages = list(itertools.product(CHAPTERS, range(PAGES_PER_CHAPTER)))
    for number, (chapter, page_in_chapter) in enumerate(pages, 1):
        if page_in_chapter == 0:
            canvas.bookmarkPage(chapter)
            canvas.addOutlineEntry(chapter, chapter)
        canvas.setFont(FONT.fontName, 10 if page_in_chapter else 22)
        canvas.drawString(45, height - 60, chapter)
        canvas.setFont(FONT.fontName, 10)
        canvas.drawRightString(width - 45, height - 60, f"Page {number}")
        text = canvas.beginText(45, height - 95)
        text.setLeading(15)
        prose = " ".join(chance.choices(PROSE.split(), k=260)).capitalize() + "."
        text.textLines(textwrap.wrap(prose, 60))
        canvas.drawText(text)
        canvas.showPage()
    canvas.save()
    return len(pages)


def write_orders(path: Path, book: str, page_count: int, count: int) -> None:
    chance = random.Random(0)
    names = zip(itertools.cycle(FIRST_NAMES), itertools.cycle(LAST_NAMES))
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["buyer", "book", "pages"])
        for name in itertools.islice(names, count):
            a, b, c, d = sorted(chance.choices(range(1, page_count + 1), k=4))
            pages = chance.choice(["all", f"{a}-{d}", f"{a}-{b}, {c}-{d}", f"{a}, {c}-"])
            table.writerow([" ".join(name), book, pages])
