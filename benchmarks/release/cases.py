"""What is compared, on which stores, and with how many messages."""

from dataclasses import dataclass

from benchmarks.options import STORES

MESSAGES = {"sqlite": 48_000, "postgres": 22_000, "redis": 36_000, "rabbitmq": 7_000}
"""About two seconds of trivial hops for the release, on two cores."""
SPEED_UP = {"sqlite": 3, "postgres": 3, "redis": 2, "rabbitmq": 1}
LONE_MESSAGES = 20


@dataclass
class Case:
    title: str
    share: float
    """Of `MESSAGES`."""
    is_bundled: bool = False
    """This version then gets `SPEED_UP` times the messages, so that its runs last as long."""
    usual_stores: tuple[str, ...] = ("sqlite",)
    possible_stores: tuple[str, ...] = STORES


CASES = {
    "trivial": Case("Three trivial hops", 1, True, tuple(MESSAGES), tuple(MESSAGES)),
    # Short, since each message takes a synced commit to load.
    "singly": Case("Sent one at a time by many producers", 0.4),
    "keyed": Case("With keys and no order", 0.9, True),
    "dataclass": Case("With dataclass bodies", 0.7, True),
    "ordered": Case("Ordered keys", 0.4),
    "join": Case("Split in ten and join", 0.06),
    "failing": Case("1% of calls failing once", 0.8),
    "latency": Case("A lone message, ms", 0, usual_stores=STORES),
}


def messages(name, store, *, is_release):
    if name == "latency":
        return LONE_MESSAGES
    case = CASES[name]
    speed_up = SPEED_UP[store] if case.is_bundled and not is_release else 1
    return MESSAGES[store] * case.share * speed_up
