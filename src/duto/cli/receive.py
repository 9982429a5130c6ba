"""`duto receive`."""

import os
import re
import stat
import sys
import time
from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Option

from duto.api.receiving import receiving, without_unreadable
from duto.cli.bodies import as_its_library_wrote_it, json_line, shown
from duto.cli.options import AsJson, PipeName, Url, locate
from duto.cli.terminal import emit
from duto.codecs import FORMATS
from duto.control.locator import Location
from duto.errors import DutoError, UsageError
from duto.model.checks import check_number, check_whole
from duto.model.envelope import BYTES, JSON, TEXT, Envelope
from duto.system import clock, sync_folder

# Windows keeps the names of its devices, whatever suffix follows.
_PLAIN_NAME = re.compile(r"(?ai)(?!(?:con|prn|aux|nul|com\d|lpt\d)$)[\w-]{1,100}")
_SUFFIXES = {TEXT: ".txt", JSON: ".json"} | {kind: f".{name}" for name, kind in FORMATS.items()}


def receive(
    pipe: PipeName,
    limit: Annotated[int | None, Option(metavar="N", help="Stop after this many.")] = None,
    wait: Annotated[
        float, Option(metavar="SECONDS", help="Wait this long whenever the pipe is empty.")
    ] = 0.0,
    peek: Annotated[bool, Option("--peek", help="Leave the messages in the pipe.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write a file for each.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Print bodies, one a line, removing each once it is written."""
    if limit is not None:
        check_whole("--limit", limit)
    check_number("--wait", wait, zero=True)
    location = locate(url, pipe)
    write = partial(_write, location, out, as_json)
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
        if peek:
            _peek(location, write, limit, wait)
        else:
            _take(location, write, limit or sys.maxsize, wait, out)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DutoError(
            f"Cannot write to {out or 'standard output'}: {error.strerror}. "
            "What was not written is still in the pipe."
        ) from None


def _peek(
    location: Location, write: Callable[[Envelope], None], limit: int | None, wait: float
) -> None:
    until = clock.now() + wait
    with location.connections.borrow(location.url) as broker:
        while clock.now() < until and not broker.depths([location.pipe])[location.pipe].ready:
            time.sleep(0.05)
        envelopes = without_unreadable(broker.peek(location.pipe), location.with_body)
        for _, envelope in islice(envelopes, limit):
            write(envelope)


def _take(
    location: Location, write: Callable[[Envelope], None], limit: int, wait: float, out: Path | None
) -> None:
    with receiving(location) as receiver:
        while limit and (page := receiver.take(limit, clock.now() + wait)):
            written = []
            try:
                for delivery, envelope in receiver.readable(page, location.with_body):
                    write(envelope)
                    written.append(delivery)
            finally:
                _make_durable(out)
                receiver.remove(written)
            limit -= len(written)


def _write(location: Location, out: Path | None, as_json: bool, envelope: Envelope) -> None:
    format = location.options.format
    if out is not None:
        path = _save(out, as_its_library_wrote_it(envelope))
        emit(json_line(envelope, format, file=str(path)) if as_json else str(path))
    elif as_json:
        emit(json_line(envelope, format))
    elif (body := shown(envelope, format)).kind != BYTES:
        emit(body.data)
    else:
        raise UsageError(
            f"Message {envelope.id} is binary, so it stays in the pipe. Add --out DIR or --json."
        )


def _save(folder: Path, envelope: Envelope) -> Path:
    # Another program's message may have any text for an id, and may share it with another.
    is_plain = _PLAIN_NAME.fullmatch(envelope.id)
    stem = envelope.id if is_plain else blake2b(envelope.id.encode(), digest_size=16).hexdigest()
    path = folder / (stem + _SUFFIXES.get(envelope.content_type, ".bin"))
    if path.exists() and path.read_bytes() != envelope.body:
        path = path.with_stem(f"{stem}-{blake2b(envelope.body, digest_size=8).hexdigest()}")
    unfinished = path.with_name(f".{path.name}.part")
    with unfinished.open("wb") as file:
        file.write(envelope.body)
        file.flush()
        os.fsync(file.fileno())
    return unfinished.replace(path)


def _make_durable(out: Path | None) -> None:
    if out is not None:
        sync_folder(out)
    elif stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
        os.fsync(sys.stdout.fileno())
