"""Personalised books: orders in, one PDF for each buyer out.

orders -> validate -> split -+-> cover -+-> bind -> deliver
                             +-> stamp -+
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from binding import bind_parts
from book import chapters_of, extract_pages, open_book, title_of, visible_size
from cover_art import draw_cover
from delivery import file_name, write_atomically
from lettering import printable_name
from page_ranges import parse_pages
from stamping import stamp_pages

import duto

DELIVERY_FOLDER = Path("delivered")


@dataclass
class Order:
    buyer: str
    book: str
    pages: str


@dataclass
class ValidOrder:
    buyer: str
    book: str
    title: str
    pages: list[int]


@dataclass
class Cover:
    buyer: str
    title: str
    size: tuple[float, float]


@dataclass
class Chapter:
    buyer: str
    title: str
    pdf: bytes
    progress: tuple[int, int] = (1, 1)


@dataclass
class Book:
    file_name: str
    pdf: bytes


app = duto.Pipeline(name="books")

# MessagePack carries a PDF as it is, where JSON would need base64. The capacities keep `split`
# from storing a copy of every ordered book while the slower steps catch up.
app.pipe("chapters", format="msgpack", capacity=200)
app.pipe("covers", capacity=50)
app.pipe("books", format="msgpack", capacity=20)


@app.filter("orders", to="valid_orders")
def validate(order: Order) -> ValidOrder:
    buyer, path = printable_name(order.buyer), order.book.strip()
    with open_book(path) as book:
        return ValidOrder(buyer, path, title_of(book), parse_pages(order.pages, len(book.pages)))


@app.filter("valid_orders", to=["covers", "chapters"], timeout=300)
def split(order: ValidOrder) -> Iterator[duto.Message[Cover] | duto.Message[Chapter]]:
    with open_book(order.book) as book:
        size = visible_size(book.pages[order.pages[0] - 1])
        yield duto.Message(Cover(order.buyer, order.title, size), to="covers")
        chapters = list(chapters_of(book, order.pages))
        for number, (title, pages) in enumerate(chapters, 1):
            progress = number, len(chapters)
            chapter = Chapter(order.buyer, title, extract_pages(book, pages), progress)
            yield duto.Message(chapter, to="chapters")


@app.filter("covers", to="parts")
def cover(wanted: Cover) -> bytes:
    return stamp_pages(draw_cover(wanted.title, wanted.buyer, wanted.size), wanted.buyer)


@app.filter("chapters", to="parts", timeout=300)
def stamp(chapter: Chapter) -> bytes:
    duto.current().progress(*chapter.progress)
    return stamp_pages(chapter.pdf, chapter.buyer)


@app.join("parts", of="valid_orders", to="books")
def bind(parts: list[bytes], order: ValidOrder) -> Book:
    return Book(file_name(order.buyer, order.book, order.pages), bind_parts(parts, order.title))


@app.filter("books", to="receipts")
def deliver(book: Book) -> str:
    write_atomically(DELIVERY_FOLDER / book.file_name, book.pdf)
    return book.file_name
