"""Azure Queue Storage as a queue: send, then delete, so at least once."""

from duto.brokers.transports.adapter import PlainQueue
from duto.brokers.transports.azure.transport import AzureTransport


class AzureQueue(PlainQueue):
    title = "Azure Queue Storage"
    max_body_bytes = 40 * 1024
    poll_seconds = 1.0
    transport_class = AzureTransport
