"""Picks one field out of a record."""

import re
import unicodedata
from functools import lru_cache
from itertools import islice

import msgspec

from duto.codecs.files.record import Record, quoted
from duto.errors import UsageError
from duto.model.envelope import JSON

# Raw, so that a long number keeps every digit.
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_text = msgspec.json.Decoder(str).decode


def field_of(record: Record, name: str) -> str:
    """The field's value as text. `name` matches whatever its letter case or spaces."""
    where = f"Line {record.line}"
    if record.content_type != JSON or not record.body.startswith(b"{"):
        raise UsageError(
            f"{where} has no fields, so it has no {name!r}. "
            "Send a table or JSON objects (see --file-format)."
        )
    fields = _decode_fields(record.body)
    matches = [name] if name in fields else [key for key in fields if _fold(key) == _fold(name)]
    if not matches:
        problem = f"has no field {name!r}. Choose one of its fields"
    elif len(matches) > 1:
        problem = f"has several fields like {name!r}. Spell it as one of its fields"
    elif (value := _as_text(bytes(fields[matches[0]]))).strip():
        return value
    else:
        problem = f"has no text or number in {name!r}. Fill it in, or choose another of its fields"
    names = ", ".join(map(quoted, islice(fields, 50))) + (", ..." if len(fields) > 50 else "")
    raise UsageError(f"{where} {problem}: {names or 'it has none'}.")


@lru_cache(maxsize=1024)
def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def _as_text(value: bytes) -> str:
    if value.startswith(b'"'):
        return _decode_text(value)
    return "" if value.startswith((b"null", b"[", b"{")) else value.decode()
