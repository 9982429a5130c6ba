"""The user's file whose work the fixtures hold."""

from pathlib import Path

import duto

app = duto.Pipeline()
IS_MENDED = Path("mended").exists()


@app.filter("orders", to="parts", workers=1)
def split(word: str):
    yield from word


@app.filter("parts", to="upper", workers=1)
def capitalise(letter: str):
    if letter == "x" and not IS_MENDED:
        raise duto.Reject("no x")
    return letter.upper()


@app.join("upper", of="orders", to="words", workers=1)
def bind(letters: list[str], word: str):
    return f"{word} {''.join(letters)}"


@app.filter("events", to="log", ordered=True, workers=1)
def record(event: str):
    if event == "first" and not IS_MENDED:
        raise duto.Reject("not yet")
    return event
