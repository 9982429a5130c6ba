"""Loading .NET, which happens once in a process and only when a queue is first used."""

import importlib
import os
import threading
import warnings
from functools import cache
from typing import Any

import pythonnet  # type: ignore[import-untyped, unused-ignore]

from duto.brokers.transports.msmq.client import Client
from duto.errors import UsageError
from duto.model.text import one_line

_loading = threading.Lock()


def system() -> Any:
    """The System namespace, with System.Messaging in it."""
    with _loading:
        return _load()


def client_class() -> type[Client]:
    if system().Type.GetType("Mono.Runtime") is None:
        return Client
    try:
        found: type[Client] = importlib.import_module("duto_on_mono").MonoClient
    except ModuleNotFoundError:
        raise UsageError(
            "msmq:// needs Windows. To try it on Mono, over RabbitMQ 3, "
            "add tests/mono in your clone of Duto to PYTHONPATH."
        ) from None
    return found


@cache
def _load() -> Any:
    # Otherwise Mono's collector and Python's threads can wait for each other for ever.
    os.environ.setdefault("MONO_THREADS_SUSPEND", "preemptive")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Hosting Mono")
            pythonnet.load()
        importlib.import_module("clr").AddReference("System.Messaging")
        importlib.import_module("System.Messaging")
    except Exception as error:
        raise UsageError(
            "msmq:// needs Windows with Message Queuing and .NET Framework, and System.Messaging "
            f"did not load ({one_line(str(error))}). Install them, or use another broker."
        ) from None
    return importlib.import_module("System")
