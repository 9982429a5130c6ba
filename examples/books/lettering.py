"""The font, and which text it can print."""

import unicodedata
from pathlib import Path

from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont

import duto

FONT_FILE = Path(__file__).parent / "font" / "DejaVuSerif.ttf"
FONT = TTFont("DejaVuSerif", FONT_FILE)
pdfmetrics.registerFont(FONT)

LONGEST_NAME = 120


def tidy(text: str) -> str:
    """One line, with each accent joined to its letter, as the font draws it best."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def missing_glyphs(text: str) -> list[str]:
    return [char for char in dict.fromkeys(text) if not FONT.face.charToGlyph.get(ord(char))]


def printable_name(buyer: str) -> str:
    name = tidy(buyer)
    if not 0 < len(name) <= LONGEST_NAME:
        raise duto.Reject(f"The buyer's name needs 1 to {LONGEST_NAME} characters.")
    if missing := missing_glyphs(name):
        listed = ", ".join(f"{char!r} (U+{ord(char):04X})" for char in missing)
        raise duto.Reject(f"The font {FONT_FILE.name} has no glyph for {listed} in {name!r}.")
    return name
