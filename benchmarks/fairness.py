"""What claiming from a fair pipe costs as its backlog grows.

Each case fills a small pipe and a large one on one store, and times rounds that finish the last
claim and make the next. The two take turns, so their ratio holds on a busy machine.
"""

import time
from contextlib import closing
from statistics import median

from benchmarks import table
from benchmarks.options import STORES, parse
from benchmarks.rig import BODY, medians, server
from duto.brokers import open_broker
from duto.model.records import Claim, Settlement
from tests.brokers.conformance.holder import Holder, message

CLAIM = 20
ROUNDS = 25
SMALL = 1000
CASES = {
    # The large backlog, the key of each of its messages, and what holds those keys back.
    "many-keys": (100_000, str, {}),
    "one-key": (1_000_000, lambda n: "one", {}),
    "keys-at-limit": (200_000, lambda n: str(n // 2), {"limit_per_key": 1}),
    "keys-at-rate": (200_000, lambda n: str(n // 2), {"rate_per_key": 1e-5}),
}


class Backlog:
    """A fair pipe that keeps its size, since all that is claimed from it is replaced."""

    def __init__(self, broker, pipe, size, key_of, limits):
        self._broker, self._pipe, self._key_of, self._limits = broker, pipe, key_of, limits
        self._runner = Holder(broker, seconds=3600.0)
        self._sent = 0
        broker.set_fair(pipe, True)
        self._send(size)
        # Each key's first message stays in flight, and its second must wait.
        holder, claims = Holder(broker, seconds=3600.0), [Claim(pipe, 5000, **limits)]
        while limits and holder.exchange(claims=claims).claimed:
            pass
        if limits:
            self._key_of = lambda n: f"free {n}"

    def _send(self, count):
        numbers = range(self._sent, self._sent + count)
        for start in range(0, count, 5000):
            some = numbers[start : start + 5000]
            self._broker.send([message(BODY, self._pipe, key=self._key_of(n)) for n in some])
        self._sent += count

    def seconds_a_round(self):
        self._send(CLAIM * ROUNDS)
        claims, claimed, times = [Claim(self._pipe, CLAIM, **self._limits)], [], []
        for _ in range(ROUNDS):
            settled, began = {self._pipe: Settlement(done=claimed)}, time.perf_counter()
            claimed = self._runner.exchange(settled=settled, claims=claims).claimed[self._pipe]
            times.append(time.perf_counter() - began)
            assert len(claimed) == CLAIM
        self._runner.finish(claimed, pipe=self._pipe)
        return median(times)


def main():
    options = parse(__doc__, CASES, STORES)
    print(f"Milliseconds for a round that finishes {CLAIM} messages and claims {CLAIM}.")
    table.heading("Store", "Case", "Large backlog", f"With {SMALL:,}", "With that", "Ratio")
    for kind in options.stores:
        with server(kind) as started:
            for name in options.cases:
                size, *shape = CASES[name]
                size = options.scaled(size)
                with closing(open_broker(started.new_url())) as broker:
                    pipes = [Backlog(broker, *p, *shape) for p in (("a", SMALL), ("b", size))]
                    small, large = medians(*(p.seconds_a_round for p in pipes), runs=options.runs)
                times = f"{1000 * small:.2f}", f"{1000 * large:.2f}"
                table.row(kind, name, f"{size:,}", *times, f"{large / small:.2f}")


if __name__ == "__main__":
    main()
