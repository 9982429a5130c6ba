"""The calls to System.Messaging, as Microsoft documents them."""

from base64 import b64encode
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from duto.brokers.transports.msmq.address import Address
from duto.brokers.transports.msmq.wire import Choice, Properties
from duto.errors import BrokerError, BrokerUnavailable, LeaseLost, UsageError

_TICKS_AT_1970 = 621_355_968_000_000_000
_PROPERTIES = ("Id", "Extension", "Label", "CorrelationId", "Priority", "SentTime")
_PASSING = {
    "ServiceNotAvailable": "Start the Message Queuing service.",
    "RemoteMachineNotAvailable": "Check the host's name and its firewall.",
    "InsufficientResources": "Check its quotas and its disk.",
    **dict.fromkeys(("MessageStorageFailed", "QueueNotAvailable", "QueueDeleted"), ""),
    # Deleted while it was open. The repeat makes it again, or says that it cannot.
    **dict.fromkeys(("QueueNotFound", "CorruptedQueueWasDeleted"), ""),
    **dict.fromkeys(("NoDs", "DsError"), "Check that a domain controller answers."),
    **dict.fromkeys(("StaleHandle", "InvalidHandle", "OperationCanceled", "Generic"), ""),
    **dict.fromkeys(("TransactionSequence", "MessageAlreadyReceived", "IOTimeout"), ""),
}
_LASTING = {
    "AccessDenied": "On the queues, this account needs Get Properties, and Peek Message to look, "
    "Send Message to send, and Receive Message to run filters, receive or purge.",
    "SharingViolation": "Stop the program that has the queue open with DenySharedReceive.",
}


class Place(NamedTuple):
    """Where a message is: its queue's name, and MSMQ's id for it."""

    queue: str
    id: str


class Handle(NamedTuple):
    name: str
    queue: Any
    viewer: Any
    """The same queue, opened only to peek, which needs no right to receive."""
    transactional: bool


def _code(error: Exception) -> str:
    return str(getattr(error, "MessageQueueErrorCode", ""))


