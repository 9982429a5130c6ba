"""Where Mono's System.Messaging, which runs over RabbitMQ, departs from MSMQ.

On Mono, Duto takes its client from here, so this folder must be on PYTHONPATH.
"""

import atexit
import os
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import clr_loader.mono
import pythonnet  # type: ignore[import-untyped, unused-ignore]

from duto.brokers.transports.msmq.address import Address
from duto.brokers.transports.msmq.client import Client, Handle
from duto.errors import BrokerError, BrokerUnavailable, UsageError

_RECEIVE_SECONDS = 2.0


class MonoClient(Client):
    is_local = True

    def __init__(self, system: Any, address: Address) -> None:
        super().__init__(system, address)
        # It prints to standard output, and its shutdown waits for ever for pooled connections.
        system.Console.SetOut(system.IO.TextWriter.Null)
        atexit.unregister(pythonnet.unload)
        atexit.unregister(clr_loader.mono._release)
        if not os.environ.get("MONO_MESSAGING_PROVIDER"):
            raise UsageError(
                "msmq:// needs Windows. To try it on Mono, over RabbitMQ 3, "
                "set MONO_MESSAGING_PROVIDER=rabbitmq."
            )

    def _fault(self, error: Any) -> BrokerError:
        # Its errors have no telling code.
        return BrokerUnavailable(f"{super()._fault(error)} Check that RabbitMQ 3 runs there.")

    def _path(self, name: str) -> str:
        return rf"{self._address.host}\private$\{name}"

    def _exists(self, name: str) -> bool:
        # It knows only this process's queues, and declares any queue when it is used.
        if not self._api.MessageQueue.Exists(self._path(name)):
            self._api.MessageQueue.Create(self._path(name), self._address.transactional)
        return True

    def _open_to_peek(self, name: str) -> Any:
        # It has no access modes, and no rights.
        return self._api.MessageQueue(self._path(name))

    def require_receiving(self, handle: Handle) -> None:
        pass

    def _open_exclusively(self, name: str) -> Any:
        # It ignores DenySharedReceive. An exclusive AMQP queue does the same.
        cursor = self._api.MessageQueue(self._path(name)).GetMessageEnumerator()
        channel = self._private(cursor, "delegateEnumerator", "Model")
        with suppress(self._system.Exception):
            channel.QueueDeclare(name, False, False, True, False, False, None)
            return cursor
        with suppress(self._system.Exception):
            cursor.Close()
        return None

    def _walk(self, handle: Handle) -> Generator[Any, None, None]:
        # Only the obsolete enumerator exists. Messages are pushed to it, so it is at the end when
        # none has come by the time the queue answers a passive declaration.
        cursor, no_wait = handle.viewer.GetMessageEnumerator(), self._system.TimeSpan.Zero
        try:
            channel = self._private(cursor, "delegateEnumerator", "Model")
            while True:
                if not cursor.MoveNext(no_wait):
                    channel.QueueDeclare(handle.queue.QueueName, True, *[False] * 4, None)
                    if not cursor.MoveNext(no_wait):
                        return
                yield cursor
        finally:
            cursor.Close()

    def _receive(self, handle: Handle, id: str, *transaction: Any) -> None:
        wait = self._system.TimeSpan.FromSeconds(_RECEIVE_SECONDS)
        try:
            handle.queue.ReceiveById(id, wait, *transaction)
        finally:
            for one in transaction:  # An open receive holds the rest of the queue too.
                self._private(one, "delegateTx", "Model").BasicRecover(True)

    def _private(self, owner: Any, field: str, property: str) -> Any:
        flags = self._system.Reflection.BindingFlags
        hidden = flags.NonPublic | flags.Instance
        inner = owner.GetType().GetField(field, hidden).GetValue(owner)
        return inner.GetType().GetProperty(property, hidden).GetValue(inner)
