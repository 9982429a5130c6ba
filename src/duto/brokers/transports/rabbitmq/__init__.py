from duto.brokers.transports.rabbitmq.queue import RabbitQueue

__all__ = ["RabbitQueue"]
