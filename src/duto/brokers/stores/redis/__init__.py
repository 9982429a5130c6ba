from duto.brokers.stores.redis.store import RedisStore

__all__ = ["RedisStore"]
