from duto.brokers.msmq.queue import MsmqQueue

__all__ = ["MsmqQueue"]
