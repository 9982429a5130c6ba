from duto.brokers.transports.azure.queue import AzureQueue

__all__ = ["AzureQueue"]
