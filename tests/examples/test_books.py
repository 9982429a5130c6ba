import importlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pikepdf
import pypdfium2
import pytest

import duto.testing

BOOKS = Path(__file__).parents[2] / "examples" / "books"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Imports the example's modules, in a folder that holds its 48-page book as guide.pdf."""
    monkeypatch.syspath_prepend(BOOKS)
    monkeypatch.chdir(tmp_path)
    importlib.import_module("samples").write_book(Path("guide.pdf"))
    yield importlib.import_module
    # Their plain names, such as "pipeline", must not shadow another test's modules.
    for file in BOOKS.glob("*.py"):
        sys.modules.pop(file.stem, None)


def order(buyer="Ann", book="guide.pdf", pages="1"):
    return {"buyer": buyer, "book": book, "pages": pages}


def delivered(buyer):
    """The original numbers of the pages after the cover, having checked each page's stamp."""
    [path] = Path("delivered").glob(f"{buyer.split()[0]}*")
    with pypdfium2.PdfDocument(path) as pdf:
        texts = [page.get_textpage().get_text_bounded() for page in pdf]
    assert all(text.count(f"Prepared for {buyer}") == 1 for text in texts)
    with pikepdf.open(path) as pdf:
        assert pdf.pages[0].get_images()
    return [int(re.search(r"Page (\d+)", text)[1]) for text in texts[1:]]


def test_each_buyer_gets_a_cover_and_their_pages_with_their_name(example):
    orders = [
        order("Joa\N{COMBINING TILDE}o Silva", pages="7-10, 47-"),
        order("Łukasz", pages=""),
        order("Дмитрий Шевчук", pages="30; 2 – 3; 30"),
        order("Дмитрий Шевчук", pages="30, 2, 3"),
    ]
    result = duto.testing.run(example("pipeline").app, {"orders": orders})

    assert result.dead == []
    assert delivered("João Silva") == [7, 8, 9, 10, 47, 48]
    assert delivered("Łukasz") == list(range(1, 49))
    assert delivered("Дмитрий Шевчук") == [30, 2, 3]
    assert len(list(Path("delivered").iterdir())) == 3


def test_an_order_that_cannot_be_made_is_a_dead_letter_that_says_why(example):
    with pikepdf.open("guide.pdf") as pdf:
        pdf.save("locked.pdf", encryption=pikepdf.Encryption(user="secret", owner="secret"))
        pdf.save("restricted.pdf", encryption=pikepdf.Encryption(user="", owner="secret"))
    Path("notes.pdf").write_text("not a PDF")
    reasons = {
        "no glyph for '李' (U+674E)": order(buyer="李 Wei"),
        "name needs": order(buyer=" "),
        "'locked.pdf' is encrypted": order(book="locked.pdf"),
        "'restricted.pdf' is encrypted": order(book="restricted.pdf"),
        "'gone.pdf' does not exist": order(book="gone.pdf"),
        "not a readable PDF": order(book="notes.pdf"),
        "40-49 is outside": order(pages="40-49"),
        "0 is outside": order(pages="0"),
        "runs backwards": order(pages="5-3"),
        "'03-Jan' is not a page range": order(pages="03-Jan"),
    }
    result = duto.testing.run(example("pipeline").app, {"orders": list(reasons.values())})

    assert len(result.dead) == len(reasons)
    for reason, body in reasons.items():
        assert [letter.body for letter in result.dead if reason in letter.error] == [body]
    assert not Path("delivered").exists()


def test_chapters_follow_the_outline_or_else_an_even_split(example):
    chapters_of = example("book").chapters_of
    pages = [8, 9, 16, 21]
    by_outline = [("Springs", [8]), ("Aqueducts", [9, 16]), ("Filters", [21])]
    with pikepdf.open("guide.pdf") as pdf:
        assert list(chapters_of(pdf, pages)) == by_outline

        with pdf.open_outline() as outline:
            whole = pikepdf.OutlineItem("The whole book", 0)
            whole.children.extend(outline.root)
            outline.root[:] = [whole]
        assert list(chapters_of(pdf, pages)) == by_outline

        del pdf.Root.Outlines
        assert [run for _, run in chapters_of(pdf, pages)] == [[8, 9, 16], [21]]


