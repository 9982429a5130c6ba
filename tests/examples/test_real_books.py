"""The books example through the command line, on the PDFs of `--pdfs`, or else on its own book."""

import csv
import shutil
from pathlib import Path

import pikepdf
import pypdfium2

BOOKS = Path(__file__).parents[2] / "examples" / "books"
BUYER = "Łukasz Шевчук"


def page_count(path):
    """None for an encrypted book, which the example refuses."""
    try:
        with pikepdf.open(path) as pdf:
            return None if pdf.is_encrypted else len(pdf.pages)
    except pikepdf.PasswordError:
        return None


def test_every_page_of_every_book_is_delivered_with_its_stamp(project, pytestconfig):
    shelf = project.folder / "shelf"
    shelf.mkdir()
    if folder := pytestconfig.getoption("pdfs"):
        for path in Path(folder).expanduser().glob("*.pdf"):
            shutil.copyfile(path, shelf / path.name)
    else:
        write = "import samples; samples.write_book(samples.Path('shelf/guide.pdf'))"
        project.python("-c", f"import sys; sys.path.append({str(BOOKS)!r}); {write}")
    counts = {f"shelf/{path.name}": page_count(path) for path in shelf.iterdir()}
    assert any(counts.values()), f"{folder} holds no PDF that can be read"
    with (project.folder / "orders.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["buyer", "book", "pages"], *([BUYER, b, ""] for b in counts)])

    project.duto("send", "orders", "--file", "orders.csv")
    refused = sorted(book for book, count in counts.items() if count is None)
    project.duto("run", BOOKS / "pipeline.py", "--drain", code=3 if refused else 0)

    assert sorted(letter["body"]["book"] for letter in project.dead("orders")) == refused
    delivered = []
    for path in (project.folder / "delivered").iterdir():
        with pypdfium2.PdfDocument(path) as pdf:
            texts = [page.get_textpage().get_text_range() for page in pdf]
        assert all(f"Prepared for {BUYER}" in text for text in texts), path.name
        delivered.append(len(texts) - 1)  # Less the cover.
    assert sorted(delivered) == sorted(filter(None, counts.values()))
