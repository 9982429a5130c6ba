from duto.brokers.stores.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