class Client:
    """Call it inside `translating()`."""

    def __init__(self, system: Any, address: Address) -> None:
        self._system, self._api = system, system.Messaging
        self._address = address
        self._handles: dict[str, Handle] = {}
        self._locks: dict[str, Any] = {}

    @property
    def is_local(self) -> bool:
        return self._address.is_local

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except self._system.Exception as error:
            self.close()
            raise self._fault(error) from None

    def _fault(self, error: Any) -> BrokerError:
        code = _code(error)
        cause = " ".join(error.GetBaseException().Message.split()).rstrip(".")
        said = f"MSMQ on {self._address.host!r} says: {cause}."
        if code in _PASSING:
            return BrokerUnavailable(f"{said} {_PASSING[code]}".strip())
        return BrokerError(f"{said} {_LASTING.get(code, '')}".strip())

    def find(self, name: str) -> Handle | None:
        key = name.lower()
        if key not in self._handles and self._exists(name):
            queue, viewer = self._api.MessageQueue(self._path(name)), self._open_to_peek(name)
            for reader in queue, viewer:
                reader.MessageReadPropertyFilter.ClearAll()
            for wanted in _PROPERTIES:
                setattr(viewer.MessageReadPropertyFilter, wanted, True)
            # A private queue on another machine cannot be asked.
            transactional = queue.Transactional if self.is_local else self._address.transactional
            self._handles[key] = Handle(name, queue, viewer, transactional)
        handle = self._handles.get(key)
        if handle is not None and handle.name != name:
            raise UsageError(f"{handle.name!r} and {name!r} are one queue on MSMQ. Rename one.")
        return handle

    def ensure(self, name: str, transactional: bool) -> Handle:
        if self.find(name) is None and self.is_local:
            with self._ignoring("QueueExists"):
                self._api.MessageQueue.Create(self._path(name), transactional).Dispose()
        if (handle := self.find(name)) is None:
            raise UsageError(
                f"{self._address.host!r} has no private queue {name!r}, and MSMQ cannot create "
                "one on another machine. Create it there, or run Duto there."
            )
        return handle

    def scan(
        self, name: str, keep: Choice = None, *, bodies: bool = False
    ) -> Generator[Properties, None, None]:
        """Peek at a queue's messages in order. Only the bodies of those kept are read."""
        if (handle := self.find(name)) is None:
            return
        with closing(self._walk(handle)) as steps:
            for cursor in steps:
                properties = self._current(handle, cursor, with_body=bodies and keep is None)
                if properties and keep and bodies and keep(properties):
                    properties = self._current(handle, cursor, with_body=True)
                if properties and (keep is None or keep(properties)):
                    yield properties

    def require_receiving(self, handle: Handle) -> None:
        """Raises unless this account may receive, since a peek alone would never tell."""
        _ = handle.queue.ReadHandle

    def commit(self, removals: Sequence[Place], additions: list[tuple[str, Properties]]) -> None:
        """One transaction for the transactional queues. On the others, add and then remove.

        What is added for good leaves `additions`, so that a repeat sends only the rest.
        """
        found = [(handle, id) for name, id in removals if (handle := self.find(name))]
        transaction = self._api.MessageQueueTransaction()
        is_committed, added = False, set[int]()
        transaction.Begin()
        try:
            for handle, id in found:
                if handle.transactional and not self._remove(handle, id, transaction):
                    raise LeaseLost("Messages that this process held are no longer in MSMQ.")
            targets = [self.ensure(name, self._address.transactional) for name, _ in additions]
            for position, (handle, (_, properties)) in enumerate(
                zip(targets, additions, strict=True)
            ):
                # With the wrong one of these two calls, MSMQ drops the message and says nothing.
                within = [transaction] if handle.transactional else []
                handle.queue.Send(self._message(properties, handle.transactional), *within)
                if not within:
                    added.add(position)
            if any(handle.transactional for handle in (*targets, *(h for h, _ in found))):
                transaction.Commit()
                is_committed = True
        finally:
            additions[:] = [
                a for n, a in enumerate(additions) if not is_committed and n not in added
            ]
            if not is_committed:
                with suppress(self._system.Exception):
                    transaction.Abort()
            transaction.Dispose()
        for handle, id in found:
            if not handle.transactional:
                self._remove(handle, id)

    def clear(self, name: str) -> int:
        """Remove every message. Returns how many there were a moment before."""
        count = sum(1 for _ in self.scan(name))
        if count and (handle := self.find(name)):
            handle.queue.Purge()
        return count

    def lock(self, name: str) -> bool:
        """Open a queue exclusively, if nobody else has. MSMQ ends that when the process does."""
        if name not in self._locks and (lock := self._open_exclusively(name)) is not None:
            self._locks[name] = lock
        return name in self._locks

    def unlock(self, name: str) -> None:
        if name in self._locks:
            with suppress(self._system.Exception):
                self._locks.pop(name).Close()

    def close(self) -> None:
        for name in list(self._locks):
            self.unlock(name)
        while self._handles:
            _, handle = self._handles.popitem()
            for queue in handle.queue, handle.viewer:
                with suppress(self._system.Exception):
                    queue.Close()

    def _path(self, name: str) -> str:
        return self._address.path(name)

    def _exists(self, name: str) -> bool:
        """Not by `MessageQueue.Exists`, which is also false while the service is stopped."""
        probe = self._open_to_peek(name)
        try:
            # A send to a missing queue on another machine would seem to succeed.
            _ = probe.FormatName if self.is_local else probe.ReadHandle
        except self._api.MessageQueueException as error:
            if _code(error) == "QueueNotFound":
                return False
            if self.is_local:
                raise
            # MSMQ stores a send until that machine answers. A read meets the fault itself.
        finally:
            probe.Close()
        return True

    def _open_to_peek(self, name: str) -> Any:
        return self._api.MessageQueue(self._path(name), self._api.QueueAccessMode.Peek)

    def _open_exclusively(self, name: str) -> Any:
        deny_shared_receive, enable_cache = True, False
        queue = self._api.MessageQueue(self._path(name), deny_shared_receive, enable_cache)
        with self._ignoring("SharingViolation"):
            _ = queue.ReadHandle
            return queue
        return None

    def _walk(self, handle: Handle) -> Generator[Any, None, None]:
        cursor = handle.viewer.GetMessageEnumerator2()
        try:
            while cursor.MoveNext():
                yield cursor
        finally:
            cursor.Close()

    def _current(self, handle: Handle, cursor: Any, *, with_body: bool) -> Properties | None:
        handle.viewer.MessageReadPropertyFilter.Body = with_body
        with self._ignoring("MessageAlreadyReceived", "IOTimeout"):
            message = cursor.Current
            body = self._system.IO.MemoryStream()
            if with_body:
                message.BodyStream.Position = 0
                message.BodyStream.CopyTo(body)
            return Properties(
                bytes(body.ToArray()),
                bytes(message.Extension or b""),
                message.Label or "",
                message.CorrelationId or "",
                int(message.Priority),
                message.Id,
                (message.SentTime.ToUniversalTime().Ticks - _TICKS_AT_1970) / 1e7,
            )
        return None

    def _remove(self, handle: Handle, id: str, *transaction: Any) -> bool:
        """False if the message is gone."""
        with suppress(self._system.InvalidOperationException):
            self._receive(handle, id, *transaction)
            return True
        # ReceiveById reports every fault as a missing message. A peek tells them apart.
        if list(self.scan(handle.name, lambda properties: properties.id == id)):
            raise BrokerUnavailable(
                f"MSMQ did not let a message be removed from {handle.name!r}. "
                "Check that this account may receive from it."
            )
        return False

    def _receive(self, handle: Handle, id: str, *transaction: Any) -> None:
        handle.queue.ReceiveById(id, *transaction)

    def _message(self, properties: Properties, transactional: bool) -> Any:
        message = self._api.Message()
        message.BodyStream = self._system.IO.MemoryStream(self._array(properties.body))
        message.Extension = self._array(properties.extension)
        message.Label = properties.label
        message.Recoverable = True
        message.UseDeadLetterQueue = True  # MSMQ's own, for what it cannot deliver.
        if properties.correlation_id:
            message.CorrelationId = properties.correlation_id
        if not transactional:
            message.Priority = self._api.MessagePriority(properties.priority)
        return message

    def _array(self, data: bytes) -> Any:
        # pythonnet converts bytes one by one, and a string at once.
        return self._system.Convert.FromBase64String(b64encode(data).decode())

    @contextmanager
    def _ignoring(self, *codes: str) -> Iterator[None]:
        try:
            yield
        except self._api.MessageQueueException as error:
            if _code(error) not in codes:
                raise
