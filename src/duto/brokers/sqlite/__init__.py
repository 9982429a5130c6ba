from duto.brokers.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
