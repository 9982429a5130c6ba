"""Durable pipes and filters. Only these names, and `duto.testing`, are public."""

from duto.errors import Defer, DutoError, PipeFull, Reject
from duto.message import Message
from duto.pipe import Pipe
from duto.pipeline import Pipeline
from duto.signatures import Filter

__all__ = ["Defer", "DutoError", "Filter", "Message", "Pipe", "PipeFull", "Pipeline", "Reject"]
