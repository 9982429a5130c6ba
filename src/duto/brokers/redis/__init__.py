from duto.brokers.redis.store import RedisStore

__all__ = ["RedisStore"]
