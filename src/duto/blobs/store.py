"""One pipe's blobs, at an fsspec location. Each is owned by one message."""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from functools import cache
from hashlib import blake2b
from pathlib import Path

from msgspec.structs import replace

from duto.blobs.location import Place, open_place, without_secrets
from duto.brokers import redact, traits_of
from duto.errors import DutoError
from duto.model.envelope import Envelope, new_id
from duto.model.plan import PipeOptions
from duto.model.records import Delivery
from duto.system import clock, sync_folder

log = logging.getLogger("duto")

COMFORTABLE_BYTES = 256 * 1024
RETENTION_SECONDS = 7 * 24 * 3600
"""How long a writer that holds no lease has to commit its message."""

# Format 1: the pipe's tag, the writer, and an id that starts with the millisecond.
# Format 2 is for a job's reply, and ends with the job's id.
_NAME = re.compile(r"duto[12]-([0-9a-f]{16})-([hsr])-([0-9a-f]{11})[0-9a-f]{18}(?:-([0-9a-f]+))?")


class Writer(StrEnum):
    HOP = "h"
    """Commits under a lease, together with its input's removal."""
    SENDER = "s"
    REPLY = "r"
    """A hop that gives a job's reply, whose blob is kept as long as the job."""


class MissingBlob(DutoError):
    """No retry will bring the body back."""


class BlobStore:
    def __init__(self, location: str, broker_url: str, pipe: str) -> None:
        self.threshold = min(COMFORTABLE_BYTES, traits_of(broker_url).max_body_bytes)
        self._shown = without_secrets(location)
        self._tag = blake2b(f"{redact(broker_url)} {pipe}".encode(), digest_size=8).hexdigest()
        self._location = location
        self._places = {os.getpid(): open_place(location)}

    @property
    def _place(self) -> Place:
        # By process: an object store's client has a thread and sockets that a fork cannot use.
        if (pid := os.getpid()) not in self._places:
            self._places[pid] = open_place(self._location)
        return self._places[pid]

    def put(self, body: bytes, writer: Writer) -> str:
        return self._put(body, f"duto1-{self._tag}-{writer}-{new_id()}")

    def put_reply(self, body: bytes, job_id: str) -> str:
        return self._put(body, f"duto2-{self._tag}-{Writer.REPLY}-{new_id()}-{job_id}")

    def _put(self, body: bytes, name: str) -> str:
        try:
            if self._place.is_local:
                _write_durably(Path(self._path(name)), body)
            else:
                self._place.files.pipe_file(self._path(name), body)
        except Exception as error:
            raise DutoError(
                f"Cannot write a body to {self._shown}: {error}. Check blobs=."
            ) from None
        return name

    def get(self, name: str) -> bytes:
        if not _NAME.fullmatch(name):
            raise MissingBlob(f"The message refers to {name!r:.100}, which is no blob's name.")
        try:
            body: bytes = self._place.files.cat_file(self._path(name))
        except FileNotFoundError:
            raise MissingBlob(
                f"The message's body, {name}, is not in {self._shown}. All machines need the same "
                "blobs= location. On an at-least-once broker, this may repeat a finished message."
            ) from None
        except Exception as error:
            raise DutoError(f"Cannot read {name} in {self._shown}: {error}.") from None
        return body

    def delete(self, names: Iterable[str]) -> None:
        """Never raises: a later sweep takes what this leaves."""
        for name in filter(_NAME.fullmatch, names):
            try:
                with suppress(FileNotFoundError):
                    self._place.files.rm_file(self._path(name))
            except Exception as error:
                log.warning("Cannot delete %s in %s: %s.", name, self._shown, error)

    def listing(self) -> dict[str, Writer]:
        try:
            files, root, _ = self._place
            files.invalidate_cache()
            paths = files.ls(root, detail=False) if files.exists(root) else ()
        except Exception as error:
            raise DutoError(f"Cannot list the blobs in {self._shown}: {error}.") from None
        found = (_NAME.fullmatch(path.rpartition("/")[2]) for path in paths)
        return {name[0]: Writer(name[2]) for name in found if name and name[1] == self._tag}

    def _path(self, name: str) -> str:
        return f"{self._place.root.rstrip('/')}/{name}"


@cache
def blob_store_of(pipe: str, broker_url: str, options: PipeOptions) -> BlobStore | None:
    return None if options.blobs is None else BlobStore(options.blobs, broker_url, pipe)


def age_of(name: str) -> float:
    found = _NAME.fullmatch(name)
    return clock.wall() - int(found[3], 16) / 1000 if found else 0.0


def job_id_in(name: str) -> str:
    """For a reply's blob."""
    return name.rpartition("-")[2]


def with_body(envelope: Envelope, blob_store: BlobStore | None) -> Envelope:
    if envelope.blob is None:
        return envelope
    if blob_store is None:
        raise MissingBlob("The message's body is a blob. Give the pipeline its blobs= location.")
    return replace(envelope, body=blob_store.get(envelope.blob), blob=None)


def names_in(deliveries: Iterable[Delivery]) -> list[str]:
    return [e.blob for d in deliveries for e in (d.envelope, *(d.parts or ())) if e.blob]


def _write_durably(path: Path, body: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(body)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(path.parent)
