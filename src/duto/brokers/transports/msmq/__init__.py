from duto.brokers.transports.msmq.queue import MsmqQueue

__all__ = ["MsmqQueue"]
