"""Who runs on which broker, with how many messages and which settings."""

from dataclasses import dataclass

BROKERS = {"sqlite": "SQLite", "postgres": "PostgreSQL", "redis": "Redis", "rabbitmq": "RabbitMQ"}


@dataclass
class Entry:
    broker: str
    name: str
    messages: int
    """For throughput, about three seconds' worth on two cores."""
    settings: tuple[dict, ...] = ({},)
    """Arguments of the contender's `commands`. The first is used; `--tune` tries them all."""


def _each(names, *rows):
    return tuple(dict(zip(names.split(), row, strict=True)) for row in rows)


_HUEY = _each("workers kind", (1, "thread"), (2, "thread"), (2, "process"), (4, "process"))
_PGQUEUER = _each("processes batch pool", (1, 100, 4), (2, 100, 4), (2, 10, 4), (2, 100, 10))
_OBAN = _each("processes limit pool", (2, 100, 10), (1, 100, 10), (2, 20, 4), (2, 500, 20))
_FASTSTREAM = _each("processes batch", (2, 2000), (2, 500), (1, 500), (2, 100), (3, 500))
_CELERY = _each(
    "processes pool slots", (6, "solo", 1), (2, "threads", 4), (1, "prefork", 8), (2, "solo", 1)
)
_DRAMATIQ = _each("processes threads", (2, 16), (2, 8), (2, 2), (4, 4))

THROUGHPUT = [
    Entry("sqlite", "Duto", 200_000),
    Entry("sqlite", "Huey", 1_600, _HUEY),
    Entry("postgres", "Duto", 90_000),
    Entry("postgres", "PgQueuer", 1_200, _PGQUEUER),
    Entry("postgres", "Oban", 1_200, _OBAN),
    Entry("redis", "Duto", 110_000),
    Entry("redis", "FastStream", 28_000, _FASTSTREAM),
    Entry("redis", "Celery", 650, _CELERY),
    Entry("redis", "Dramatiq", 2_400, _DRAMATIQ),
    Entry("rabbitmq", "Duto", 10_000),
    Entry("rabbitmq", "Dramatiq", 2_600, _DRAMATIQ),
]

LATENCY = [
    Entry("sqlite", "Duto", 50),
    Entry("postgres", "Duto", 50),
    Entry("redis", "Duto", 50),
    Entry("redis", "FastStream", 50, _each("processes batch", (1, 1), (2, 1), (3, 1))),
]
