"""Sleeping until a broker may have news."""

import selectors
import socket
import time

from duto.brokers.interface import Queue
from duto.system import clock

QUICKEST_POLL_SECONDS = 0.0005
SLOWEST_POLL_SECONDS = 0.04
"""Reached after eight quiet seconds, so that an idle runner costs next to nothing."""
LONGEST_SLEEP_SECONDS = 0.25

# Where it exists, poll() takes any descriptor and needs none of its own.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def wait_for_change(
    broker: Queue, quiet_since: float, until: float, wakeup: socket.socket | None = None
) -> bool:
    """Return when `changed` is worth asking, it is `until`, or, with True, `wakeup` is readable."""
    news_socket, now = broker.news_socket(), clock.now()
    gap = LONGEST_SLEEP_SECONDS
    if news_socket is None:
        gap = min(max((now - quiet_since) / 200, QUICKEST_POLL_SECONDS), SLOWEST_POLL_SECONDS)
    seconds = max(0.0, min(gap, until - now))
    if news_socket is None and wakeup is None:
        time.sleep(seconds)
        return False
    with _Selector() as selector:
        for source in (news_socket, wakeup):
            if source is not None:
                selector.register(source, selectors.EVENT_READ)
        return any(key.fileobj is wakeup for key, _ in selector.select(seconds))
