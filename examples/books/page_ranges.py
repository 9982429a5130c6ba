"""Reads page ranges as a print dialog takes them."""

import re

import duto

_DASH = re.compile(r"\s*[-\N{EN DASH}]\s*")
_RANGE = re.compile(r"(\d{1,9})(-(\d{1,9})?)?")


def parse_pages(ranges: str, page_count: int) -> list[int]:
    """Page numbers from 1, in the order asked for, each once. No range means the whole book."""
    if ranges.strip().lower() in ("", "all"):
        ranges = "1-"
    pages: list[int] = []
    for part in re.findall(r"[^,;\s]+", _DASH.sub("-", ranges)) or [ranges]:
        match = _RANGE.fullmatch(part)
        if not match:
            raise duto.Reject(f"{part!r} is not a page range. Write pages like 1-10, 15, 20-.")
        first = int(match[1])
        last = int(match[3] or page_count) if match[2] else first
        if not (1 <= first <= page_count and last <= page_count):
            raise duto.Reject(f"The range {part} is outside the book's pages, 1 to {page_count}.")
        if last < first:
            raise duto.Reject(f"The range {part} runs backwards. Write {last}-{first}.")
        pages += range(first, last + 1)
    return list(dict.fromkeys(pages))
