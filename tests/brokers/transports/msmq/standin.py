"""System.Messaging on Windows, in memory, with the replies that Microsoft documents and Mono lacks.

It has access rights, error codes, exclusive opening, format names and outgoing queues.
"""

import base64
import re
import threading
import time
from collections import defaultdict
from itertools import count
from types import SimpleNamespace

MACHINE_ID = "01234567-89ab-cdef-0123-456789abcdef"
_PATH = re.compile(r"(?:FormatName:DIRECT=(?:OS|TCP):)?(.+?)\\private\$\\(.+)")
_TICKS_AT_1970 = 621_355_968_000_000_000


class DotNetException(Exception):
    def GetBaseException(self):
        return SimpleNamespace(Message=str(self))


class InvalidOperationException(DotNetException):
    pass


class MessageQueueException(DotNetException):
    @property
    def MessageQueueErrorCode(self):
        return self.args[0]


class MemoryStream:
    def __init__(self, data=b""):
        self.data = data

    def CopyTo(self, other):
        other.data += self.data

    def ToArray(self):
        return self.data


class Message:
    Extension, Label, Priority, _correlation_id = b"", "", 3, ""

    @property
    def CorrelationId(self):
        return self._correlation_id

    @CorrelationId.setter
    def CorrelationId(self, id):
        """.NET keeps the number as an Int32."""
        if not -(2**31) <= int(id.rpartition("\\")[2]) < 2**31:
            raise InvalidOperationException("InvalidId")
        self._correlation_id = id


class Transaction:
    def Begin(self):
        self.on_commit, self.on_abort = [], []

    def Commit(self):
        for step in self.on_commit:
            step()

    def Abort(self):
        for step in self.on_abort:
            step()

    def Dispose(self):
        pass


class Queue:
    def __init__(self, transactional):
        self.transactional = transactional
        self.messages = {}
        """By a number that rises with each arrival."""
        self.exclusive_reader = None


class Msmq:
    """The local service and what it reaches. `system` is .NET's System namespace for it."""

    def __init__(self):
        self.queues = {}
        """By host and name."""
        self.outgoing = defaultdict(list)
        self.is_running = True
        self.unreachable = set()
        self.rights = {"Send", "Peek", "Receive", "GetProperties"}
        self.before_send = lambda name: None
        self.numbers = count(1)
        self.mutex = threading.Lock()
        messaging = SimpleNamespace(
            MessageQueue=type("MessageQueue", (MessageQueue,), {"msmq": self}),
            MessageQueueException=MessageQueueException,
            MessageQueueTransaction=Transaction,
            Message=Message,
            MessagePriority=int,
            QueueAccessMode=SimpleNamespace(Peek="Peek"),
        )
        self.system = SimpleNamespace(
            Messaging=messaging,
            Exception=DotNetException,
            InvalidOperationException=InvalidOperationException,
            IO=SimpleNamespace(MemoryStream=MemoryStream),
            Convert=SimpleNamespace(FromBase64String=base64.b64decode),
            Type=SimpleNamespace(GetType=lambda name: None),
        )

    def require_service(self):
        if not self.is_running:
            raise MessageQueueException("ServiceNotAvailable")

    def open(self, place, right=None):
        self.require_service()
        if place[0] in self.unreachable:
            raise MessageQueueException("RemoteMachineNotAvailable")
        if place not in self.queues:
            raise MessageQueueException("QueueNotFound")
        if right is not None and right not in self.rights:
            raise MessageQueueException("AccessDenied")
        return self.queues[place]

    def deliver(self, place, message, is_transactional):
        message.Id = f"{MACHINE_ID}\\{(number := next(self.numbers))}"
        sent_at = SimpleNamespace(Ticks=_TICKS_AT_1970 + time.time_ns() // 100)
        message.SentTime = SimpleNamespace(ToUniversalTime=lambda: sent_at)
        if place[0] in self.unreachable:
            self.outgoing[place].append(message)
        elif place in self.queues and self.queues[place].transactional == is_transactional:
            self.queues[place].messages[number] = message


class MessageQueue:
    msmq: Msmq

    def __init__(self, path, option=False, enable_cache=False):
        host, name = _PATH.fullmatch(path).groups()
        self.place = host, name.lower()
        self._read_right = "Peek" if option == "Peek" else "Receive"
        self._is_exclusive = option is True
        self.MessageReadPropertyFilter = SimpleNamespace(ClearAll=lambda: None)

    @classmethod
    def Exists(cls, path):
        """False for every fault, not only for a missing queue."""
        return cls.msmq.is_running and cls(path).place in cls.msmq.queues

    @classmethod
    def Create(cls, path, transactional):
        cls.msmq.require_service()
        made = Queue(transactional)
        if cls.msmq.queues.setdefault(cls(path).place, made) is not made:
            raise MessageQueueException("QueueExists")
        return cls(path)

    @property
    def FormatName(self):
        if self.place[0] == ".":
            self.msmq.open(self.place)
        return "\\".join(self.place)

    @property
    def Transactional(self):
        if self.place[0] != ".":
            raise MessageQueueException("UnsupportedFormatNameOperation")
        return self.msmq.open(self.place, "GetProperties").transactional

    @property
    def ReadHandle(self):
        queue = self.msmq.open(self.place, self._read_right)
        with self.msmq.mutex:
            if queue.exclusive_reader not in (None, self):
                raise MessageQueueException("SharingViolation")
            if self._is_exclusive:
                queue.exclusive_reader = self
        return queue

    def Send(self, message, transaction=None):
        self.msmq.require_service()
        if self.place[0] == ".":  # Another machine is not contacted.
            self.msmq.open(self.place, "Send")
        self.msmq.before_send(self.place[1])
        if transaction is None:
            self.msmq.deliver(self.place, message, False)
        else:
            transaction.on_commit.append(lambda: self.msmq.deliver(self.place, message, True))

    def ReceiveById(self, id, transaction=None):
        messages, number = self._receivable(), int(id.rpartition("\\")[2])
        if (message := messages.pop(number, None)) is None:
            raise InvalidOperationException("MessageNotFound")
        if transaction is not None:
            transaction.on_abort.append(lambda: messages.update({number: message}))

    def Purge(self):
        self._receivable().clear()

    def GetMessageEnumerator2(self):
        return Cursor(self)

    def Close(self):
        queue = self.msmq.queues.get(self.place)
        if queue is not None and queue.exclusive_reader is self:
            queue.exclusive_reader = None

    Dispose = Close

    def _receivable(self):
        if self._read_right != "Receive":
            raise MessageQueueException("AccessDenied")
        return self.ReadHandle.messages


class Cursor:
    def __init__(self, owner):
        self._owner = owner
        self._numbers = None

    def MoveNext(self):
        messages = self._owner.ReadHandle.messages
        self._numbers = self._numbers or iter(sorted(messages.copy()))
        self._number = next(self._numbers, None)
        return self._number is not None

    @property
    def Current(self):
        if (message := self._owner.ReadHandle.messages.get(self._number)) is None:
            raise MessageQueueException("MessageAlreadyReceived")
        return message

    def Close(self):
        pass
