from duto.brokers.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
