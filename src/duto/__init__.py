"""Durable pipes and filters. Only these names, and `duto.testing`, are public."""

from duto.api.pipe import Pipe
from duto.api.pipeline import Pipeline
from duto.errors import Defer, DutoError, PipeFull, Reject
from duto.loading.signatures import Filter
from duto.model.message import Message

__all__ = ["Defer", "DutoError", "Filter", "Message", "Pipe", "PipeFull", "Pipeline", "Reject"]
