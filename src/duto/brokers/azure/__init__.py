from duto.brokers.azure.queue import AzureQueue

__all__ = ["AzureQueue"]
