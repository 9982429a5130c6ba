from duto.brokers.rabbitmq.queue import RabbitQueue

__all__ = ["RabbitQueue"]
