"""MSMQ as a queue, through System.Messaging."""

from duto.brokers.transports.adapter import PlainQueue
from duto.brokers.transports.msmq.transport import MsmqTransport
from duto.model.envelope import MIB


class MsmqQueue(PlainQueue):
    title = "MSMQ"
    max_body_bytes = 4 * MIB - MIB // 4
    default_format = "xml"
    transport_class = MsmqTransport
