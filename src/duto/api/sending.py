"""Putting messages into a pipe, as fast as its capacity lets them in."""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from duto import loading
from duto.api.job import Job
from duto.blobs.store import RETENTION_SECONDS, BlobStore, Writer, age_of
from duto.brokers import traits_of
from duto.brokers.interface import Feature
from duto.control.jobs import Jobs, check_route
from duto.control.locator import Locator
from duto.errors import DutoError, PipeFull, UsageError
from duto.model.checks import Seconds, check_number, in_seconds
from duto.model.envelope import Envelope, Membership, Outgoing, new_id
from duto.model.jobs import group_of
from duto.model.message import Message, apply_settings, check_debounce
from duto.model.records import CLAIM_BYTES
from duto.telemetry import spans
from duto.worker.current import inherit

CHUNK_MESSAGES = 1000
CHUNK_SECONDS = 0.1
"""A slow source's messages go as they come."""


class Sender:
    """One call's sending."""

    inherits_trace = True

    def __init__(
        self, locator: Locator, pipe: str, timeout: Seconds | None = None, connection: object = None
    ) -> None:
        loading.refuse_while_importing("send()")
        if timeout is not None:
            check_number("timeout", in_seconds(timeout), zero=True)
        self.sent = 0
        self.duplicates = 0
        """How many of those sent were dropped by `dedupe`."""
        self.last_id = ""
        self._locator = locator
        self._location = locator.locate(pipe)
        self.url = self._location.url
        self._traits = traits_of(self.url)
        options = self._location.options
        self._encode = locator.types.encoder(
            pipe, options.format, self._traits.body_limit(options), locator.is_read_typed(pipe)
        )
        self._blob_store = self._location.blob_store
        self._offloaded: dict[str, bytes] = {}
        self._id_suffix = "" if self._traits.is_store else "0"
        """Not format 1's ids, so that a copy with another body is told apart: see `fingerprint`."""
        self._has_spans = spans.are_wanted()
        self._timeout = math.inf if timeout is None else in_seconds(timeout)
        self._connection = connection
        self._full_since: float | None = None
        if options.capacity is not None:
            self._traits.require(Feature.CAPACITY, pipe)

    def prepare(self, item: Any, settings: Message[Any] | None = None) -> Outgoing:
        """`item` is a body, or a `Message` whose own settings win."""
        pipe, id = self._location.pipe, new_id() + self._id_suffix
        own = item if isinstance(item, Message) else None
        if own is not None and own.id:
            replace(own, id="")  # Checks a changed copy of a delivered message.
        body, content_type, hint = self._encode(own.body if own else item)
        output = Outgoing(pipe, Envelope(id, id, body, content_type, hint=hint))
        inherit(output.envelope, trace=self.inherits_trace)
        inherited = output.envelope.headers
        if self._has_spans:
            spans.carry(output.envelope)
        for message in (settings, own):
            if message is not None:
                if message.to not in (None, pipe, [pipe], (pipe,)):
                    raise UsageError(
                        f"A message with to={message.to!r} was sent to {pipe!r}. "
                        "Leave `to` out: it is for a filter's outputs."
                    )
                self._traits.check(message, pipe)
                apply_settings(message, output)
        if inherited and output.envelope.headers is not inherited:
            Message(None, headers=output.envelope.headers or {})  # Checks their sum.
        if output.debounce:
            check_debounce(output)
        return output

    def offer(self, messages: list[Outgoing]) -> float:
        """Store those that fit and take them off the list. Gives the seconds to wait for room."""
        location = self._location
        if self._blob_store is not None:
            self._offload(self._blob_store, messages)
        if self._connection is None:
            ids = location.call(lambda broker: broker.send(messages, location.options.capacity))
        else:
            from duto.api import within

            ids = within.send(self._locator, location, self._connection, messages)
        return self._count(ids, messages)

    async def aoffer(self, messages: list[Outgoing]) -> float:
        import asyncio  # Slow to import, and most programs never need it.

        if self._connection is None:
            return await asyncio.to_thread(self.offer, messages)
        from duto.api import within

        if self._blob_store is not None:
            await asyncio.to_thread(self._offload, self._blob_store, messages)
        ids = await within.asend(self._locator, self._location, self._connection, messages)
        return self._count(ids, messages)

    def _count(self, ids: list[str], messages: list[Outgoing]) -> float:
        self.sent += len(ids)
        repeats = [m for id, m in zip(ids, messages, strict=False) if id != m.envelope.id]
        self.duplicates += len(repeats)
        self._delete_blobs(repeats)
        del messages[: len(ids)]
        if ids:
            self.last_id, self._full_since = ids[-1], None
        if not messages:
            self._offloaded.clear()
        return self._pause(messages) if messages else 0.0

    def store(self, messages: list[Outgoing]) -> None:
        while messages:
            if pause := self.offer(messages):
                time.sleep(pause)

    def stream(self, messages: Iterable[Outgoing], *, may_stall: bool = True) -> None:
        """Any error says how many were stored: all that came before its cause."""
        try:
            # The caller's connection is not for another thread to use.
            _SendBuffer(self).send_all(messages, with_timer=may_stall and self._connection is None)
        except DutoError as error:
            error.args = (f"{error} Sent before this: {self.sent}.",)
            error.sent = self.sent
            raise
        except BaseException as error:
            error.add_note(f"Sent to {self._location.pipe!r} before this: {self.sent}.")
            raise

    def _offload(self, blob_store: BlobStore, messages: list[Outgoing]) -> None:
        for envelope in (message.envelope for message in messages):
            if envelope.blob is not None and age_of(envelope.blob) > RETENTION_SECONDS / 2:
                # It has waited so long for room that a sweep may soon take its blob.
                envelope.body = self._offloaded[envelope.id]
            if len(envelope.body) > blob_store.threshold:
                self._offloaded[envelope.id] = envelope.body
                envelope.body, envelope.blob = b"", blob_store.put(envelope.body, Writer.SENDER)

    def _delete_blobs(self, unstored: list[Outgoing]) -> None:
        if self._blob_store is not None:
            self._blob_store.delete(m.envelope.blob for m in unstored if m.envelope.blob)

    def _pause(self, unstored: list[Outgoing]) -> float:
        now = time.monotonic()
        self._full_since = self._full_since or now
        waited = now - self._full_since
        if waited >= self._timeout:
            self._delete_blobs(unstored)
            raise PipeFull(
                f"Pipe {self._location.pipe!r} is full (capacity "
                f"{self._location.options.capacity:,}), and no room came in {self._timeout:g} s. "
                "Check that its filter is running, or wait longer."
            )
        return min(0.005 + waited / 4, 0.1, self._timeout - waited)


