"""The source behind `app.watch`. Its cursor is its memory of the files that it has sent."""

import glob
import logging
import os
import stat
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import msgspec
from msgspec.structs import replace

from duto.codecs import Raw
from duto.codecs.files import FileFormat, Record, Source
from duto.errors import Reject, UsageError
from duto.model.arguments import Tick
from duto.model.message import Message
from duto.model.records import CLAIM_BYTES
from duto.model.sources import WatchedFile, WatchSpec
from duto.model.text import storable
from duto.system import clock
from duto.worker.sources import SourceTick

log = logging.getLogger("duto")

DIGEST_BYTES = 10
DAY_SECONDS = 24 * 3600
GONE_DAYS = 7
"""For how long a file is remembered once it is no longer there."""
LEAST_GONE_KEPT = 100_000
REST_RATIO = 20
"""A scan that nothing prompted comes only after this many times as long as the last took."""


class SentFiles(msgspec.Struct):
    """Digests, end to end. Fields are only ever added."""

    present: bytes = b""
    gone: list[tuple[int, bytes]] = []
    """By the day on which they were missed, oldest first. A share may only be out of reach."""

    def digests(self) -> set[bytes]:
        return set(chain(_split(self.present), *(_split(packed) for _, packed in self.gone)))

    def updated(self, present: set[bytes], today: int) -> "SentFiles":
        by_day = {day: set(_split(packed)) - present for day, packed in self.gone}
        missed = set(_split(self.present)) - present
        by_day[today] = by_day.get(today, set()) | missed
        room, gone = max(LEAST_GONE_KEPT, len(present), len(missed)), []
        for day in sorted((day for day in by_day if day > today - GONE_DAYS), reverse=True):
            # Those just missed come first, so that they are the last to be cut.
            kept = sorted(by_day[day], key=lambda digest: (digest not in missed, digest))[:room]
            room -= len(kept)
            gone += [(day, b"".join(kept))] if kept else []
        return SentFiles(b"".join(sorted(present)), gone[::-1])


def _split(packed: bytes) -> Iterator[bytes]:
    return (packed[start : start + DIGEST_BYTES] for start in range(0, len(packed), DIGEST_BYTES))


