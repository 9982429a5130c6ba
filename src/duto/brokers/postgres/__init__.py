from duto.brokers.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
