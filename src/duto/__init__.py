"""Durable pipes and filters. Only these names, `duto.testing` and `duto.django` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from duto.api.dead import DeadLetter
from duto.api.job import Job
from duto.api.pipe import Pipe
from duto.api.pipeline import Pipeline
from duto.control.jobs import JobStatus
from duto.errors import (
    BrokerError,
    BrokerUnavailable,
    Defer,
    DutoError,
    JobFailed,
    JobTimeout,
    Pause,
    PipeFull,
    Reject,
    UsageError,
)
from duto.loading.signatures import Filter
from duto.model.arguments import Batch, Tick
from duto.model.message import Message
from duto.model.reports import RunReport
from duto.worker.current import current

if TYPE_CHECKING:
    from duto.control.explanation import Explanation
    from duto.control.status import Status
    from duto.control.trace import Trace
else:

    def __getattr__(name: str) -> type:
        """These three are slow to import, and senders and workers never need them."""
        if name not in ("Explanation", "Status", "Trace"):
            raise AttributeError(f"module 'duto' has no attribute {name!r}")
        return getattr(import_module(f"duto.control.{name.lower()}"), name)


__all__ = [
    "Batch",
    "BrokerError",
    "BrokerUnavailable",
    "DeadLetter",
    "Defer",
    "DutoError",
    "Explanation",
    "Filter",
    "Job",
    "JobFailed",
    "JobStatus",
    "JobTimeout",
    "Message",
    "Pause",
    "Pipe",
    "PipeFull",
    "Pipeline",
    "Reject",
    "RunReport",
    "Status",
    "Tick",
    "Trace",
    "UsageError",
    "current",
]
