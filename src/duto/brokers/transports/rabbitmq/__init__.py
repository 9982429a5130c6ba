"""RabbitMQ as a queue: at least once, over AMQP 0-9-1, with no plugin."""

from duto.brokers.transports.adapter import PlainQueue
from duto.brokers.transports.rabbitmq.transport import RabbitTransport
from duto.model.envelope import MIB


class RabbitQueue(PlainQueue):
    title = "RabbitMQ"
    max_body_bytes = 16 * MIB
    transport_class = RabbitTransport
