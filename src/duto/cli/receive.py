"""`duto receive`."""

import math
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Option

from duto.api.receiving import Receiver, receiving, without_unreadable
from duto.cli.bodies import as_its_library_wrote_it, json_line, shown
from duto.cli.options import AsJson, PipeName, Url, locate
from duto.cli.stores import is_missing_store
from duto.cli.terminal import emit, say
from duto.codecs import FORMATS
from duto.control.locator import Location
from duto.errors import BrokerUnavailable, DutoError, LeaseLost, UsageError
from duto.model.checks import check_number, check_whole
from duto.model.envelope import BYTES, JSON, TEXT, Envelope
from duto.model.records import Delivery
from duto.system import clock, sync_folder
from duto.system.signals import stopping_by

RETRY_SECONDS = 1.0
STOP_SECONDS = 5.0
"""How long a stop waits for a broker or a reader that does not answer."""

# Windows keeps the names of its devices, whatever suffix follows.
_PLAIN_NAME = re.compile(r"(?ai)(?!(?:con|prn|aux|nul|com\d|lpt\d)$)[\w-]{1,100}")
_SUFFIXES = {TEXT: ".txt", JSON: ".json"} | {kind: f".{name}" for name, kind in FORMATS.items()}


def receive(
    pipe: PipeName,
    limit: Annotated[int | None, Option(metavar="N", help="Stop after this many.")] = None,
    wait: Annotated[
        float, Option(metavar="SECONDS", help="Wait this long whenever the pipe is empty.")
    ] = 0.0,
    follow: Annotated[
        bool, Option("--follow", help="Wait for ever, until SIGTERM or Ctrl-C.")
    ] = False,
    peek: Annotated[bool, Option("--peek", help="Leave the messages in the pipe.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write a file for each.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Print bodies, one a line, removing each once it is written."""
    if limit is not None:
        check_whole("--limit", limit)
    check_number("--wait", wait, zero=True)
    if follow and peek:
        raise UsageError("--peek would show the same messages for ever. Leave it or --follow out.")
    if follow and wait:
        raise UsageError("--follow waits for ever. Leave it or --wait out.")
    taker = _Taker(limit or sys.maxsize, out, as_json)
    try:
        if follow:
            with suppress(_Stopped), stopping_by(taker.stop):
                taker.follow(_locate_once_stored(url, pipe))
        elif peek:
            location = locate(url, pipe)
            _make_folder(out)
            _peek(location, partial(_write, location, out, as_json), limit, wait)
        else:
            taker.take(locate(url, pipe), wait)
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


class _Stopped(BaseException):
    """Ends a wait for messages."""


class _Taker:
    def __init__(self, limit: int, out: Path | None, as_json: bool) -> None:
        self._left = limit
        self._out = out
        self._as_json = as_json
        self._is_stopped = self._is_writing = self._is_cut_off = False

    def take(self, location: Location, wait: float) -> None:
        _make_folder(self._out)
        with receiving(location) as receiver:
            while self._left and not self._is_stopped:
                # Just after an outage it only looks, to learn that the broker is back.
                was_cut_off = self._is_cut_off
                page = receiver.take(self._left, clock.now() + (0 if was_cut_off else wait))
                if was_cut_off:
                    self._is_cut_off = False
                    say("The broker answers again.")
                elif not page:
                    return
                self._write_page(location, receiver, page)

    def follow(self, location: Location) -> None:
        while self._left and not self._is_stopped:
            try:
                self.take(location, math.inf)
            except (BrokerUnavailable, LeaseLost) as error:
                if not self._is_cut_off:
                    self._is_cut_off = True
                    say(f"{error} Trying again.")
                time.sleep(RETRY_SECONDS)

    def stop(self) -> None:
        """For a signal handler. What was written is removed first, and the rest is put back."""
        if self._is_stopped:
            os._exit(0)
        self._is_stopped = True
        timer = threading.Timer(STOP_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()
        if not self._is_writing:
            raise _Stopped

    def _write_page(self, location: Location, receiver: Receiver, page: list[Delivery]) -> None:
        written = []
        self._is_writing = True
        try:
            for delivery, envelope in receiver.readable(page, location.with_body):
                if self._is_stopped:
                    break
                _write(location, self._out, self._as_json, envelope)
                written.append(delivery)
        finally:
            self._left -= len(written)
            try:
                _make_durable(self._out)
                receiver.remove(written)
            finally:
                self._is_writing = False


def _locate_once_stored(url: str | None, pipe: str) -> Location:
    """A follower is often started first, and only a sender or a runner creates a store."""
    has_said_why = False
    while True:
        try:
            return locate(url, pipe)
        except UsageError as error:
            if not is_missing_store(error):
                raise
            if not has_said_why:
                has_said_why = True
                say(f"{error} Waiting for it.")
        time.sleep(RETRY_SECONDS / 4)


def _make_folder(out: Path | None) -> None:
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)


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
