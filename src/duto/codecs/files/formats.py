"""What a file is taken to hold, and what to say when it does not."""

import enum
import io
from pathlib import Path

from duto.codecs.files.record import Fault
from duto.errors import UsageError


class FileFormat(enum.StrEnum):
    csv = "csv"
    jsonl = "jsonl"
    json = "json"
    lines = "lines"
    raw = "raw"


_FORMAT_BY_SUFFIX = {
    ".csv": FileFormat.csv,
    ".tsv": FileFormat.csv,
    ".jsonl": FileFormat.jsonl,
    ".ndjson": FileFormat.jsonl,
    ".json": FileFormat.json,
}
# No --encoding helps with these, so they get another remedy.
_BINARY_KINDS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "a gzip archive",
    b"%PDF-": "a PDF",
}


def format_of(path: str) -> FileFormat:
    return _FORMAT_BY_SUFFIX.get(Path(path).suffix.lower(), FileFormat.lines)


def name_of(path: str) -> str:
    return "Standard input" if path == "-" else path if path.isprintable() else repr(path)


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise UsageError(
            f"{encoding!r} is not a text encoding. "
            "Give --encoding a name such as utf-8, cp1252 or utf-16."
        ) from None


def refuse_known_binary(path: str, start: bytes) -> None:
    for signature, kind in _BINARY_KINDS.items():
        if start.startswith(signature):
            raise UsageError(
                f"{name_of(path)} is {kind}, not text. Save or unpack it as CSV or other text, "
                "or send it whole with --file-format raw."
            )


def not_text(line: int, encoding: str) -> Fault:
    return Fault(
        line,
        f"this is not {encoding.upper()} text. Name its encoding with --encoding (such "
        "as cp1252 or utf-16), or send a binary file whole with --file-format raw.",
    )


def unreadable(path: str, error: OSError) -> UsageError:
    if path != "-" and Path(path).is_dir():
        return UsageError(f"{name_of(path)} is a folder. Name one file in it.")
    return UsageError(
        f"{name_of(path)} cannot be read: {error.strerror}. Check the path given to --file."
    )