class Watcher:
    """What it holds between calls only saves time."""

    def __init__(self) -> None:
        self._first_seen: dict[bytes, float] = {}
        self._rest_until = 0.0
        self._has_warned = False
        self._reading: tuple[WatchedFile, Iterator[Record]] | None = None

    def process(self, tick: Tick[bytes]) -> Iterator[Any]:
        assert isinstance(tick, SourceTick)
        assert tick.spec.source is not None
        watch = tick.spec.source.watch
        assert watch is not None
        if tick.body.file is not None:
            yield from self._open(watch, tick.body.file, tick)
        elif tick.body.cause != "schedule" or clock.now() > self._rest_until:
            yield from self._scan(watch, tick)

    def _scan(self, watch: WatchSpec, tick: SourceTick) -> Iterator[Path]:
        began = clock.now()
        memory = msgspec.msgpack.decode(tick.cursor or b"\x80", type=SentFiles)
        sent, found = memory.digests(), self._find(watch)
        new = sorted(found.keys() - sent, key=lambda d: (found[d].modified_ns, found[d].path))
        self._first_seen = {digest: self._first_seen.get(digest, clock.now()) for digest in new}
        self._rest_until = clock.now() + REST_RATIO * (clock.now() - began)
        if not (page := new[: tick.page]):
            return
        # Watched and not read off their times, since a share's clock may be another machine's.
        last_seen = max(map(self._first_seen.__getitem__, page))
        clock.sleep(max(0.0, last_seen + watch.settle - clock.now()))
        settled = [digest for digest in page if _is_unchanged(watch, found[digest])]
        for file in map(found.__getitem__, settled):
            if watch.rows or not _is_readable(_path(watch, file)):
                tick.files.append(file)
            else:
                yield _path(watch, file)
        if settled:
            present = (found.keys() & sent).union(settled)
            memory = memory.updated(present, int(tick.at.timestamp() // DAY_SECONDS))
            tick.cursor = msgspec.msgpack.encode(memory)
        if len(new) > len(page):
            tick.again()

    def _find(self, watch: WatchSpec) -> dict[bytes, WatchedFile]:
        is_missing = not Path(watch.folder).is_dir()
        if is_missing and not self._has_warned:
            log.warning("There is no folder %s to watch. Waiting for it.", watch.folder)
        self._has_warned = is_missing
        # Not `Path.glob`, which also gives hidden files, as many programs name unfinished ones.
        names = glob.iglob(watch.pattern, root_dir=watch.folder, recursive=True)  # noqa: PTH207
        files = (_look_at(watch, name) for name in names)
        return {_digest(file): file for file in files if file is not None}

    def _open(self, watch: WatchSpec, file: WatchedFile, tick: SourceTick) -> Iterator[Any]:
        """A file has a tick of its own, so that it is retried, or dies, by itself."""
        path = _path(watch, file)
        path.open("rb").close()
        if not _is_unchanged(watch, file):
            log.info("%s has changed, so it will be sent as it is now.", path)
        elif watch.rows:
            try:
                yield from self._next_rows(watch, file, tick)
            except UsageError as error:
                text = str(error).replace("--encoding", "encoding=")
                raise Reject(text.replace("--file-format ", "file_format=")) from None
        else:
            yield path

    def _next_rows(self, watch: WatchSpec, file: WatchedFile, tick: SourceTick) -> Iterator[Any]:
        reading, self._reading = self._reading, None
        records = reading[1] if reading and reading[0] == file else _records(watch, file)
        name, count, size = storable(str(_path(watch, file)), 1000), 0, 0
        for record in records:
            body = Raw(record.body, record.content_type, record.hint)
            yield Message(body, headers={"file": name, "line": str(record.line)})
            count, size = count + 1, size + len(record.body)
            if count >= tick.page or size > CLAIM_BYTES:
                rest = replace(file, rows_sent=file.rows_sent + count)
                self._reading = rest, records
                tick.files.append(rest)
                return


def _records(watch: WatchSpec, file: WatchedFile) -> Iterator[Record]:
    file_format = FileFormat(watch.file_format) if watch.file_format else None
    with Source(str(_path(watch, file)), file_format, watch.encoding) as source:
        if not file.rows_sent:
            for _ in source:  # A fault anywhere in it comes before any row is sent.
                pass
            for notice in source.skipped:
                log.info("%s", notice)
        yield from islice(source, file.rows_sent, None)


def _look_at(watch: WatchSpec, name: str) -> WatchedFile | None:
    try:
        facts = os.stat(f"{watch.folder}/{name}")  # noqa: PTH116 - twice as fast as `Path`.
    except OSError:
        return None
    if not stat.S_ISREG(facts.st_mode):
        return None
    path = quote(os.fsencode(name.replace(os.sep, "/")), safe="/ ")
    return WatchedFile(path, facts.st_size, facts.st_mtime_ns)


def _name(file: WatchedFile) -> str:
    return os.fsdecode(unquote_to_bytes(file.path))


def _path(watch: WatchSpec, file: WatchedFile) -> Path:
    return Path(watch.folder, _name(file))


def _is_unchanged(watch: WatchSpec, file: WatchedFile) -> bool:
    return _look_at(watch, _name(file)) == replace(file, rows_sent=0)


def _is_readable(path: Path) -> bool:
    try:
        path.open("rb").close()
    except OSError:
        return False
    return True


def _digest(file: WatchedFile) -> bytes:
    facts = f"{file.path} {file.size} {file.modified_ns}"
    return blake2b(facts.encode(), digest_size=DIGEST_BYTES).digest()