@pytest.mark.parametrize("buyer", ["Ann", "Wolfeschlegel " * 8])
def test_the_stamp_lies_along_the_visible_foot_of_rotated_and_cropped_pages(example, buyer):
    blank = io.BytesIO()
    with pikepdf.new() as pdf:
        for rotation in (0, 90, 180, 270):
            page = pdf.add_blank_page(page_size=(600, 800))
            page.Rotate, page.CropBox = rotation, [150, 200, 450, 900]
        pdf.save(blank)

    with pypdfium2.PdfDocument(example("stamping").stamp_pages(blank.getvalue(), buyer)) as pdf:
        for page in pdf:
            image = page.render(grayscale=True).to_pil()
            left, top, right, bottom = image.point(lambda shade: 255 * (shade < 240)).getbbox()
            assert image.height - 30 < top < bottom < image.height
            assert 0 < left == pytest.approx(image.width - right, abs=4)


def test_file_names_stay_in_the_folder_and_apart(example):
    file_name = example("delivery").file_name
    buyers = ["../../Ann", "Ann", "A:n*n?", "...", "Ж" * 120]
    names = {file_name(buyer, "../shelf/guide.pdf", [1]) for buyer in buyers}
    assert len(names) == len(buyers)
    assert all(re.fullmatch(r"\w[\w-]+\.pdf", name) and len(name.encode()) < 255 for name in names)


# The example's own pipeline, with a stamp that logs its calls and jams on one chapter.
JAMMING = """
from pathlib import Path

import pypdfium2

import duto
import pipeline

app, stamp_pages = pipeline.app, pipeline.stamp_pages


def jamming_stamp(pdf, buyer):
    words = pypdfium2.PdfDocument(pdf)[0].get_textpage().get_text_bounded().split()
    part = words[0] if words else "Cover"
    with open("calls.log", "a") as log:
        log.write(part + "\\n")
    if part == "Aqueducts" and Path("jam").exists():
        raise duto.Reject("the stamp is jammed")
    return stamp_pages(pdf, buyer)


pipeline.stamp_pages = jamming_stamp
"""


def duto_command(*arguments, exits=0):
    path = os.pathsep.join(filter(None, [str(BOOKS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"DUTO_URL": "sqlite:///duto.db", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-m", "duto", *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == exits, done.stderr
    return done.stdout


def test_one_retry_redoes_the_failed_chapter_alone_and_completes_its_order(example):
    Path("jamming.py").write_text(JAMMING)
    Path("orders.csv").write_text("Buyer;Book;Pages\nJoão;guide.pdf;8-17\n", encoding="utf-8")
    Path("jam").touch()
    calls = Path("calls.log")

    duto_command("send", "orders", "--file", "orders.csv")
    duto_command("run", "jamming.py", "--drain", exits=3)
    assert sorted(calls.read_text().split()) == ["Aqueducts", "Cover", "Filters", "Springs"]
    assert not Path("delivered").exists()
    [letter] = map(json.loads, duto_command("dead", "list", "chapters", "--json").splitlines())
    assert "jammed" in letter["error"]

    Path("jam").unlink()
    calls.unlink()
    duto_command("dead", "retry", "chapters", letter["id"])
    duto_command("run", "jamming.py", "--drain")
    assert calls.read_text().split() == ["Aqueducts"]
    assert delivered("João") == list(range(8, 18))


@pytest.mark.needs("store")
def test_it_runs_unchanged_on_every_store(example, anywhere):
    anywhere.send("orders", [order("Łukasz", pages="8-17"), order("Дмитрий", pages="48")])
    anywhere.duto("run", BOOKS / "pipeline.py", "--drain")
    assert delivered("Łukasz") == list(range(8, 18))
    assert delivered("Дмитрий") == [48]