class Submitter(Sender):
    """A sender each of whose messages opens a job."""

    inherits_trace = False
    """A job is a trace of its own."""

    def __init__(
        self,
        locator: Locator,
        pipe: str,
        reply: str | None,
        keep: Seconds,
        timeout: Seconds | None = None,
        connection: object = None,
    ) -> None:
        super().__init__(locator, pipe, timeout, connection)
        self._keep = in_seconds(keep)
        check_number("keep", self._keep, zero=False)
        check_route(locator, self._location, reply)
        self._reply = reply or ""
        self.jobs = Jobs(locator, self.url)

    def prepare(self, item: Any, settings: Message[Any] | None = None) -> Outgoing:
        output = super().prepare(item, settings)
        output.keep = self._keep
        self.set_id(output, output.envelope.id)
        if output.debounce:
            check_debounce(output)
        return output

    def set_id(self, output: Outgoing, id: str) -> None:
        output.envelope.id = output.envelope.trace = id
        output.envelope.groups = [Membership(self._reply, group_of(id), b"")]

    def last_job(self) -> Job:
        # A job in the caller's own transaction cannot be seen from here yet.
        if self.duplicates and self._connection is None and not self.jobs.read(self.last_id):
            raise UsageError(
                f"Nothing was submitted: its dedupe key repeats that of {self.last_id}, which was "
                "sent with send(), or whose outcome has expired. A key is remembered for a day."
            )
        return Job(self.last_id, self.jobs)


class _SendBuffer:
    """Holds at most one chunk. A timer sends it while the source has nothing more to give."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._chunk: list[Outgoing] = []
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        self._timer_error: BaseException | None = None

    def send_all(self, messages: Iterable[Outgoing], *, with_timer: bool) -> None:
        if with_timer:
            with suppress(RuntimeError):  # No thread can start while Python exits.
                threading.Thread(target=self._send_on_time, name="duto-send", daemon=True).start()
        try:
            for _ in self._fill(messages):
                with self._lock:
                    if self._timer_error is not None:
                        raise self._timer_error
                    self._sender.store(self._chunk)
        finally:
            self._has_ended.set()
            with self._lock:  # Waits for a send under way, so that the count is final.
                self._chunk.clear()

    def _fill(self, messages: Iterable[Outgoing]) -> Iterator[None]:
        """Yields whenever the chunk is to be stored, which it is before the source's error too."""
        size, due = 0, time.monotonic() + CHUNK_SECONDS
        try:
            for message in messages:
                size += len(message.envelope.body)
                with self._lock:
                    self._chunk.append(message)
                if (
                    len(self._chunk) >= CHUNK_MESSAGES
                    or size > CLAIM_BYTES
                    or time.monotonic() > due
                ):
                    yield
                    size, due = 0, time.monotonic() + CHUNK_SECONDS
        except Exception:
            yield
            raise
        yield

    def _send_on_time(self) -> None:
        while not self._has_ended.wait(CHUNK_SECONDS):
            with self._lock:
                if self._chunk and not self._has_ended.is_set():
                    try:
                        self._sender.offer(self._chunk)
                    except BaseException as error:
                        self._timer_error = error
                        return
